"""What several units must share. Any worker can compute a statistic, and all get one result."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantizer.checkpoint import Matrix, Reader, row_runs
from schemes import Transform
from schemes.encoding import Statistics
from schemes.importance import floored

from .checks import bad_weights, has_non_finite

_RUN_WEIGHTS = 5 << 20
_CACHED = 512
_SUPER_WEIGHT = 16  # times the largest magnitude of a typical column
_HARMLESS_RATIO = 16  # of importance within a group, up to which the matrices need not be read


@dataclass(frozen=True, eq=False)
class Statistic(ABC):
    key: str
    matrices: tuple[Matrix, ...] = ()
    importance: "Statistic | None" = None  # of their inputs

    @cached_property
    def files(self) -> set[str]:
        return set().union(*(part.files for part in (*self.matrices, self.importance) if part))

    @abstractmethod
    def compute(self, reader: Reader, cache: "StatisticsCache") -> Tensor: ...


class StatisticsCache:
    """Shared by the threads of one device: the first to ask computes, and the others wait."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._results: OrderedDict[str, Future[Tensor]] = OrderedDict()

    def get(self, statistic: Statistic, reader: Reader) -> Tensor:
        mine: Future[Tensor] = Future()
        with self._lock:
            result = self._results.setdefault(statistic.key, mine)
            self._results.move_to_end(statistic.key)
            if len(self._results) > _CACHED:
                self._results.popitem(last=False)
        if result is mine:
            try:
                value = statistic.compute(reader, self)
                reader.wait()  # Other threads use other streams.
                mine.set_result(value)
            except BaseException as error:
                with self._lock:
                    self._results.pop(statistic.key, None)
                mine.set_exception(error)
        return result.result()


def _reduced(
    reader: Reader, matrix: Matrix, reduce: Callable[[Tensor], Tensor], rows: int | None = None
) -> Iterator[Tensor]:
    for start, stop in row_runs(matrix, _RUN_WEIGHTS, stop=min(rows or matrix.rows, matrix.rows)):
        result = reduce(reader.rows(matrix, start, stop))
        if has_non_finite(result):
            raise bad_weights(reader, matrix)
        yield result


class Amax(Statistic):
    """The largest magnitude among fused matrices."""

    def compute(self, reader: Reader, cache: StatisticsCache) -> Tensor:
        each = [amax for matrix in self.matrices for amax in _reduced(reader, matrix, lambda x: x.abs_().max())]
        return torch.stack(each).max()


@dataclass(frozen=True, eq=False)
class Known(Statistic):
    """Importance that needs no reading: it was measured, or comes from a norm."""

    values: Tensor = field(kw_only=True)

    def compute(self, reader: Reader, cache: StatisticsCache) -> Tensor:
        return floored(self.values.to(reader.device, torch.float32))


@dataclass(frozen=True, eq=False)
class OutputPower(Statistic):
    """The importance of what these matrices' rows produce, multiplied together: gate and up, or value."""

    # Each run of `head` rows feeds `repeat` heads of the next matrix.
    head: int = 1
    repeat: int = 1

    def compute(self, reader: Reader, cache: StatisticsCache) -> Tensor:
        inputs = cache.get(self.importance, reader) if self.importance else 1.0
        powers = [
            torch.cat(list(_reduced(reader, m, lambda x: x.square_().mul_(inputs).sum(1)))) for m in self.matrices
        ]
        product = torch.stack([floored(power) for power in powers]).prod(0)
        return floored(product).view(-1, self.head).repeat_interleave(self.repeat, 0).flatten()


@dataclass(frozen=True, eq=False)
class SparingSuperWeights(Statistic):
    """`importance`, with each column that holds a super weight raised to the most important one in its group.

    The scale search would otherwise clip that weight to suit a neighbour, on the word of an estimate.
    """

    importance: Statistic = field(kw_only=True)
    group: int = field(kw_only=True)

    def compute(self, reader: Reader, cache: StatisticsCache) -> Tensor:
        importance = cache.get(self.importance, reader)
        highest = F.max_pool1d(importance[None], self.group, ceil_mode=True)[0].repeat_interleave(self.group)
        highest = highest[: len(importance)]
        if not (highest > _HARMLESS_RATIO * importance).any():
            return importance
        each = [amax for m in self.matrices for amax in _reduced(reader, m, lambda x: x.abs_().amax(0))]
        amax = torch.stack(each).amax(0)
        return torch.where(amax > _SUPER_WEIGHT * amax.median(), highest, importance)


@dataclass(frozen=True, eq=False)
class InputVector(Statistic):
    """The input transform's vector for matrices that share an input, from their first `rows` rows."""

    transform: Transform = field(kw_only=True)
    rows: int | None = None

    def compute(self, reader: Reader, cache: StatisticsCache) -> Tensor:
        sums = [s for m in self.matrices for s in _reduced(reader, m, lambda x: x.square_().sum(0), self.rows)]
        power = torch.stack(sums).sum(0)
        importance = cache.get(self.importance, reader) if self.importance else torch.ones_like(power)
        return self.transform.fit(importance, power)


class LazyStatistics(NamedTuple):
    """A matrix's `Statistics`, before they are computed."""

    importance: Statistic | None = None
    input_vector: Statistic | None = None
    amax: Statistic | None = None

    @property
    def files(self) -> set[str]:
        return set().union(*(statistic.files for statistic in self if statistic))

    def resolve(self, reader: Reader, cache: StatisticsCache) -> Statistics:
        return Statistics(*(cache.get(statistic, reader) if statistic else None for statistic in self))
