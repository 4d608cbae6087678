"""Finds the built-in schemes and those that other packages register."""

import difflib
import re
import warnings
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from .builtin import BUILT_IN
from .errors import SchemeError
from .scheme import Scheme

ENTRY_POINT_GROUP = "nibblewise.schemes"


def spelling_key(name: str) -> str:
    """`MXFP4-16` and `mxfp416` both mean `mxfp4_16`."""
    return re.sub(r"[\s_-]", "", name.lower())


def _keys(scheme: Scheme) -> set[str]:
    return {spelling_key(name) for name in (scheme.name, *scheme.aliases)}


def kinds_of(*schemes: Scheme) -> dict[str, Any]:
    parts = (part for s in schemes for part in (s.codec, s.input_transform, s.output_transform) if part)
    return {part.kind: type(part) for part in parts}


@cache
def all_schemes() -> tuple[Scheme, ...]:
    """Every scheme that is installed, by name."""
    found = list(BUILT_IN)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            scheme = entry.load()
            if not isinstance(scheme, Scheme):
                raise SchemeError("it is not a schemes.Scheme")
            if any(_keys(scheme) & _keys(other) for other in found):
                raise SchemeError(f"the name {scheme.name!r} is taken")
            kinds = kinds_of(*found)
            if taken := [kind for kind, own in kinds_of(scheme).items() if kinds.get(kind, own) is not own]:
                raise SchemeError(f"the kind {taken[0]!r} is taken")
        except Exception as error:  # One broken package must not take the other schemes with it.
            warnings.warn(f"the scheme plug-in {entry.value} is ignored: {error}", stacklevel=2)
        else:
            found.append(scheme)
    return tuple(sorted(found, key=lambda scheme: scheme.name))


def get_scheme(name: str) -> Scheme:
    """The scheme of this name or alias."""
    for scheme in all_schemes():
        if spelling_key(name) in _keys(scheme):
            return scheme
    names = [scheme.name for scheme in all_schemes()]
    close = difflib.get_close_matches(name.lower(), names, 1)
    hint = f"did you mean {close[0]}? " if close else ""
    raise SchemeError(f"unknown scheme {name!r}; {hint}`quantize list` shows them all")
