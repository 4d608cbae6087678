"""A rule says what the tensors of one name pattern are."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import ConfigDict, Field

from .schema import validate

FEED_FORWARD = ("routed_expert", "shared_expert", "dense_mlp")
ATTENTION = ("attention", "linear_attention")
ANY_BLOCK = "*."  # Before the last word of a server's name.
TABLES = ("embedding", "head")
Role = Literal[
    "routed_expert", "shared_expert", "dense_mlp", "attention", "linear_attention",
    "mtp", "vision", "router", "embedding", "head", "norm", "other", "unknown",
]  # fmt: skip
ROLES: tuple[str, ...] = get_args(Role)


class RegistryError(ValueError):
    """A family description is ill-formed."""


@dataclass(frozen=True, eq=False)
class Rule:
    __pydantic_config__: ClassVar[ConfigDict] = {"extra": "forbid"}

    role: Role
    # Whether a choice by role quantizes it (always, or with the plug-in's own schemes), only a glob, or nothing.
    quantize: Literal["by_role", "with_plugin", "by_name", "never"] = "never"
    part: Literal["q", "k", "v", "o", "gate", "up", "down"] | None = None
    # The server's names for the module built from it. Matrices with the same first name are fused.
    server: tuple[str, ...] = ()
    # A name for its input, where the server's names do not say which matrices have the same one.
    shares: str | None = None
    norm: str | None = None
    # For stacked experts: the matrices that each expert's rows are cut into.
    split: tuple[Annotated[str, Field(pattern=r"\{E\}")], ...] = ()
    # For stacked experts whose unquantized form is [experts, inputs, outputs].
    transposed: bool = False
    # For one matrix whose unquantized form is [inputs, outputs].
    inputs_first: bool = False
    # The server's loader puts its rows in another order.
    reordered: bool = False
    # For stacked experts under a name that neither the server nor transformers reads.
    foreign: bool = False
    # The server builds it in a way that the standard layouts' methods do not survive.
    plugin_only: bool = False
    # Its rank in the family's file, which is the order of fused matrices.
    position: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.inputs_first and (self.split or self.role == "routed_expert"):
            raise ValueError("`inputs_first` is not for experts; a stack of them takes `transposed`")


UNKNOWN = Rule("unknown")


def parse_rule(value: Any, position: int) -> Rule:
    """A bare role describes a tensor that is always kept; a table describes a matrix."""
    if isinstance(value, dict):
        matrix = value.get("role") in (*FEED_FORWARD, *ATTENTION, "vision", "mtp")
        value = {"quantize": "by_role" if matrix else "never", **value}
        value |= {"server": [value["server"]]} if isinstance(value.get("server"), str) else {}
    rule = validate(Rule, value if isinstance(value, dict) else {"role": value})
    vars(rule).update(position=position)
    return rule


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
