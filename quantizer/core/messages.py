"""What the user reads: numbers and lists in messages, and progress bars."""

import logging
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tqdm import tqdm

from model_registry import compress

from .errors import QuantizeError

log = logging.getLogger("nibblewise")


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.{2 if unit == 'TB' else 1}f} {unit}"
    return f"{count:.0f} B"


def parse_size(text: str | int) -> int:
    """Bytes in `120GB`, `1.5 GiB` or `4096`."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match or not float(match[1]):
        raise QuantizeError(f"{text!r} is not a size; write it like 120GB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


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
