"""Reads family descriptions, the built-in ones and the user's alike."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from .rules import RegistryError, Rule, compile_pattern, parse_rule
from .schema import validate

FORMAT_VERSION = 1
ENTRY_POINT_GROUP = "nibblewise.families"
_BUILT_IN = Path(__file__).parent / "families"
_RULE_TABLES = ("layer", "mtp_layer", "vision_layer", "model")

Rules = tuple[tuple[re.Pattern[str], Rule], ...]


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    title: str = ""
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    models: Mapping[str, str] = field(default_factory=dict)  # short name -> Hub id
    prefixes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # stack -> its spellings
    refuses: Mapping[str, str] = field(default_factory=dict)  # layout -> why its loader cannot serve it
    norm_offset: int = 0
    least_expert_share: int = 0  # the width that stock vLLM pads one rank's share of an expert to
    mtp_continues_layers: bool = False
    layer: Rules = ()
    layer_with: Mapping[str, Rules] = field(default_factory=dict)
    mtp_layer: Rules = ()
    vision_layer: Rules = ()
    model: Rules = ()


class _File(BaseModel, extra="forbid"):
    format_version: int = FORMAT_VERSION
    name: str = ""
    title: str = ""
    extends: str | None = None
    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    models: dict[str, str] = {}
    prefixes: dict[Literal["layers", "mtp", "vision"], list[Annotated[str, Field(min_length=1)]]] = {}
    refuses: dict[str, str] = {}
    norm_offset: int = 0
    least_expert_share: int = 0
    mtp_continues_layers: bool = False
    layer: dict[str, Any] = {}
    layer_with: dict[str, dict[str, Any]] = {}
    mtp_layer: dict[str, Any] = {}
    vision_layer: dict[str, Any] = {}
    model: dict[str, Any] = {}


def load_family(path: Path) -> Family:
    try:
        return _build(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.stem)
    except ValueError as error:
        raise RegistryError(f"{path}: {error}; docs/families.md describes the format") from error


def _build(raw: dict[str, Any], default_name: str) -> Family:
    version = raw.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise RegistryError(f"format_version {version!r} is unknown to this version of nibblewise")
    file = validate(_File, raw)
    base = Family("") if file.extends is None else built_in(file.extends)
    prefixes = dict(base.prefixes)
    for stack, spellings in file.prefixes.items():
        prefixes[stack] = tuple(dict.fromkeys([*spellings, *prefixes.get(stack, ())]))
    own = {key: getattr(file, key) for key in (*file.model_fields_set, "model_types", "architectures", "models")}
    own |= {key: _rules(getattr(file, key)) + getattr(base, key) for key in _RULE_TABLES}
    own["layer_with"] = {**base.layer_with, **{marker: _rules(table) for marker, table in file.layer_with.items()}}
    own = {"name": default_name, "title": default_name, **own, "prefixes": prefixes}
    return replace(base, **{key: value for key, value in own.items() if key not in ("format_version", "extends")})


def _rules(table: Mapping[str, Any]) -> Rules:
    rules: list[tuple[re.Pattern[str], Rule]] = []
    for pattern, value in table.items():
        try:
            rules.append((compile_pattern(pattern), parse_rule(value, len(rules))))
        except ValueError as error:
            raise RegistryError(f"in the rule for {pattern!r} (names with dots need quotes), {error}") from None
    return tuple(rules)


@cache
def built_in(name: str) -> Family:
    names = sorted(path.stem for path in _BUILT_IN.glob("*.toml"))
    if name not in names:
        raise RegistryError(f"there is no family {name!r} to extend, only {', '.join(names)}")
    return load_family(_BUILT_IN / f"{name}.toml")


@cache
def all_families() -> tuple[Family, ...]:
    """The families that claim a model type. Another package adds one by an entry point to a TOML path."""
    added = [load_family(Path(entry.load())) for entry in entry_points(group=ENTRY_POINT_GROUP)]
    families = [*(built_in(path.stem) for path in sorted(_BUILT_IN.glob("*.toml"))), *added]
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
