"""A rule says what the tensors of one name pattern are."""

import re
from dataclasses import dataclass, fields
from typing import Any

FEED_FORWARD = ("routed_expert", "shared_expert", "dense_mlp")
ATTENTION = ("attention", "linear_attention")
ROLES = (*FEED_FORWARD, *ATTENTION, "mtp", "vision", "router", "embedding", "head", "norm", "other", "unknown")
PARTS = ("q", "k", "v", "o", "gate", "up", "down")
POLICIES = ("by_role", "by_name", "never")


class RegistryError(ValueError):
    """A family description is ill-formed."""


@dataclass(frozen=True, eq=False)
class Rule:
    role: str
    # Whether a choice by role quantizes it, only a glob does, or nothing may.
    quantize: str = "never"
    part: str | None = None
    # The server's names for the module built from it. Matrices with the same first name are fused.
    server: tuple[str, ...] = ()
    norm: str | None = None
    # For stacked experts: the matrices that each expert's rows are cut into.
    split: tuple[str, ...] = ()
    # For stacked experts whose unquantized form is [experts, inputs, outputs].
    transposed: bool = False
    # For stacked experts under a name that neither the server nor transformers reads.
    foreign: bool = False
    # The server builds it in a way that the standard layouts' methods do not survive.
    plugin_only: bool = False
    # Its rank in the family's file, which is the order of fused matrices.
    position: int = 0


UNKNOWN = Rule("unknown")


def parse_rule(value: Any, position: int) -> Rule:
    """A bare role describes a tensor that is always kept; a table describes a matrix."""
    settings: Any = {"role": value} if isinstance(value, str) else value
    if not isinstance(settings, dict) or "role" not in settings:
        raise RegistryError("it must be a role, or a table with a role")
    settings = dict(settings)
    if isinstance(settings.get("server"), str):
        settings["server"] = [settings["server"]]
    if isinstance(value, dict) and value["role"] in (*FEED_FORWARD, *ATTENTION, "vision", "mtp"):
        settings.setdefault("quantize", "by_role")
    known = [field.name for field in fields(Rule) if field.name != "position"]
    for key, setting in settings.items():
        if key not in known:
            raise RegistryError(f"{key!r} is not one of {', '.join(known)}")
        kind = {"split": list, "server": list, "transposed": bool, "foreign": bool, "plugin_only": bool}.get(key, str)
        if not isinstance(setting, kind):
            raise RegistryError(f"{key} must be a {kind.__name__}")
        choices = {"role": ROLES, "part": PARTS, "quantize": POLICIES}.get(key)
        if choices and setting not in choices:
            raise RegistryError(f"{key} {setting!r} is not one of {', '.join(choices)}")
    split = tuple(settings.pop("split", ()))
    if not all(isinstance(name, str) and "{E}" in name for name in split):
        raise RegistryError("each name in split needs an {E}")
    server = tuple(map(str, settings.pop("server", ())))
    return Rule(**settings, server=server, split=split, position=position)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """`*` is any text, `{E}` an expert's number, and `{a,b}` either word."""

    def translate(piece: str) -> str:
        if piece == "*":
            return ".*"
        if piece == "{E}":
            return r"\d+"
        if piece.startswith("{") and piece.endswith("}"):
            return "(?:" + "|".join(map(re.escape, piece[1:-1].split(","))) + ")"
        return re.escape(piece)

    return re.compile("".join(map(translate, re.split(r"(\*|\{[^{}]*\})", pattern))))
