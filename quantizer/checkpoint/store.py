"""Where a checkpoint's files lie."""

import os
from pathlib import Path
from typing import Protocol

from quantizer.core import QuantizeError
from quantizer.formats import MANIFEST

VERSION_CONTROL = (".git", ".hg", ".svn", ".cache", ".huggingface", ".partial")


class Store(Protocol):
    name: str  # for default output names and messages; never a local path
    repo: str | None
    revision: str | None
    files: list[str]

    def read(self, file: str, offset: int, count: int) -> tuple[bytes, int]:
        """Those bytes, as far as they exist, and the file's size."""

    def path(self, file: str) -> Path:
        """The whole file on this machine, fetched if need be."""

    def stamp(self) -> str:
        """Changes when the files do."""


def read_range(path: Path, offset: int, count: int) -> tuple[bytes, int]:
    with path.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(offset)
        return stream.read(max(0, min(count, size - offset))), size


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root
        absolute = Path(os.path.abspath(root))
        self.name = absolute.name
        self.repo: str | None = None
        self.revision: str | None = None
        if absolute.parent.name == "snapshots" and absolute.parents[1].name.startswith("models--"):
            self.repo = absolute.parents[1].name.removeprefix("models--").replace("--", "/")
            self.name, self.revision = self.repo.rpartition("/")[2], absolute.name
        self.files = sorted(self._walk(root))

    def _walk(self, folder: Path) -> list[str]:
        """Folders that are never copied are listed with a final slash, and not entered."""
        found = []
        for path in folder.iterdir():
            name = path.relative_to(self.root).as_posix()
            if not path.is_dir():
                found.append(name)
            elif path.name in VERSION_CONTROL or path.is_symlink():
                found.append(f"{name}/")
            else:
                found += self._walk(path)
        return found

    def read(self, file: str, offset: int, count: int) -> tuple[bytes, int]:
        return read_range(self.path(file), offset, count)

    def path(self, file: str) -> Path:
        path = self.root / file
        if not path.is_file():
            raise QuantizeError(f"{path} is a broken link or not a regular file; download it again or remove it")
        return path

    def stamp(self) -> str:
        paths = {file: self.root / file for file in self.files if file.endswith((".safetensors", MANIFEST))}
        stats = [(file, path.stat()) for file, path in paths.items() if path.is_file()]
        return repr([(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats])
