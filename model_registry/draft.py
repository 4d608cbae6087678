"""Drafts a family file, by guessing from the words of each name."""

import json
import re
from collections.abc import Mapping

from .classifier import Target, module_name
from .family import FORMAT_VERSION, Family

_PARTS = {
    "q": r"q|query",
    "k": r"k|key",
    "v": r"v|value",
    "o": r"o|out|output|dense",
    "gate": r"gate|w1",
    "up": r"up|w3|fc1",
    "down": r"down|w2|fc2",
}


def _guess(rest: str, axes: int) -> str:
    parent, _, leaf = rest.rpartition(".")
    word = re.sub(r"^(to_|w(?=[qkvo]$))|_?proj$", "", leaf)
    if "norm" in rest or re.search(r"\bln", rest):
        return '"norm"'
    attention = re.search("attn|attention", parent)
    if "router" in rest or (leaf == "gate" and "{E}" not in rest and not attention):
        return '"router"'
    part = next((part for part, words in _PARTS.items() if re.fullmatch(words, word)), None)
    if axes != 2 or part is None:
        return '"other"  # kept as it is'
    role = "attention" if part in "qkvo" else "routed_expert" if "{E}" in rest else "dense_mlp"
    role = "shared_expert" if role == "dense_mlp" and "share" in parent else role
    fused = "qkv_proj" if part in "qkv" else "gate_up_proj" if part in ("gate", "up") else leaf
    server = rest.partition(".{E}")[0] if "{E}" in rest else f"{parent}.{fused}".lstrip(".")
    return f'{{ role = "{role}", part = "{part}", server = {json.dumps(server)} }}'


def draft_family(title: str, base: Family, unknown: Mapping[str, tuple[Target, int]]) -> str:
    """`unknown` holds the tensors that `base` has no rule for, each with its number of axes."""
    prefixes, tables = set(), {"layer": dict[str, str](), "model": dict[str, str]()}
    for name, (target, axes) in unknown.items():
        module = module_name(name)
        if in_layer := re.fullmatch(r"(.+?)\.\d+\.(.+)", module):
            prefixes |= set() if target.place.stack else {in_layer[1]}
            rest = re.sub(r"(?<=\.)\d+(?=\.)", "{E}", in_layer[2], count=1)
            if name.endswith(".weight") or rest not in tables["layer"]:
                tables["layer"][rest] = _guess(rest, axes)
        else:
            role = "norm" if axes == 1 else "embedding" if re.search("emb|wte", module) else "head"
            tables["model"][module] = json.dumps(role if axes <= 2 else "other")
    lines = [
        "# A draft, guessed from names. Check each rule, above all `server`: docs/families.md explains them.",
        f"format_version = {FORMAT_VERSION}",
        f"title = {json.dumps(title)}",
        f"extends = {json.dumps(base.name)}",
        *(["", "[prefixes]", f"layers = {json.dumps(sorted(prefixes))}"] if prefixes else []),
    ]
    for name, rules in tables.items():
        lines += ["", f"[{name}]", *(f"{json.dumps(pattern)} = {rule}" for pattern, rule in rules.items())]
    return "\n".join(lines)
