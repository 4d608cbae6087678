"""Cuts tasks into units, and gathers units into batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from quantizer.checkpoint import Matrix, row_runs
from quantizer.planning import Convert, Copy, Shard, Task
from schemes import Scheme

from .hessian import LdlqRows
from .statistics import LazyStatistics

# Fixed, so that a journal and its sums mean the same whatever the threads and memory of a run.
UNIT_WEIGHTS = 8 << 20
UNIT_BYTES = 16 << 20
UNIT_ROWS = 128  # A source's FP8 blocks are this high.


class Unit(NamedTuple):
    number: int
    task: Task
    start: int  # rows, or bytes of a copy
    stop: int
    output_file: str
    offsets: Mapping[str, int]  # of the task's slots in that file
    statistics: LazyStatistics | None
    ldlq: LdlqRows | None = None

    @property
    def matrix(self) -> Matrix:
        return cast(Convert, self.task).matrix

    @property
    def scheme(self) -> Scheme:
        return cast(Scheme, cast(Convert, self.task).scheme)

    @property
    def weights(self) -> int:
        length = self.stop - self.start
        return length // 2 if isinstance(self.task, Copy) else length * self.task.matrix.columns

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
        own = own.union(*(matrix.files for matrix in self.task.beside))
        return own | self.statistics.files if self.statistics else own

    def sliced(self, weights: int, fewest_rows: int = 1) -> list["Unit"]:
        rows = UNIT_ROWS if weights >= UNIT_ROWS * self.matrix.columns else fewest_rows
        ranges = _row_ranges(cast(Convert, self.task), weights, self.start, self.stop, rows)
        return [self._replace(start=start, stop=stop) for start, stop in ranges]


def _row_ranges(task: Convert, weights: int, start: int, stop: int, rows: int = UNIT_ROWS) -> list[tuple[int, int]]:
    """Of about `weights` weights at most, cut at multiples of `rows` where the scheme allows."""
    if task.transpose or task.matrix.transposed:
        return [(start, stop)]
    return row_runs(task.matrix, weights, start, stop, math.lcm(rows, task.scheme.row_alignment if task.scheme else 1))


def cut_units(tasks: Iterable[Task], shards: Iterable[Shard], statistics: Mapping[str, LazyStatistics]) -> list[Unit]:
    places = {name: (shard.file, offset) for shard in shards for name, offset in shard.offsets().items()}
    units: list[Unit] = []
    for task in tasks:
        if isinstance(task, Copy):
            size, own = task.stored.nbytes, None
            runs = [(start, min(start + UNIT_BYTES, size)) for start in range(0, size, UNIT_BYTES)]
        else:
            runs, own = _row_ranges(task, UNIT_WEIGHTS, 0, task.matrix.rows), statistics.get(task.matrix.name)
        file = places[next(iter(task.slots.values())).name][0]
        offsets = {suffix: places[slot.name][1] for suffix, slot in task.slots.items()}
        units += [Unit(len(units) + n, task, *run, file, offsets, own) for n, run in enumerate(runs)]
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
        shard = active.pop(0)
        if batch := next(shard, None):
            yield batch
            active.append(shard)
        else:
            active += itertools.islice(waiting, 1)


def _batches_of(units: Iterable[Unit], weights: int) -> Iterator[list[Unit]]:
    """Units that go through LDLQ together are one batch, however large."""
    for (_, ldlq), alike in itertools.groupby(units, lambda unit: (unit.output_file, unit.ldlq)):
        batch, total = list[Unit](), 0
        for unit in alike:
            if batch and not ldlq and total + unit.weights > weights:
                yield batch
                batch, total = [], 0
            batch.append(unit)
            total += unit.weights
        yield batch


def batches_in_source_order(units: Iterable[Unit], weights: int) -> Iterator[list[Unit]]:
    """Finishes with one source shard before it turns to the next, so that a download can be deleted early."""
    by_file: dict[str, list[Unit]] = defaultdict(list)
    for unit in units:
        by_file[unit.main_file].append(unit)
    for own in by_file.values():
        yield from _batches_of(own, weights)
