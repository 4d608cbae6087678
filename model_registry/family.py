"""Reads family descriptions, the built-in ones and the user's alike."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from .rules import RegistryError, Rule, compile_pattern, parse_rule

FORMAT_VERSION = 1
ENTRY_POINT_GROUP = "nibblewise.families"
STACKS = ("layers", "mtp", "vision")
_BUILT_IN = Path(__file__).parent / "families"
_RULE_TABLES = ("layer", "mtp_layer", "vision_layer", "model")
_KEYS = {
    **dict.fromkeys(("name", "title", "extends"), str),
    **dict.fromkeys(("format_version", "norm_offset", "least_expert_share"), int),
    **dict.fromkeys(("model_types", "architectures"), list),
    "mtp_continues_layers": bool,
    **dict.fromkeys(("models", "prefixes", "refuses", "layer_with", *_RULE_TABLES), dict),
}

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


def load_family(path: Path) -> Family:
    try:
        return _build(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.stem)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RegistryError) as error:
        raise RegistryError(f"{path}: {error}; docs/families.md describes the format") from error


def _build(raw: dict[str, Any], default_name: str) -> Family:
    version = raw.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise RegistryError(f"format_version {version!r} is unknown to this version of nibblewise")
    for key, value in raw.items():
        if key not in _KEYS:
            raise RegistryError(f"{key!r} is not one of {', '.join(_KEYS)}")
        if not isinstance(value, _KEYS[key]):
            raise RegistryError(f"{key} must be a {_KEYS[key].__name__}")
    base = built_in(raw["extends"]) if "extends" in raw else Family("")
    prefixes = dict(base.prefixes)
    for stack, spellings in raw.get("prefixes", {}).items():
        if stack not in STACKS or not isinstance(spellings, list) or not all(map(_is_text, spellings)):
            raise RegistryError(f"prefixes takes lists of names for {', '.join(STACKS)}")
        prefixes[stack] = tuple(dict.fromkeys([*spellings, *prefixes.get(stack, ())]))
    conditional = {marker: _rules(table) for marker, table in raw.get("layer_with", {}).items()}
    return Family(
        name=raw.get("name", default_name),
        title=raw.get("title", default_name),
        model_types=tuple(raw.get("model_types", ())),
        architectures=tuple(raw.get("architectures", ())),
        models=raw.get("models", {}),
        prefixes=prefixes,
        refuses=raw.get("refuses", base.refuses),
        norm_offset=raw.get("norm_offset", base.norm_offset),
        least_expert_share=raw.get("least_expert_share", base.least_expert_share),
        mtp_continues_layers=raw.get("mtp_continues_layers", base.mtp_continues_layers),
        layer=_rules(raw.get("layer", {})) + base.layer,
        layer_with={**base.layer_with, **conditional},
        mtp_layer=_rules(raw.get("mtp_layer", {})) + base.mtp_layer,
        vision_layer=_rules(raw.get("vision_layer", {})) + base.vision_layer,
        model=_rules(raw.get("model", {})) + base.model,
    )


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _rules(table: Any) -> Rules:
    if not isinstance(table, dict):
        raise RegistryError("layer_with must hold tables of rules")
    rules: list[tuple[re.Pattern[str], Rule]] = []
    for pattern, value in table.items():
        try:
            rules.append((compile_pattern(pattern), parse_rule(value, len(rules))))
        except RegistryError as error:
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
