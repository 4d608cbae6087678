"""The record of finished units. A unit enters it only after its bytes are durable."""

import json
import os
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantizer.core import sync_file

from .shard_writer import Span

INTERVAL = 2.0


class UnitResult(NamedTuple):
    number: int
    file: str
    squared_error: float
    squared_weights: float
    non_finite: bool  # in bytes that were carried over as they are
    spans: Sequence[Span]


def _line(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _read(path: Path) -> tuple[list[UnitResult], int]:
    """The results before the first torn line, and where that starts."""
    results, length = [], 0
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
        if not line.endswith(b"\n") or line[:8] != b"%08x" % zlib.crc32(line[9:-1]):
            break
        results += [UnitResult._make([*fields, list(map(tuple, spans))]) for *fields, spans in json.loads(line[9:])]
        length += len(line)
    return results, length


class Journal:
    """Syncs the shards in `folder` and appends to its file in a thread of its own, so that workers never wait."""

    def __init__(self, path: Path, folder: Path) -> None:
        earlier, length = _read(path)
        self.results = {result.number: result for result in earlier}
        self._stream, self._folder = path.open("ab", buffering=0), folder
        self._stream.truncate(length)
        self._waiting: list[UnitResult] = []
        self._failure: OSError | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="journal", daemon=True)
        self._thread.start()

    def record(self, results: list[UnitResult]) -> None:
        if self._failure:
            raise self._failure
        self.results |= {result.number: result for result in results}
        with self._lock:
            self._waiting += results

    def _keep(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(INTERVAL)
            with self._lock:
                results, self._waiting = self._waiting, []
            try:
                if results:
                    for file in {result.file for result in results}:
                        sync_file(self._folder / file)
                    self._stream.write(_line(results))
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
