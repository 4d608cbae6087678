"""The interface of an executor, and the one that runs worker threads on one device."""

import itertools
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch

from quantizer.writer import UnitResult

from .graphs import GraphStream
from .resources import Budget
from .statistics import StatisticsCache
from .units import UNIT_WEIGHTS, Unit, batches
from .worker import Worker

_STREAMS = 4  # So that H2D, compute and D2H overlap.


class Executor(Protocol):
    capacity: int  # batches in flight
    batch_weights: int
    open_shards: int  # written by turns

    def submit(self, batch: list[Unit]) -> Future[list[UnitResult]]: ...

    def close(self) -> None: ...


def run_split(executor: Executor, ways: int, batch: list[Unit]) -> list[UnitResult]:
    """Spreads one batch over an executor's threads or processes, and waits for it."""
    weights = min(executor.batch_weights, sum(unit.weights for unit in batch) // ways)
    futures = [executor.submit(part) for part in batches(batch, weights, open_shards=1)]
    return [result for future in futures for result in future.result()]


class ThreadExecutor:
    def __init__(self, sources: Mapping[str, Path], folder: Path, budget: Budget) -> None:
        self.batch_weights = UNIT_WEIGHTS // 2 if budget.device == "cpu" else 4 * UNIT_WEIGHTS
        self.capacity = 3 * budget.threads
        self.open_shards = budget.threads
        self._sources, self._folder, self._budget = sources, folder, budget
        self._cache, self._local = StatisticsCache(), threading.local()
        on_cpu = budget.device == "cpu"
        self._streams = [None if on_cpu else GraphStream(torch.device(budget.device)) for _ in range(_STREAMS)]
        self._turns = itertools.cycle(self._streams)
        # glibc returns freed blocks to the system until it has seen a larger one freed, and refaulting them is slow.
        torch.empty(31 << 20, dtype=torch.uint8)
        self._torch_threads = torch.get_num_threads()
        # One torch thread each, so that sums add up in one order whatever the machine.
        self._threads = ThreadPoolExecutor(budget.threads, "worker", torch.set_num_threads, (1,))

    def submit(self, batch: list[Unit]) -> Future[list[UnitResult]]:
        return self._threads.submit(self._work, batch)

    def _work(self, batch: list[Unit]) -> list[UnitResult]:
        if not hasattr(self._local, "worker"):
            stream = next(self._turns)
            self._local.worker = Worker(self._sources, self._folder, self._budget.max_weights, self._cache, stream)
        return self._local.worker.run(batch)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for stream in filter(None, self._streams):
            stream.drop_graphs()
        torch.set_num_threads(self._torch_threads)
