"""Shows what the registry makes of a checkpoint, and drafts rules for what it does not know."""

import json
import re
from collections import defaultdict

from model_registry.classifier import module_name
from model_registry.family import FORMAT_VERSION
from model_registry.patterns import compress
from quantizer.core.messages import table
from quantizer.model.model import Inventory

_PARTS = {
    "q": r"q|query",
    "k": r"k|key",
    "v": r"v|value",
    "o": r"o|out|output|dense",
    "gate": r"gate|w1",
    "up": r"up|w3|fc1",
    "down": r"down|w2|fc2",
}


def describe(inventory: Inventory) -> str:
    kinds: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, target in inventory.targets.items():
        tensor = inventory.checkpoint.tensors[name]
        role = "UNRECOGNISED" if target.role == "unknown" else target.role
        kinds[" x ".join(map(str, tensor.shape)), tensor.encoding.label, role].append(name)
    rows = sorted((pattern, *kind) for kind, names in kinds.items() for pattern in compress(names))
    unknown = sum(len(names) for kind, names in kinds.items() if kind[2] == "UNRECOGNISED")
    advice = "; `quantize inspect MODEL --draft > family.toml` drafts rules for them" if unknown else ""
    summary = (
        f"{len(inventory.targets):,} tensors by the rules of: {inventory.family.title}. {unknown:,} are unrecognised"
    )
    return f"{table([('NAME', 'SHAPE', 'FORMAT', 'ROLE'), *rows])}\n\n{summary}{advice}."


def _guess(rest: str, axes: int) -> str:
    """A rule, from the words of a name."""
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


def draft(inventory: Inventory) -> str:
    prefixes, tables = set(), {"layer": dict[str, str](), "model": dict[str, str]()}
    for name, target in inventory.targets.items():
        if target.role != "unknown":
            continue
        module, axes = module_name(name), len(inventory.checkpoint.tensors[name].shape)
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
        f"title = {json.dumps(str(inventory.checkpoint.config.get('model_type')))}",
        f"extends = {json.dumps(inventory.family.name)}",
        *(["", "[prefixes]", f"layers = {json.dumps(sorted(prefixes))}"] if prefixes else []),
    ]
    for name, rules in tables.items():
        lines += ["", f"[{name}]", *(f"{json.dumps(pattern)} = {rule}" for pattern, rule in rules.items())]
    return "\n".join(lines)
