"""Does one bundle of units at a time, in pieces that fit its memory."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from quantizer.checkpoint.header import DTYPES
from quantizer.checkpoint.reader import CPU, Reader, row_runs
from quantizer.core.errors import BadWeights, QuantizeError
from quantizer.core.files import OpenFiles
from quantizer.planning.tasks import Convert, Copy
from quantizer.writer.shard_writer import Output, Part, as_bytes, parts_of_rows
from schemes import BlockScales
from schemes.encoding import Guidance

from .checks import has_non_finite
from .encoding import squared_sums
from .graphs import Lane
from .microbatches import bundles
from .pieces import Piece, encode_pieces
from .statistics import StatisticsCache
from .units import Outcome, Unit

SMALLEST_PIECE = 1 << 14


class Worker:
    """For one thread."""

    def __init__(
        self, sources: Mapping[str, Path], folder: Path, piece: int, cache: StatisticsCache, lane: Lane | None
    ) -> None:
        self._folder, self._piece, self._cache, self._lane = folder, piece, cache, lane
        self._files = OpenFiles()
        self._reader = Reader(sources, lane.device if lane else CPU, self._files)
        if lane:
            torch.cuda.set_device(lane.device)
            torch.cuda.set_stream(lane.stream)

    def run(self, batch: list[Unit]) -> list[Outcome]:
        piece, outcomes = self._piece, []
        # Closed after each batch, or a deleted download would keep its disk space.
        with contextlib.closing(self._files):
            for bundle in bundles(batch, piece, self._lane):
                outcomes += self._run(bundle) if self._piece == piece else self.run(bundle)  # Memory ran short.
        return outcomes

    def _run(self, bundle: list[Unit]) -> list[Outcome]:
        try:
            output = Output(self._folder / bundle[0].output_file, self._files)
            return [
                Outcome(unit.number, *found, output.spans(unit.task))
                for unit, found in zip(bundle, self._convert(bundle, output), strict=True)
            ]
        except (torch.OutOfMemoryError, MemoryError) as shortage:
            if self._piece <= SMALLEST_PIECE:
                raise QuantizeError(
                    f"{self._reader.device} is out of memory even for the smallest pieces; free some, "
                    "or pass --device cpu"
                ) from shortage
        self._piece //= 2
        if self._lane:
            self._lane.forget()
        return self.run(bundle)

    def _convert(self, bundle: list[Unit], output: Output) -> list[tuple[float, float, bool]]:
        unit, task = bundle[0], bundle[0].task
        if isinstance(task, Copy):
            return [(0.0, 0.0, self._copy(task, unit, output))]
        if task.action == "move":
            return [(0.0, 0.0, self._move(task, unit, output))]
        if task.action == "decode":
            spoilt = [self._decode(task, *run, output) for run in self._pieces(task, unit)]
            return [(0.0, 0.0, any(spoilt))]
        whole = [self._whole(unit) for unit in bundle]
        if len(whole) > 1:
            norms = self._encode(whole, output)
        else:
            pieces = [Piece(task, *run, whole[0].guidance) for run in self._pieces(task, unit)]
            norms = [np.hstack([self._encode([piece], output)[0] for piece in pieces])]
        return [(*sums, False) for sums in squared_sums(norms, [piece.task for piece in whole], self._reader)]

    def _whole(self, unit: Unit) -> Piece:
        assert isinstance(unit.task, Convert)
        guidance = unit.guide.resolve(self._reader, self._cache) if unit.guide else Guidance()
        return Piece(unit.task, unit.start, unit.stop, guidance)

    def _pieces(self, task: Convert, unit: Unit) -> list[tuple[int, int]]:
        if task.transpose or task.matrix.transposed:
            return [(unit.start, unit.stop)]
        scales = task.scheme and task.scheme.scales
        needed = scales.rows if isinstance(scales, BlockScales) else 1
        align = 128 if self._piece >= 128 * task.matrix.columns else needed
        return row_runs(task.matrix, self._piece, unit.start, unit.stop, align)

    def _copy(self, task: Copy, unit: Unit, output: Output) -> bool:
        non_finite, step = False, self._piece // 8 * 32
        whole = task.stored.viewed("U8", task.stored.nbytes)
        for start in range(unit.start, unit.stop, step):
            self._reader.release()
            raw = self._reader.host(whole.rows(start, min(start + step, unit.stop)))
            non_finite |= task.slot.name.endswith(".weight") and has_non_finite(raw.view(DTYPES[task.slot.dtype]))
            output.write(Part(task.slot, start, as_bytes(raw)))
        return non_finite

    def _move(self, task: Convert, unit: Unit, output: Output) -> bool:
        self._reader.release()
        if len({float(self._reader.host(stored)) for stored in task.must_agree}) > 1:
            raise BadWeights(
                f"{' and '.join(stored.name for stored in task.must_agree)} differ, and stock vLLM would use one "
                "for all; pass --layout plugin"
            )
        parts, _ = task.matrix.stored_rows(unit.start, unit.stop)
        tensors = task.matrix.encoding.as_scheme({suffix: self._reader.host(part) for suffix, part in parts.items()})
        stored = {suffix: as_bytes(tensor.to(DTYPES[task.slots[suffix].dtype])) for suffix, tensor in tensors.items()}
        output.write(*parts_of_rows(task, unit.start, stored))
        return any(map(has_non_finite, tensors.values()))

    def _decode(self, task: Convert, start: int, stop: int, output: Output) -> bool:
        slot = task.slots["weight"]
        rows = self._reader.rows(task.matrix, start, stop)
        cast = (rows.T if task.transpose else rows).to(DTYPES[slot.dtype]).cpu()
        if (non_finite := has_non_finite(cast)) and not has_non_finite(rows):
            raise BadWeights(f"{task.matrix.name} overflows {slot.dtype}; pass --dtype float32")
        output.write(Part(slot, (task.first_element + start * task.matrix.columns) * cast.itemsize, as_bytes(cast)))
        return non_finite

    def _encode(self, pieces: list[Piece], output: Output) -> list[np.ndarray]:
        """Returns the norms of each row's error and weights."""
        results, parts = encode_pieces(pieces, self._reader, self._lane), list[Part]()
        for piece, result in zip(pieces, results, strict=True):
            parts += parts_of_rows(piece.task, piece.start, result.tensors, result.checksums)
        output.write(*parts)
        return [result.norms for result in results]
