"""Does the units of a batch, holding no more weights at once than its memory allows."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from quantizer.checkpoint import CPU, DTYPES, Reader
from quantizer.core import BadWeights, OpenFiles, QuantizeError
from quantizer.planning import SHAPE, Convert, Copy
from quantizer.writer import ShardWriter, UnitResult, Write, as_bytes
from schemes.encoding import Statistics
from schemes.ldlq import OUTPUT_BLOCK, BlockLDL

from .checks import bad_weights, check_first_block, has_non_finite
from .encoding import EncodeCall, EncodedRows, encode_rows, squared_sums
from .graphs import GraphStream
from .hessian import LdlqRows
from .microbatches import microbatches
from .statistics import LazyStatistics, StatisticsCache
from .units import Unit

_FEWEST_WEIGHTS = 1 << 14

Sums = tuple[float, float, bool]  # squared error, squared weights, and whether non-finite values were carried over


class Worker:
    """For one thread."""

    def __init__(
        self,
        sources: Mapping[str, Path],
        folder: Path,
        max_weights: int,
        cache: StatisticsCache,
        stream: GraphStream | None,
    ) -> None:
        self._folder, self._max_weights, self._cache, self._stream = folder, max_weights, cache, stream
        self._files, self._shortages, self._checked = OpenFiles(), 0, set[object]()
        self._reader = Reader(sources, stream.device if stream else CPU, self._files)
        if stream:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream.stream)

    def run(self, batch: list[Unit]) -> list[UnitResult]:
        shortages, results = self._shortages, []
        # Closed after each batch, or a deleted download would keep its disk space.
        with contextlib.closing(self._files):
            for units in [batch] if batch[0].ldlq else microbatches(batch, self._max_weights, self._stream):
                results += self._attempt(units) if self._shortages == shortages else self.run(units)
        self._reader.release()
        return results

    def _attempt(self, units: list[Unit]) -> list[UnitResult]:
        try:
            writer = ShardWriter(self._folder / units[0].output_file, self._files)
            return [
                UnitResult(unit.number, unit.output_file, *sums, writer.take_spans(unit.offsets.values()))
                for unit, sums in zip(units, self._convert(units, writer), strict=True)
            ]
        except (torch.OutOfMemoryError, MemoryError) as shortage:
            if self._max_weights <= _FEWEST_WEIGHTS:
                raise QuantizeError(
                    f"{self._reader.device} is out of memory even for a few rows; free some, or pass --device cpu"
                ) from shortage
        self._max_weights, self._shortages = self._max_weights // 2, self._shortages + 1
        if self._stream:
            self._stream.forget()
        return self.run(units)

    def _convert(self, units: list[Unit], writer: ShardWriter) -> list[Sums]:
        unit, task = units[0], units[0].task
        if isinstance(task, Copy):
            return [(0.0, 0.0, self._copy(task, unit, writer))]
        if task.action == "move":
            return [(0.0, 0.0, self._move(task, unit, writer))]
        if task.action == "decode":
            spoilt = [self._decode(task, part, writer) for part in unit.sliced(self._max_weights)]
            return [(0.0, 0.0, any(spoilt))]
        sums = squared_sums(self._encode(units, writer))
        for unit, (error, weights) in zip(units, sums, strict=True):
            if not math.isfinite(error + weights):
                raise bad_weights(self._reader, unit.matrix, unit.scheme.name)
        return [(*own, False) for own in sums]

    def _encode(self, units: list[Unit], writer: ShardWriter) -> list[np.ndarray]:
        """Returns each unit's norms of its rows."""
        for scheme, unit in {unit.scheme: unit for unit in reversed(units)}.items():
            if scheme not in self._checked:
                check_first_block(self._reader, unit.matrix, scheme)
                self._checked.add(scheme)
        statistics = [(unit.statistics or LazyStatistics()).resolve(self._reader, self._cache) for unit in units]
        if units[0].ldlq:
            return self._with_ldlq(units, units[0].ldlq, statistics[0], writer)
        if len(units) > 1:
            return self._together(units, statistics, None, self._stream, writer)
        parts = units[0].sliced(self._max_weights)
        return [np.hstack([self._together([part], statistics, None, self._stream, writer)[0] for part in parts])]

    def _with_ldlq(self, units: list[Unit], rows: LdlqRows, known: Statistics, writer: ShardWriter) -> list[np.ndarray]:
        scheme, stream = units[0].scheme, self._stream if rows.hessian.recurs else None
        statistics, ldl = rows.factorized(scheme, known, self._reader)
        starts = itertools.accumulate((stop - start for _, start, stop in rows.ranges), initial=0)
        firsts = {(matrix.name, start): next(starts) for matrix, start, _ in rows.ranges}
        placed = [(unit, firsts[unit.matrix.name, unit.start]) for unit in units]
        # A GEMM's rounding depends on its shape, so the rows stay together unless memory keeps running out.
        if self._shortages <= 1:
            (encoded,) = encode_rows([EncodeCall(scheme, rows.ranges, statistics, ldl)], self._reader, stream)
            return _write(writer, [(unit, encoded, first) for unit, first in placed])

        def alone(part: Unit, offset: int) -> np.ndarray:
            own = statistics.of_rows(offset + part.start, offset + part.stop)
            return self._together([part], [own], ldl, stream, writer)[0]

        limit = next(starts) * units[0].matrix.columns >> self._shortages - 1
        fewest = 1 if statistics.output_hessian is None else OUTPUT_BLOCK  # Two-sided LDLQ needs whole blocks.
        return [
            np.hstack([alone(part, first - unit.start) for part in unit.sliced(limit, fewest)])
            for unit, first in placed
        ]

    def _together(
        self,
        parts: Sequence[Unit],
        statistics: Sequence[Statistics],
        ldl: BlockLDL | None,
        stream: GraphStream | None,
        writer: ShardWriter,
    ) -> list[np.ndarray]:
        calls = [
            EncodeCall(part.scheme, [(part.matrix, part.start, part.stop)], own, ldl)
            for part, own in zip(parts, statistics, strict=True)
        ]
        return _write(writer, zip(parts, encode_rows(calls, self._reader, stream), itertools.repeat(0)))

    def _copy(self, task: Copy, unit: Unit, writer: ShardWriter) -> bool:
        non_finite, step = False, self._max_weights // 8 * 32
        whole = task.stored.viewed("U8", task.stored.nbytes)
        for start in range(unit.start, unit.stop, step):
            self._reader.release()
            raw = self._reader.host(whole.rows(start, min(start + step, unit.stop)))
            non_finite |= task.stored.name.endswith(".weight") and has_non_finite(raw.view(DTYPES[task.stored.dtype]))
            writer.write(Write(unit.offsets["weight"], start, as_bytes(raw)))
        return non_finite

    def _move(self, task: Convert, unit: Unit, writer: ShardWriter) -> bool:
        self._reader.release()
        if len({float(self._reader.host(stored)) for stored in task.must_agree}) > 1:
            raise BadWeights(
                f"{' and '.join(stored.name for stored in task.must_agree)} differ, and stock vLLM would use one "
                "for all; pass --layout plugin"
            )
        parts, _ = task.matrix.stored_rows(unit.start, unit.stop)
        tensors = task.matrix.encoding.as_scheme({suffix: self._reader.host(part) for suffix, part in parts.items()})
        stored = {
            suffix: as_bytes(tensor.to(DTYPES[task.slots[suffix].dtype]) if tensor.is_floating_point() else tensor)
            for suffix, tensor in tensors.items()
        }
        writer.write(*_writes(unit, stored, 0))
        return any(map(has_non_finite, tensors.values()))

    def _decode(self, task: Convert, unit: Unit, writer: ShardWriter) -> bool:
        slot = task.slots["weight"]
        rows = self._reader.rows(task.matrix, unit.start, unit.stop)
        if task.beside:
            rows = torch.cat([rows, *(self._reader.rows(matrix, 0, matrix.rows) for matrix in task.beside)])
        cast = (rows.T if task.transpose else rows).to(DTYPES[slot.dtype]).cpu()
        if (non_finite := has_non_finite(cast)) and not has_non_finite(rows):
            raise BadWeights(f"{task.matrix.name} overflows {slot.dtype}; pass --dtype float32")
        position = (task.first_element + unit.start * task.matrix.columns) * cast.itemsize
        writer.write(Write(unit.offsets["weight"], position, as_bytes(cast)))
        return non_finite


