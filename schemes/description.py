"""A scheme as JSON: all that a reader needs to decode it. docs/formats.md has the two forms."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from .builtin import NEWER
from .catalog import all_schemes, kinds_of
from .codecs.fp8 import BlockScales, Float8
from .codecs.scalar.scales import GroupScales, PositiveScales
from .codecs.scalar.values import Integers, Table
from .errors import SchemeError
from .hadamard.reference import ROTATION
from .scheme import Scheme

_PARTS = ("codec", "input_transform", "output_transform")


def _fields(part: Any) -> dict[str, Any] | None:
    return part and {"kind": part.kind, **{f.name: getattr(part, f.name) for f in fields(part) if f.compare}}


def describe(scheme: Scheme) -> dict[str, Any]:
    own = {} if scheme.scales is None else {"values": _fields(scheme.values), "scales": _fields(scheme.scales)}
    in_version_1 = own and not isinstance(scheme.scales, PositiveScales)
    if in_version_1 and not scheme.output_transform and (scheme.rotated or not scheme.input_transform):
        return own | {"rotation": ROTATION if scheme.rotated else 0}
    return own | {part: _fields(getattr(scheme, part)) for part in _PARTS[bool(own) :]}


def from_description(name: str, description: Mapping[str, Any]) -> Scheme:
    """A codec or transform from another package is found through that package's schemes."""

    def build(part: str, *known: Any) -> Any:
        if (settings := description.get(part)) is None:
            return None
        kinds = {kind.kind: kind for kind in known or kinds_of(*all_schemes(), *NEWER).values()}
        if settings["kind"] not in kinds:
            raise SchemeError(f"its {part} {settings['kind']!r} is unknown; install the package that provides it")
        own = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
        return kinds[own.pop("kind")](**own)

    try:
        return Scheme(
            name,
            build("codec") or build("values", Table, Integers, Float8),
            build("scales", BlockScales, *GroupScales.__subclasses__()),
            rotated=None if "input_transform" in description else {0: False, ROTATION: True}[description["rotation"]],
            input_transform=build("input_transform"),
            output_transform=build("output_transform"),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SchemeError(f"the description of scheme {name!r} is not understood ({error})") from error
