"""Checks parsed JSON or TOML against a type, through pydantic."""

import gc
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

MAX_DEPTH = 64
Value = TypeVar("Value")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def check_depth(raw: Any) -> None:
    """Raises the RecursionError that copying, checking or printing it might raise later."""
    level = [raw]
    for _ in range(MAX_DEPTH + 1):
        level = gc.get_referents(*level)  # The items of every dict and list, at the speed of C.
    if level:
        raise RecursionError


def validate(kind: type[Value], raw: Any) -> Value:
    """Raises a ValueError of one line, which names the first key that is wrong."""
    try:
        return _adapter(kind).validate_python(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            raise ValueError(f"{key!r} is not a known key") from None
        found = f", not {first['input']!r}" if first["type"] == "literal_error" else ""
        raise ValueError(f"{key}: {cause}{found}" if key else cause) from None
