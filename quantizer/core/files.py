"""File descriptors, gathered reads and writes, and writes that survive a power cut."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

Placed = tuple[int, memoryview]  # A buffer, and its offset in a file.


class OpenFiles:
    """Descriptors that stay open until `close`."""

    def __init__(self) -> None:
        self._descriptors: dict[Path, int] = {}

    def get(self, path: Path, mode: int) -> int:
        if path not in self._descriptors:
            self._descriptors[path] = os.open(path, mode)
        return self._descriptors[path]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


def transfer(call: Callable[[int, list[memoryview], int], int], descriptor: int, buffers: Iterable[Placed]) -> None:
    """Reads or writes the buffers, neighbours in one call. An EOFError holds the offset at which the file ended."""
    runs: list[tuple[int, list[memoryview]]] = []
    end = -1
    for offset, buffer in sorted(buffers, key=lambda placed: placed[0]):
        if offset != end:
            runs.append((offset, []))
        runs[-1][1].append(buffer)
        end = offset + len(buffer)
    for offset, run in runs:
        while any(run):
            if not (count := call(descriptor, run, offset)):
                raise EOFError(offset)
            offset += count
            while run and count >= len(run[0]):
                count -= len(run.pop(0))
            run[:1] = [part[count:] for part in run[:1]]


def sync_file(path: Path) -> None:
    """Makes a file's bytes, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Either all of it appears or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    try:
        temporary.write_bytes(data)
        sync_file(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_file(path.parent)
