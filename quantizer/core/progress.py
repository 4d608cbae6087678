"""Progress bars, on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(items: Iterable[Any] | None = None, *, shown: bool = True, **settings: Any) -> Any:
    # A log file keeps every refresh, so it gets few.
    seconds = 0.5 if sys.stderr.isatty() else 30
    return tqdm(items, disable=not shown, mininterval=seconds, maxinterval=max(seconds, 10), **settings)
