"""Chooses where each matrix's importance, input vector and amax come from."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from model_registry import TABLES
from quantizer.model import Group, Model
from quantizer.planning import Plan
from schemes import Scheme, Transform

from .norms import Norms
from .statistics import Amax, InputVector, Known, LazyStatistics, OutputPower, SparingSuperWeights, Statistic

_SAMPLED_EXPERTS, _SAMPLED_ROWS = 8, 256


def choose_statistics(plan: Plan, importance: str) -> dict[str, LazyStatistics]:
    """By matrix name."""
    chooser = _Chooser(plan.model, importance, plan.measured.importance if plan.measured else {})
    chosen: dict[str, LazyStatistics] = {}
    for group, scheme in plan.assignment.requested.items():
        if scheme:
            chosen |= dict.fromkeys((matrix.name for matrix in group.matrices), chooser.statistics(group, scheme))
    return chosen


def _estimate_helps(scheme: Scheme, group: Group) -> bool:
    """Where importance from the weights lowers the KL divergence: see docs/accuracy.md."""
    if scheme.output_transform:  # It comes with no group scales, so the columns must be balanced.
        return True
    estimable = group.target.expert is None and group.target.role not in TABLES
    return estimable and (bool(scheme.input_transform) or scheme.codec.gains_from_estimates)


class _Chooser:
    def __init__(self, model: Model, importance: str, measured: Mapping[str, Tensor]) -> None:
        self._model, self._importance, self._measured, self._norms = model, importance, measured, Norms(model)
        self._after_norms: dict[str, Known] = {}
        self._parts: dict[tuple[str, str], Group] = {}
        self._expert_inputs: dict[str, list[Group]] = defaultdict(list)
        self._layer_vectors: dict[tuple[str, Transform], InputVector] = {}
        for group in model.groups:
            for matrix, target in group.members:
                self._parts[matrix.name.rpartition(".")[0], target.rule.part or ""] = group
            if group.shares_layer_input:
                self._expert_inputs[group.layer_input_name].append(group)

    def statistics(self, group: Group, scheme: Scheme) -> LazyStatistics:
        amax = Amax(f"amax {group.name}", group.matrices) if scheme.codec.needs_amax else None
        own = self._measurement(group.name)
        shared = self._measurement(group.layer_input_name) if group.shares_layer_input else own
        estimated = self._importance == "weights" or (self._importance == "auto" and _estimate_helps(scheme, group))
        if not scheme.codec.weighted or not (shared or estimated):
            return LazyStatistics(amax=amax)
        if transform := scheme.input_transform:
            shared = shared or self._from_weights(group)
            return LazyStatistics(own or shared, self._vector(group, transform, shared), amax)
        if not (own or shared) and (estimate := self._from_weights(group)):
            size = scheme.codec.tile[1]
            own = SparingSuperWeights(f"spared {group.name}", group.matrices, importance=estimate, group=size)
        return LazyStatistics(own or shared, None, amax)

    def _measurement(self, name: str) -> Statistic | None:
        return Known(f"measured {name}", values=self._measured[name]) if name in self._measured else None

    def _vector(self, group: Group, transform: Transform, importance: Statistic | None) -> InputVector:
        if not group.shares_layer_input:
            return InputVector(f"vector {group.name}", group.matrices, importance, transform=transform)
        if (key := (group.layer_input_name, transform)) not in self._layer_vectors:
            # Chosen by name, so that sharding cannot change the sample.
            sample = tuple(m for expert in self._expert_inputs[key[0]][:_SAMPLED_EXPERTS] for m in expert.matrices)
            self._layer_vectors[key] = InputVector(
                f"vector {key}", sample, importance, _SAMPLED_ROWS, transform=transform
            )
        return self._layer_vectors[key]

    def _from_weights(self, group: Group) -> Statistic | None:
        matrix, target = group.members[0]
        wanted = {"down": ("gate", "up"), "o": ("v",)}.get(target.rule.part or "")
        if wanted is None:
            return self._norm_gain(group)
        producer = self._parts.get((matrix.name.rpartition(".")[0], wanted[0]))
        matrices = tuple(m for m, t in producer.members if t.rule.part in wanted) if producer else ()
        if not producer or len({m.rows for m in matrices}) != 1:
            return None
        rows, key = matrices[0].rows, f"power {group.name}"
        if rows == matrix.columns:
            return OutputPower(key, matrices, self._norm_gain(producer))
        heads = self._model.checkpoint.sizes.kv_heads
        if target.rule.part == "o" and heads and rows % heads == matrix.columns % rows == 0:
            return OutputPower(key, matrices, self._norm_gain(producer), rows // heads, matrix.columns // rows)
        return None

    def _norm_gain(self, group: Group) -> Known | None:
        if (norm := self._norms.before(group)) and norm.name not in self._after_norms:
            self._after_norms[norm.name] = Known(norm.name, values=self._norms.importance(norm))
        return self._after_norms[norm.name] if norm else None
