"""Drafts a family file: what was derived, and guesses from the names of what is left."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .classifier import Target, module_name
from .derivation import Description
from .family import FORMAT_VERSION
from .guessing import part_of, role_of
from .rules import FEED_FORWARD

_TABLES = ("prefixes", "layer", "model")
_HEADER = """\
# A draft. Check each rule, above all `server`: docs/families.md explains them.
# What is "unknown" stays unquantized until it gets a rule, like { role = "dense_mlp", part = "up" }."""


def _guess(rest: str, axes: int) -> Any:
    parent, _, leaf = rest.rpartition(".")
    if "norm" in rest or re.search(r"\bln", rest):
        return "norm"
    role = role_of(rest, row_an_expert=leaf == "gate" and "{E}" not in rest and not re.search("att", parent))
    if role == "router" or axes < 2:
        return role if role == "router" else "other"
    if axes != 2 or role is None or (part := part_of(rest, role in FEED_FORWARD)) is None:
        return "unknown"
    whole = re.search("(?i)qkv|query_key|c_attn|gate_up|in_proj", leaf) or part in ("o", "down")
    fused = leaf if whole else "gate_up_proj" if role in FEED_FORWARD else "qkv_proj"
    server = [rest.partition(".{E}")[0]] if "{E}" in rest else dict.fromkeys([f"{parent}.{fused}".lstrip("."), rest])
    return {"role": role, "part": part, "server": list(server)}


def draft_family(known: Description, unknown: Mapping[str, tuple[Target, int]]) -> str:
    """`unknown` holds the tensors that `known` has no rule for, each with its number of axes."""
    prefixes, layer, model = (dict(known.get(table, {})) for table in _TABLES)
    guessed: dict[str, Any] = {}
    for name, (target, axes) in unknown.items():
        module = module_name(name)
        if in_layer := re.fullmatch(r"(.+?)\.\d+\.(.+)", module):
            if not target.place.stack:
                prefixes["layers"] = list(dict.fromkeys([*prefixes.get("layers", ()), in_layer[1]]))
            rest = re.sub(r"(?<=\.)\d+(?=\.)", "{E}", in_layer[2], count=1)
            if name.endswith(".weight") or rest not in guessed:
                guessed[rest] = _guess(rest, axes)
        else:
            roles = {"embedding": "emb|wte", "head": "head|out"}
            role = next((role for role, words in roles.items() if axes == 2 and re.search(words, module)), "unknown")
            model[module] = "norm" if axes == 1 else role
    settings = {key: value for key, value in known.items() if key not in (*_TABLES, "name") and value}
    lines = [_HEADER, *_entries({"format_version": FORMAT_VERSION, **settings})]
    for table, entries in zip(_TABLES, (prefixes, guessed | layer, model), strict=True):
        lines += ["", f"[{table}]", *_entries(entries, quoted=table != "prefixes")] if entries else []
    return "\n".join(lines)


def _entries(table: Mapping[str, Any], quoted: bool = False) -> list[str]:
    def value(of: Any) -> str:
        return f"{{ {', '.join(_entries(of))} }}" if isinstance(of, dict) else json.dumps(of, ensure_ascii=False)

    return [f"{value(key) if quoted else key} = {value(own)}" for key, own in table.items()]