def _writes(unit: Unit, tensors: Mapping[str, np.ndarray], first: int) -> Iterator[Write]:
    """The unit's rows lie in `tensors` from row `first` on. What serves all rows goes with a matrix's first ones."""
    for suffix, spec in unit.scheme.tensors(unit.matrix.rows, unit.matrix.columns).items():
        if span := spec.row_span:
            stride = unit.task.slots[suffix].nbytes // spec.shape[0]
            own = tensors[suffix][first // span * stride : -(-(first + unit.stop - unit.start) // span) * stride]
            yield Write(unit.offsets[suffix], unit.start // span * stride, own)
        elif unit.start == 0:
            yield Write(unit.offsets[suffix], 0, tensors[suffix])
    if SHAPE in unit.offsets and unit.start == 0:
        yield Write(unit.offsets[SHAPE], 0, np.array([unit.matrix.rows, unit.matrix.columns], "<i8").view(np.uint8))


def _write(writer: ShardWriter, parts: Iterable[tuple[Unit, EncodedRows, int]]) -> list[np.ndarray]:
    parts = list(parts)
    writer.write(*(write for unit, encoded, first in parts for write in _writes(unit, encoded.tensors, first)))
    return [encoded.norms[:, first : first + unit.stop - unit.start] for unit, encoded, first in parts]
