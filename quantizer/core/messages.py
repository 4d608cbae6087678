"""What the user reads: numbers and lists in messages, and progress bars."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tqdm import tqdm

from model_registry import compress

from .errors import QuantizeError

log = logging.getLogger("nibblewise")

_RAW_BYTE = re.compile("[\udc80-\udcff]")  # How Python holds the bytes of a file name that are not UTF-8.


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.{2 if unit == 'TB' else 1}f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 5400 else f"{max(1, round(seconds / 60))} min"


def ungrouped(text: str) -> str:
    """Without the separators of `100,000`. Those of `1,5` and `0,500` may be decimal commas, so they stay."""
    return re.sub(r"^[1-9]\d{0,2}(?:[,_ ]\d{3})+(?!\d)", lambda number: re.sub(r"\D", "", number[0]), text)


def parse_size(text: str | int) -> int:
    """Bytes in `120GB`, `1.5 GiB` or `4096`."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", ungrouped(str(text).strip().lower()))
    if not match or not float(match[1]):
        raise QuantizeError(f"{text!r} is not a size; write it like 120GB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def readable(text: str) -> str:
    """Can be written as UTF-8, whatever file names it holds."""
    return _RAW_BYTE.sub(lambda byte: f"\\x{ord(byte[0]) & 255:x}", text).encode(errors="backslashreplace").decode()


def shell_word(text: str) -> str:
    """Readable, and any POSIX shell turns it back into the same bytes."""
    return _RAW_BYTE.sub(lambda byte: f"""'"$(printf '\\{ord(byte[0]) & 255:o}')"'""", shlex.quote(text))


def shell_path(path: object) -> str:
    """No program takes it for a flag or a home folder."""
    return shell_word(f"./{path}" if str(path).startswith(("-", "~")) else str(path))


def some(names: Iterable[str], most: int = 6) -> str:
    patterns = compress(names)
    more = f" and {len(patterns) - most} more" if len(patterns) > most else ""
    return ", ".join(patterns[:most]) + more


def table(rows: Iterable[Iterable[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def natural_key(name: str) -> str:
    """Sorts layer 2 before layer 10."""
    return ".".join(map(_zero_filled, name.split(".")))


@lru_cache(maxsize=4096)
def _zero_filled(word: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), word)


def progress_bar(items: Iterable[Any] | None = None, *, shown: bool = True, **settings: Any) -> Any:
    # A log file keeps every refresh, so it gets few.
    seconds = 0.5 if sys.stderr.isatty() else 30
    return tqdm(items, disable=not shown, mininterval=seconds, maxinterval=max(seconds, 10), **settings)
