"""Crews in other processes, any of which may die."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Protocol

from quantizer.core.errors import QuantizeError
from quantizer.core.messages import log

from .resources import Share
from .thread_executor import Crew
from .units import UNIT_WEIGHTS, Outcome, Unit

_RESTARTS = 2
_starting = threading.Lock()


class CrewLost(Exception):
    """Its process or machine is gone."""


class RemoteCrew(Protocol):
    name: str

    def run(self, batch: list[Unit]) -> list[Outcome]: ...

    def successor(self) -> "RemoteCrew | None":
        """What takes its place once it is lost."""

    def close(self) -> None: ...


class Team:
    """Sends each batch to the least busy crew or, with `owned_shards`, to its shard's owner."""

    batch_weights = 16 * UNIT_WEIGHTS

    def __init__(self, crews: Sequence[RemoteCrew], owned_shards: bool) -> None:
        self.capacity = self.open_shards = 2 * len(crews)
        self._crews, self._owned_shards = list(crews), owned_shards
        self._owners: dict[str, RemoteCrew] = {}
        self._busy: Counter[RemoteCrew] = Counter()
        self._lock, self._closed = threading.Lock(), False
        self._senders = ThreadPoolExecutor(self.capacity, "sender")

    def submit(self, batch: list[Unit]) -> Future[list[Outcome]]:
        return self._senders.submit(self._deliver, batch)

    def _deliver(self, batch: list[Unit]) -> list[Outcome]:
        while True:
            crew = self._claim(batch[0].output_file)
            try:
                return crew.run(batch)
            except CrewLost:
                self._replace(crew)
            finally:
                with self._lock:
                    self._busy[crew] -= 1

    def _claim(self, shard: str) -> RemoteCrew:
        with self._lock:
            if not self._crews or self._closed:
                raise QuantizeError("every worker died; lower --max-memory and run the same command to continue")
            crew = self._owners.get(shard)
            if crew is None or crew not in self._crews:
                owned = Counter(self._owners.values())
                crew = min(self._crews, key=lambda candidate: (self._busy[candidate], owned[candidate]))
            if self._owned_shards:
                self._owners[shard] = crew
            self._busy[crew] += 1
            return crew

    def _replace(self, crew: RemoteCrew) -> None:
        with self._lock:
            if crew in self._crews and not self._closed:
                log.warning("the worker on %s died; its work is being redone", crew.name)
                self._crews.remove(crew)
                crew.close()
                self._crews += filter(None, [crew.successor()])

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for crew in self._crews:
            crew.close()
        self._senders.shutdown(cancel_futures=True)


_run_here: Callable[[list[Unit]], list[Outcome]]


def _start_here(sources: Mapping[str, Path], folder: Path, share: Share) -> None:
    global _run_here
    _run_here = Crew(sources, folder, share).run
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    atexit.register(os._exit, 0)  # Unloading torch takes a second, and the parent waits for each process.
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(batch: list[Unit]) -> list[Outcome]:
    return _run_here(batch)


class ProcessCrew:
    def __init__(self, sources: Mapping[str, Path], folder: Path, share: Share, restarts: int = _RESTARTS) -> None:
        self.name = share.device
        self._sources, self._folder, self._share, self._restarts = sources, folder, share, restarts
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _start_here, (sources, folder, share))
        # Started without the caller's script, which would otherwise run again there unless it guards against that.
        with _starting:
            script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            try:
                self._process.submit(int)
            finally:
                sys.modules["__main__"] = script

    def run(self, batch: list[Unit]) -> list[Outcome]:
        try:
            return self._process.submit(_run, batch).result()
        except BrokenProcessPool as error:
            raise CrewLost from error
        except RuntimeError as error:  # A GPU fault spoils its process; a closed executor raises this too.
            log.warning("%s: %s", self.name, str(error).partition("\n")[0])
            raise CrewLost from error

    def successor(self) -> "ProcessCrew | None":
        # Smaller pieces, in case it was killed for its memory.
        smaller = self._share._replace(piece=self._share.piece // 4)
        return ProcessCrew(self._sources, self._folder, smaller, self._restarts - 1) if self._restarts else None

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)
