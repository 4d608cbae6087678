"""Finds the built-in schemes and those that other packages register."""

import difflib
import re
import warnings
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from .builtin import BUILT_IN, NEWER
from .errors import SchemeError
from .scheme import Scheme

ENTRY_POINT_GROUP = "nibblewise.schemes"
# Other tools' formats, by their `spelling_key`, and the nearest of ours.
_NEAREST = {
    r"(ud)?[it]?q[12].*": "tcq2",
    r"(ud)?i?q3.*": "tcq3",
    r"(ud)?i?q4.*|gguf|nf4|bnb.*|bitsandbytes|hqq|mlx.*|4bit": "rfa_rot",
    r"(ud)?q5.*": "rfi5",
    r"(ud)?q6.*": "rfi6",
    r"(ud)?q8.*|w8a8|8bit|(awq|gptq).*8(bit)?": "int8",
    r"(awq|gptq|autoround|marlin).*": "int4",
    r"(exl[23]|qtip|quip).*": "tcq4",
    r"fp8.*": "fp8_block",
}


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
            kinds = kinds_of(*found, *NEWER)
            if taken := [kind for kind, own in kinds_of(scheme).items() if kinds.get(kind, own) is not own]:
                raise SchemeError(f"the kind {taken[0]!r} is taken")
        except Exception as error:  # One broken package must not take the other schemes with it.
            warnings.warn(f"the scheme plug-in {entry.value} is ignored: {error}", stacklevel=2)
        else:
            found.append(scheme)
    names = {key for scheme in found for key in _keys(scheme)}
    found += filter(None, (_under_free_names(scheme, names) for scheme in NEWER))
    return tuple(sorted(found, key=lambda scheme: scheme.name))


def _under_free_names(scheme: Scheme, taken: set[str]) -> Scheme | None:
    names = scheme.name, *scheme.aliases
    free = [name for name in names if spelling_key(name) not in taken]
    if len(free) == len(names):
        return scheme
    lost = " and ".join(repr(name) for name in names if name not in free)
    ours = f"is called {free[0]!r}" if free else "cannot be chosen until that is removed or renamed"
    warnings.warn(f"a scheme plug-in keeps the name {lost}, so the built-in scheme {ours}", stacklevel=3)
    return replace(scheme, name=free[0], aliases=tuple(free[1:])) if free else None


def get_scheme(name: str) -> Scheme:
    """The scheme of this name or alias."""
    for scheme in all_schemes():
        if spelling_key(name) in _keys(scheme):
            return scheme
    names = [scheme.name for scheme in all_schemes()]
    close = difflib.get_close_matches(name.lower(), names, 1)
    hint = f"did you mean {close[0]}? " if close else ""
    if nearest := next((own for other, own in _NEAREST.items() if re.fullmatch(other, spelling_key(name))), None):
        rate = re.fullmatch(r"exl[23]([2-5])(\.\d*)?(bpw)?", spelling_key(name))
        hint = f"our nearest to it is {f'tcq{rate[1]}' if rate else nearest}, best with --calibrate; "
    raise SchemeError(f"unknown scheme {name!r}; {hint}`quantize list` shows them all")
