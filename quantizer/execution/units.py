"""Cuts tasks into units, and orders them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from quantizer.checkpoint.reader import row_runs
from quantizer.planning.tasks import Copy, Task

from .statistics import Guide

# Fixed, so that a journal and its sums mean the same whatever the threads and memory of a run.
UNIT_WEIGHTS = 8 << 20
UNIT_BYTES = 16 << 20


class Unit(NamedTuple):
    number: int
    task: Task
    start: int  # rows, or bytes of a copy
    stop: int
    guide: Guide | None

    @property
    def weights(self) -> int:
        if isinstance(self.task, Copy):
            return (self.stop - self.start) // 2
        return (self.stop - self.start) * self.task.matrix.columns

    @property
    def output_file(self) -> str:
        return next(iter(self.task.slots.values())).file

    @property
    def main_file(self) -> str:
        task = self.task
        return (task.stored if isinstance(task, Copy) else next(task.matrix.tensor.stored())).file

    @property
    def files(self) -> set[str]:
        """The source files that it reads."""
        if isinstance(self.task, Copy):
            return {self.task.stored.file}
        own = self.task.matrix.files | {stored.file for stored in self.task.must_agree}
        return own | self.guide.files if self.guide else own


class Outcome(NamedTuple):
    number: int
    squared_error: float
    squared_weights: float
    non_finite: bool  # in bytes that were carried over as they are
    spans: Sequence[tuple[int, int, int]]  # what was written: offset, length, CRC-32


def cut_units(tasks: Iterable[Task], guides: Mapping[str, Guide]) -> list[Unit]:
    units: list[Unit] = []
    for task in tasks:
        guide = None
        if isinstance(task, Copy):
            size = task.stored.nbytes
            runs = [(start, min(start + UNIT_BYTES, size)) for start in range(0, size, UNIT_BYTES)]
        elif task.transpose or task.matrix.transposed:
            runs, guide = [(0, task.matrix.rows)], guides.get(task.matrix.name)
        else:
            runs, guide = row_runs(task.matrix, UNIT_WEIGHTS), guides.get(task.matrix.name)
        units += [Unit(len(units) + n, task, start, stop, guide) for n, (start, stop) in enumerate(runs)]
    return units


def batches(units: Iterable[Unit], weights: int, open_shards: int) -> Iterator[list[Unit]]:
    """Batches for one output shard each, taking turns among `open_shards` shards.

    A file system serialises the writes to one file, and on a cluster each shard has one owner.
    """
    by_shard: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        by_shard[unit.output_file].append(unit)
    waiting = (_batches_of(own, weights) for own in by_shard.values())
    active = list(itertools.islice(waiting, open_shards))
    while active:
        lane = active.pop(0)
        if batch := next(lane, None):
            yield batch
            active.append(lane)
        else:
            active += itertools.islice(waiting, 1)


def _batches_of(units: Iterable[Unit], weights: int) -> Iterator[list[Unit]]:
    batch: list[Unit] = []
    total = 0
    for unit in units:
        if batch and (total + unit.weights > weights or unit.output_file != batch[0].output_file):
            yield batch
            batch, total = [], 0
        batch.append(unit)
        total += unit.weights
    if batch:
        yield batch


def batches_in_source_order(units: Iterable[Unit], weights: int) -> Iterator[list[Unit]]:
    """Finishes with one source shard before it turns to the next, so that a download can be deleted early."""
    by_file: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        by_file[unit.main_file].append(unit)
    for own in by_file.values():
        yield from _batches_of(own, weights)
