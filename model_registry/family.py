"""Reads family descriptions, the built-in ones and the user's alike."""

import re
import tomllib
import warnings
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainValidator

from .rules import RegistryError, Rule, compile_pattern, parse_rule
from .schema import MAX_DEPTH, check_depth, validate

FORMAT_VERSION = 1
DERIVED = "derived"  # What a family extends to get the rules that are worked out for each checkpoint.
ENTRY_POINT_GROUP = "nibblewise.families"
MAX_CHARACTERS = 1 << 20
MAX_DOTS = 256  # in a line: tomllib's memory grows with the square of a dotted key's length
_BUILT_IN = Path(__file__).parent / "families"
_RULE_TABLES = ("layer", "mtp_layer", "vision_layer", "model")
_INHERITED = ("refuses", "norm_offset", "least_expert_share", "mtp_continues_layers")

_Spellings = tuple[Annotated[str, Field(min_length=1)], ...]
_Rules = tuple[tuple[re.Pattern[str], Rule], ...]


def _rules(table: Any) -> _Rules:
    rules: list[tuple[re.Pattern[str], Rule]] = []
    for pattern, value in validate(dict[str, Any], table).items():
        try:
            rules.append((compile_pattern(pattern), parse_rule(value, len(rules))))
        except ValueError as error:
            raise ValueError(f"in the rule for {pattern!r} (names with dots need quotes), {error}") from None
    return tuple(rules)


Rules = Annotated[_Rules, PlainValidator(_rules)]


class Family(BaseModel, frozen=True, extra="forbid"):
    """The keys of a family file."""

    name: str
    title: str = ""
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    models: dict[str, str] = {}  # short name -> Hub id
    prefixes: dict[Annotated[str, Field(pattern="^(layers|mtp|vision)$")], _Spellings] = {}  # by stack
    refuses: dict[str, str] = {}  # layout -> why its loader cannot serve it
    norm_offset: int = 0
    least_expert_share: int = 0  # the width that stock vLLM pads one rank's share of an expert to
    mtp_continues_layers: bool = False
    derives: bool = False  # until it has extended what was derived
    layer: Rules = ()
    layer_with: dict[str, Rules] = {}
    mtp_layer: Rules = ()
    vision_layer: Rules = ()
    model: Rules = ()


def load_family(path: Path) -> Family:
    try:
        return build_family(_parse(path), path.stem)
    except RecursionError:
        raise RegistryError(f"{path} is nested more than {MAX_DEPTH} deep; docs/families.md has the format") from None
    except UnicodeDecodeError:
        raise RegistryError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise RegistryError(f"{path}: {error}; docs/families.md describes the format") from error


def _parse(path: Path) -> dict[str, Any]:
    with path.open(encoding="utf-8-sig") as stream:
        text = stream.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is above the limit of {MAX_CHARACTERS >> 20} MiB for a family file")
    if "\0" in text:
        raise ValueError("it holds NUL characters, as UTF-16 does, so save it as UTF-8")
    if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
        raise ValueError(f"a line is above the limit of {MAX_DOTS} dots, which nest tables")
    check_depth(raw := tomllib.loads(text))
    return raw


def build_family(description: Mapping[str, Any], default_name: str = "") -> Family:
    raw = dict(description)
    if (version := raw.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"format_version {version!r} is unknown to this version of nibblewise")
    base = raw.pop("extends", None)
    own = validate(Family, {"name": default_name, "title": default_name, **raw, "derives": base == DERIVED})
    return own if base in (None, DERIVED) else extended(own, built_in(str(base)))


def extended(own: Family, base: Family) -> Family:
    merged = {key: getattr(base, key) for key in _INHERITED if key not in own.model_fields_set}
    merged |= {key: getattr(own, key) + getattr(base, key) for key in _RULE_TABLES}
    prefixes = {s: tuple(dict.fromkeys(names + base.prefixes.get(s, ()))) for s, names in own.prefixes.items()}
    merged |= {"prefixes": base.prefixes | prefixes, "layer_with": base.layer_with | own.layer_with}
    return own.model_copy(update=merged | {"derives": base.derives})


def _built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def named_family(name: str | Path) -> Family:
    """A file, or else a built-in or installed family."""
    if (path := Path(name)).exists() and not path.is_dir():
        return load_family(path)
    known = {family.name: family for family in (built_in("decoder"), *all_families())}
    if (key := str(name).strip().lower().replace("-", "_").replace(".", "_")) in known:
        return known[key]
    if path.suffix == ".toml" or len(path.parts) > 1:
        return load_family(path)
    raise RegistryError(f"--family {name} is no file, and none of {', '.join(known)}")


@cache
def built_in(name: str) -> Family:
    if name not in _built_in_names():
        raise RegistryError(f"there is no family {name!r} to extend, only {', '.join(_built_in_names())}")
    return load_family(_BUILT_IN / f"{name}.toml")


@cache
def all_families() -> tuple[Family, ...]:
    """The families that claim a model type. Another package adds one by an entry point to a TOML path."""
    families = list(map(built_in, _built_in_names()))
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            families.append(load_family(Path(entry.load())))
        except Exception as error:  # One broken package must not stop every other model.
            warnings.warn(f"the family plug-in {entry.value} is ignored: {error}", stacklevel=2)
    return tuple(family for family in families if family.model_types or family.architectures)


def find_family(config: Mapping[str, Any]) -> Family | None:
    text_config = config.get("text_config")
    for section in (config, text_config if isinstance(text_config, dict) else {}):
        architectures = section.get("architectures")
        for family in all_families():
            if section.get("model_type") in family.model_types:
                return family
        for family in all_families():
            if isinstance(architectures, list) and any(name in family.architectures for name in architectures):
                return family
    return None


def hub_id(short_name: str) -> str | None:
    known = {name.lower(): repo for family in all_families() for name, repo in family.models.items()}
    return known.get(short_name.lower())
