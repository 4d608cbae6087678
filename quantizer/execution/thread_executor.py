"""The threads of one device."""

import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch

from .graphs import Lane
from .resources import Share
from .statistics import StatisticsCache
from .units import UNIT_WEIGHTS, Outcome, Unit, batches
from .worker import Worker

_GPU_LANES = 4  # Copying in, computing, copying out, and changing hands.


class Pool(Protocol):
    capacity: int  # batches in flight
    batch_weights: int
    open_shards: int  # written by turns

    def submit(self, batch: list[Unit]) -> Future[list[Outcome]]: ...

    def close(self) -> None: ...


class Crew:
    def __init__(self, sources: Mapping[str, Path], folder: Path, share: Share) -> None:
        self.batch_weights = UNIT_WEIGHTS // 2 if share.device == "cpu" else 4 * UNIT_WEIGHTS
        self.capacity = 3 * share.threads
        self.open_shards = share.threads
        self._sources, self._folder, self._share = sources, folder, share
        self._cache, self._local = StatisticsCache(), threading.local()
        self._device = torch.device(share.device)
        self._gpu_lanes = itertools.cycle(
            [Lane(self._device) if self._device.type == "cuda" else None for _ in range(_GPU_LANES)]
        )
        _keep_freed_memory()
        self._torch_threads = torch.get_num_threads()
        # One torch thread each, so that sums add up in one order whatever the machine.
        self._threads = ThreadPoolExecutor(share.threads, "worker", torch.set_num_threads, (1,))

    def submit(self, batch: list[Unit]) -> Future[list[Outcome]]:
        return self._threads.submit(self._work, batch)

    def run(self, batch: list[Unit]) -> list[Outcome]:
        """Spreads one batch over the threads."""
        weights = min(self.batch_weights, sum(unit.weights for unit in batch) // self._share.threads)
        futures = [self.submit(part) for part in batches(batch, weights, open_shards=1)]
        return [done for future in futures for done in future.result()]

    def _work(self, batch: list[Unit]) -> list[Outcome]:
        if not hasattr(self._local, "worker"):
            lane = next(self._gpu_lanes)
            self._local.worker = Worker(self._sources, self._folder, self._share.piece, self._cache, lane)
        return self._local.worker.run(batch)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)


def _keep_freed_memory() -> None:
    """glibc returns freed blocks to the system until it has seen a larger one freed, and refaulting them is slow."""
    torch.empty(31 << 20, dtype=torch.uint8)
