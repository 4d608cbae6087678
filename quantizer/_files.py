"""File descriptors, and writes that survive a power cut."""

import os
from pathlib import Path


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
