"""Feeds an executor with batches, and journals what it has done."""

from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import closing
from itertools import chain
from queue import SimpleQueue
from typing import Any

from quantizer.checkpoint import Checkpoint, side_files
from quantizer.core import log, progress_bar
from quantizer.planning import Shard
from quantizer.writer import Staging, UnitResult, open_shards

from .launcher import Launcher
from .prefetcher import Prefetcher
from .thread_executor import Executor
from .units import Unit, batches, batches_in_source_order

# Of Hessians in flight, for each that can be worked on at once. A larger one counts as this much.
_HESSIAN_BYTES = 128 << 20
# As a wave: the next one is drawn only when all before it are in the shards.
BARRIER: list[Unit] = []


def _hessian_bytes(batch: list[Unit]) -> int:
    return min(batch[0].ldlq.nbytes, _HESSIAN_BYTES) if batch[0].ldlq else 0


class Scheduler:
    """Continues wherever an earlier run stopped: `pending` are the units that are left."""

    def __init__(self, checkpoint: Checkpoint, shards: list[Shard], units: list[Unit], staging: Staging) -> None:
        self.units, self.folder = units, staging.files
        self._prefetcher = Prefetcher(checkpoint, staging.downloads)
        other_bytes = self._prefetcher.disk_needed + side_files(checkpoint).nbytes(checkpoint.store)
        self._journal = open_shards(shards, staging, other_bytes)
        self.pending = [unit for unit in units if unit.number not in self._journal.results]
        self._running: dict[Future[Any], list[Unit]] = {}
        self._finished: SimpleQueue[Future[Any]] = SimpleQueue()

    def run(self, waves: Iterable[list[Unit]], launcher: Launcher, progress: bool) -> list[UnitResult]:
        """Returns a result for every unit. `waves` are the pending ones, each drawn once there is room for it."""
        total, left = (sum(unit.weights for unit in units) for units in (self.units, self.pending))
        if left < total:
            log.info("continuing the earlier run, of which %.0f%% is done", 100 - 100 * left / total)
        with (
            self._prefetcher.running(),
            closing(self._journal),
            progress_bar(
                total=total, initial=total - left, unit=" weights", unit_scale=True, shown=progress
            ) as self._bar,
            closing(launcher.start(self._prefetcher.paths, self.folder, self.pending)) as executor,
        ):
            for wave in chain(waves, [BARRIER]):
                for batch in self._batches(wave, executor):
                    self._submit(batch, executor, launcher.ldlq_slots * _HESSIAN_BYTES)
                while wave is BARRIER and self._running:
                    self._collect()
        return [self._journal.results[unit.number] for unit in self.units]

    def _batches(self, units: list[Unit], executor: Executor) -> list[list[Unit]]:
        if not self._prefetcher.remote:
            return list(batches(units, executor.batch_weights, executor.open_shards))
        self._prefetcher.expect(queue := list(batches_in_source_order(units, executor.batch_weights)))
        return queue

    def _submit(self, batch: list[Unit], executor: Executor, hessian_room: int) -> None:
        while self._running and not self._prefetcher.has_room(batch):
            self._collect()
        for download in self._prefetcher.request(batch):
            if not download.done():
                download.add_done_callback(self._finished.put)
            while not download.done():
                self._collect()
            download.result()
        self._prefetcher.check(batch)
        while (
            not self._finished.empty()
            or len(self._running) >= executor.capacity
            or sum(map(_hessian_bytes, [batch, *self._running.values()])) > hessian_room
        ):
            self._collect()
        future = executor.submit(batch)
        self._running[future] = batch
        future.add_done_callback(self._finished.put)

    def _collect(self) -> None:
        future = self._finished.get()
        if (batch := self._running.pop(future, None)) is not None:
            self._journal.record(future.result())
            self._bar.update(sum(unit.weights for unit in batch))
            self._prefetcher.finish(batch)
