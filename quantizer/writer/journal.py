"""The record of finished units. A unit enters it only after its bytes are durable."""

import json
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantizer.execution.units import Outcome

INTERVAL = 2.0


def _line(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _read(path: Path) -> tuple[list[Outcome], int]:
    """The outcomes before the first torn line, and where that starts."""
    outcomes, length = [], 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        if not line.endswith(b"\n") or line[:8] != b"%08x" % zlib.crc32(line[9:-1]):
            break
        outcomes += [Outcome._make([*fields, list(map(tuple, spans))]) for *fields, spans in json.loads(line[9:])]
        length += len(line)
    return outcomes, length


class Journal:
    """`sync` makes the given outcomes' bytes durable. It runs beside the workers, which never wait for it."""

    def __init__(self, path: Path, sync: Callable[[list[Outcome]], None]) -> None:
        earlier, length = _read(path)
        self.outcomes = {outcome.number: outcome for outcome in earlier}
        self._stream, self._sync = path.open("ab", buffering=0), sync
        self._stream.truncate(length)
        self._waiting: list[Outcome] = []
        self._failure: OSError | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="journal", daemon=True)
        self._thread.start()

    def record(self, outcomes: list[Outcome]) -> None:
        if self._failure:
            raise self._failure
        self.outcomes |= {outcome.number: outcome for outcome in outcomes}
        with self._lock:
            self._waiting += outcomes

    def _keep(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(INTERVAL)
            with self._lock:
                outcomes, self._waiting = self._waiting, []
            try:
                if outcomes:
                    self._sync(outcomes)
                    self._stream.write(_line(outcomes))
                    os.fsync(self._stream.fileno())
            except OSError as error:
                self._failure = error
                return

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._stream.close()
        if self._failure:
            raise self._failure
