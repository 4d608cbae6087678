"""What calibration sends to a worker along with a fused group's units."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantizer.checkpoint import Matrix, Reader
from schemes import Scheme
from schemes.encoding import Statistics, factorize, vector_for_ldlq
from schemes.ldlq import BlockLDL

_solving = threading.Lock()  # torch loads its CUDA solvers on first use, which is not thread-safe.


class Hessian:
    """Of one fused group's inputs. The threads of a process factorize it once."""

    def __init__(
        self, values: Tensor, recurs: bool, column_power: Tensor | None = None, unbiased: bool = False
    ) -> None:
        self.values = values  # float32 [K, K], damped
        self.recurs = recurs  # whether many groups have its shape, as experts do
        self._column_power = column_power  # float32 [K]: with it, the input vector is fitted anew
        self._unbiased = unbiased
        self._lock = threading.Lock()
        self._factorized: tuple[Statistics, BlockLDL | None] | None = None

    def factorized(self, scheme: Scheme, known: Statistics, reader: Reader) -> tuple[Statistics, BlockLDL | None]:
        with self._lock:
            if self._factorized is None:
                values = self.values.to(reader.device)
                with _solving if values.is_cuda else contextlib.nullcontext():
                    if scheme.input_transform and self._column_power is not None:
                        vector = vector_for_ldlq(scheme, values, self._column_power.to(reader.device))
                        known = known._replace(input_vector=vector)
                    ldl = factorize(scheme, values, known, self._unbiased)
                reader.wait()  # Other threads use other streams.
                self._factorized = known, ldl
            return self._factorized

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_value(Hessian, self.values, self.recurs, self._column_power, self._unbiased)


@dataclass(frozen=True, eq=False)
class LdlqRows:
    """Rows of a fused group that go through LDLQ as one matrix."""

    ranges: Sequence[tuple[Matrix, int, int]]  # each with its first row and its end
    hessian: Hessian
    statistics: Statistics = field(default_factory=Statistics)  # those that replace the plan's, for the rows in hand

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.hessian.values, *self.statistics) if tensor is not None)

    def factorized(self, scheme: Scheme, known: Statistics, reader: Reader) -> tuple[Statistics, BlockLDL | None]:
        own = {name: t.to(reader.device) for name, t in self.statistics._asdict().items() if t is not None}
        known = known._replace(input_vector=own.get("input_vector", known.input_vector))
        known, ldl = self.hessian.factorized(scheme, known, reader)
        return known._replace(**own), ldl

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_value(_rows, self.ranges, self.hessian, *self.statistics)


def _rows(ranges: Sequence[tuple[Matrix, int, int]], hessian: Hessian, *statistics: Tensor | None) -> LdlqRows:
    return LdlqRows(ranges, hessian, Statistics(*statistics))


def _by_value(make: Any, *arguments: Any) -> tuple[Any, ...]:
    """For pickling: torch would send a tensor through shared memory, of which a container has little."""
    arrays = {n: value.cpu().numpy() for n, value in enumerate(arguments) if isinstance(value, Tensor)}
    return _received, (make, [None if n in arrays else value for n, value in enumerate(arguments)], arrays)


def _received(make: Any, arguments: list[Any], arrays: dict[int, Any]) -> Any:
    return make(*(torch.tensor(arrays[n]) if n in arrays else value for n, value in enumerate(arguments)))
