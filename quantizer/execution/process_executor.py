"""Executors in other processes, any of which may die, and the pool that shares out their work."""

import atexit
import multiprocessing
import os
import re
import signal
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Protocol

from quantizer.core import QuantizeError, log
from quantizer.writer import UnitResult

from .resources import Budget
from .thread_executor import Executor, ThreadExecutor, run_split
from .units import UNIT_WEIGHTS, Unit

_RESTARTS = 2
_GPU_FAULT = re.compile(r"(CUDA|HIP) (driver )?error|Triton Error")  # It spoils the process, so a new one may succeed.
_starting = threading.Lock()


class ExecutorLost(Exception):
    """Its process or machine is gone. The message is the cause, if that is known."""


class RemoteExecutor(Protocol):
    name: str

    def run(self, batch: list[Unit]) -> list[UnitResult]: ...

    def successor(self) -> "RemoteExecutor | None":
        """What takes its place once it is lost."""

    def close(self) -> None: ...


class ExecutorPool:
    """Sends each batch to the least busy executor or, with `owned_shards`, to its shard's owner."""

    batch_weights = 16 * UNIT_WEIGHTS

    def __init__(self, executors: Sequence[RemoteExecutor], owned_shards: bool) -> None:
        self.capacity = self.open_shards = 2 * len(executors)
        self._executors, self._owned_shards = list(executors), owned_shards
        self._owners: dict[str, RemoteExecutor] = {}
        self._busy: Counter[RemoteExecutor] = Counter()
        self._lock, self._closed, self._cause = threading.Lock(), False, ""
        self._senders = ThreadPoolExecutor(self.capacity, "sender")

    def submit(self, batch: list[Unit]) -> Future[list[UnitResult]]:
        return self._senders.submit(self._deliver, batch)

    def _deliver(self, batch: list[Unit]) -> list[UnitResult]:
        while True:
            executor = self._claim(batch[0].output_file)
            try:
                return executor.run(batch)
            except ExecutorLost as lost:
                self._replace(executor, str(lost))
            finally:
                with self._lock:
                    self._busy[executor] -= 1

    def _claim(self, shard: str) -> RemoteExecutor:
        with self._lock:
            if not self._executors or self._closed:
                cause = self._cause or "killed, probably for their memory, so lower --max-memory"
                raise QuantizeError(f"every worker died ({cause}); run the same command to continue")
            executor = self._owners.get(shard)
            if executor is None or executor not in self._executors:
                owned = Counter(self._owners.values())
                executor = min(self._executors, key=lambda candidate: (self._busy[candidate], owned[candidate]))
            if self._owned_shards:
                self._owners[shard] = executor
            self._busy[executor] += 1
            return executor

    def _replace(self, executor: RemoteExecutor, cause: str) -> None:
        with self._lock:
            self._cause = cause or self._cause
            if executor in self._executors and not self._closed:
                log.warning("the worker on %s died; its work is being redone%s", executor.name, cause and f" ({cause})")
                self._executors.remove(executor)
                executor.close()
                self._executors += filter(None, [executor.successor()])

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for executor in self._executors:
            executor.close()
        self._senders.shutdown(cancel_futures=True)


_run_here: Callable[[list[Unit]], list[UnitResult]]


def _start_here(sources: Mapping[str, Path], folder: Path, budget: Budget) -> None:
    global _run_here
    _run_here = partial(run_split, ThreadExecutor(sources, folder, budget), budget.threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    atexit.register(os._exit, 0)  # Unloading torch takes a second, and the parent waits for each process.
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(batch: list[Unit]) -> list[UnitResult]:
    return _run_here(batch)


def local_executor(sources: Mapping[str, Path], folder: Path, budgets: Sequence[Budget]) -> Executor:
    """Threads for one budget, and otherwise a process for each."""
    if len(budgets) == 1:
        return ThreadExecutor(sources, folder, budgets[0])
    return ExecutorPool([ProcessExecutor(sources, folder, budget) for budget in budgets], owned_shards=False)


class ProcessExecutor:
    def __init__(self, sources: Mapping[str, Path], folder: Path, budget: Budget, restarts: int = _RESTARTS) -> None:
        self.name = budget.device
        self._sources, self._folder, self._budget, self._restarts = sources, folder, budget, restarts
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _start_here, (sources, folder, budget))
        # Started without the caller's script, which would otherwise run again there unless it guards against that.
        with _starting:
            script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            try:
                self._process.submit(int)
            finally:
                sys.modules["__main__"] = script

    def run(self, batch: list[Unit]) -> list[UnitResult]:
        try:
            future = self._process.submit(_run, batch)
        except RuntimeError as error:  # It died during another batch, and may have been closed since.
            raise ExecutorLost from error
        try:
            return future.result()
        except (BrokenProcessPool, CancelledError) as error:
            raise ExecutorLost from error
        except RuntimeError as error:
            if not _GPU_FAULT.search(cause := str(error).partition("\n")[0]):
                raise
            raise ExecutorLost(cause) from error

    def successor(self) -> "ProcessExecutor | None":
        # Fewer weights at once, in case it was killed for its memory.
        smaller = self._budget._replace(max_weights=self._budget.max_weights // 4)
        return ProcessExecutor(self._sources, self._folder, smaller, self._restarts - 1) if self._restarts else None

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)
