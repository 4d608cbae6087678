"""Finds what a checkpoint lacks, from its names alone."""

from collections import defaultdict

from model_registry import ranges
from quantizer.core import some

from .model import Model


def find_gaps(model: Model) -> list[str]:
    return [*_missing_layers(model), *_missing_experts(model)]


def _missing_layers(model: Model) -> list[str]:
    present = {t.place.layer for t in model.targets.values() if t.place.stack == "layers"}
    count = min(model.checkpoint.sizes.layers or 0, 10_000)
    missing = [layer for layer in range(count) if layer not in present]
    if not present or not missing:
        return []
    return [f"config.json announces {count} layers, but there is no tensor for layers {ranges(missing)}"]


def _missing_experts(model: Model) -> list[str]:
    routed = {
        target.place.prefix: shape[0]
        for name, target in model.targets.items()
        if target.rule.role == "router" and name.endswith(".weight")
        if len(shape := model.checkpoint.tensors[name].shape) == 2 and 1 < shape[0] < 100_000
    }
    missing = []
    for prefix, groups in model.expert_layers().items():
        numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
        for _, target in (member for group in groups for member in group.members):
            before, _, after = target.place.rest.partition(f".{target.expert}.")
            numbers[before, after].add(target.expert or 0)
        count = routed.get(prefix) or max(map(len, numbers.values()))
        count = min(count, model.checkpoint.sizes.experts or count)  # A router may have rows for shared or empty ones.
        for (before, after), present in numbers.items():
            missing += [f"{prefix}{before}.{e}.{after}" for e in range(count) if e not in present]
    return [f"these experts' matrices are missing: {some(missing)}"] if missing else []
