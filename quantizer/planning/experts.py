"""Experts that stay at source precision: those named by hand, and the super experts."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from quantizer.core import QuantizeError, size
from quantizer.model import Assignment, Group, Model

Expert = tuple[int, int]  # layer, number

# A super expert's output is within a tenth of the model's largest, and far above the usual.
_OF_THE_LARGEST, _TIMES_THE_MEDIAN, _MOST = 0.1, 50, 0.005


def spell(experts: Iterable[Expert]) -> str:
    return ",".join(f"{layer}:{number}" for layer, number in experts)


def super_experts(amax: Mapping[int, Sequence[float]]) -> list[Expert]:
    seen = {
        (layer, number): largest for layer, own in amax.items() for number, largest in enumerate(own) if largest > 0
    }
    if not seen:
        return []
    least = max(_OF_THE_LARGEST * max(seen.values()), _TIMES_THE_MEDIAN * statistics.median(seen.values()))
    ranked = sorted(seen, key=lambda expert: -seen[expert])[: max(2, int(_MOST * len(seen)))]
    return sorted(expert for expert in ranked if seen[expert] >= least)


def groups_of(model: Model, experts: Sequence[Expert]) -> list[Group]:
    wanted = set(experts)
    found = [
        group
        for group in (model.groups if wanted else ())
        if group.target.place.stack == "layers" and (group.target.place.layer, group.target.expert) in wanted
    ]
    if absent := wanted - {(group.target.place.layer, group.target.expert) for group in found}:
        raise QuantizeError(f"this model has no expert {spell(sorted(absent))}; --keep-experts counts both from 0")
    return found


def super_expert_note(model: Model, assignment: Assignment, experts: Sequence[Expert], kept: bool) -> str:
    found = f"super experts (LAYER:EXPERT) {spell(experts)} have enormous outputs"
    if kept:
        return f"{found}, and stay at source precision"
    prefixes = {group.target.place.prefix for group in groups_of(model, experts)}
    layers = [group for prefix, groups in model.expert_layers().items() if prefix in prefixes for group in groups]
    cost = sum(group.bytes_in(group.source_scheme) - group.bytes_in(assignment.stored[group]) for group in layers)
    flags = " ".join(f"--exclude '{prefix}*experts.*'" for prefix in sorted(prefixes))
    return (
        f"{found}, but this layout has one scheme for a layer's experts; keeping their layers would cost "
        f"{size(cost)} ({flags}), and --layout plugin keeps just them"
    )
