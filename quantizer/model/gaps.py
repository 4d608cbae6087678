"""Finds what a checkpoint lacks, from its names alone."""

from collections import defaultdict

from model_registry.patterns import ranges
from quantizer.core.messages import some

from .model import Inventory


def find_gaps(inventory: Inventory) -> list[str]:
    return [*_missing_layers(inventory), *_missing_experts(inventory)]


def _missing_layers(inventory: Inventory) -> list[str]:
    present = {t.place.layer for t in inventory.targets.values() if t.place.stack == "layers"}
    count = min(inventory.checkpoint.count("num_hidden_layers") or 0, 10_000)
    missing = [layer for layer in range(count) if layer not in present]
    if not present or not missing:
        return []
    return [f"config.json announces {count} layers, but there is no tensor for layers {ranges(missing)}"]


def _missing_experts(inventory: Inventory) -> list[str]:
    routed = {
        target.place.prefix: shape[0]
        for name, target in inventory.targets.items()
        if target.rule.role == "router" and name.endswith(".weight")
        if len(shape := inventory.checkpoint.tensors[name].shape) == 2 and 1 < shape[0] < 100_000
    }
    missing = []
    for prefix, groups in inventory.expert_layers().items():
        numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
        for _, target in (member for group in groups for member in group.members):
            before, _, after = target.place.rest.partition(f".{target.expert}.")
            numbers[before, after].add(target.expert or 0)
        count = routed.get(prefix) or max(map(len, numbers.values()))
        for (before, after), present in numbers.items():
            missing += [f"{prefix}{before}.{e}.{after}" for e in range(count) if e not in present]
    return [f"these experts' matrices are missing: {some(missing)}"] if missing else []
