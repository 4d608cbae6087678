"""Chooses the statistics that guide each matrix's search."""

from collections import defaultdict

from schemes import BlockScales, Scheme
from schemes._search.encode import needs_peak

from .._errors import QuantizeError
from .._plan.inventory import Group, Inventory
from .._source.tensors import Matrix
from .statistics import Balance, Guide, NormGain, OutputPower, Peak, Statistic

IMPORTANCE = ("auto", "weights", "off")
_SAMPLED_EXPERTS, _SAMPLED_ROWS = 8, 256


def check_importance(importance: str) -> None:
    if importance not in IMPORTANCE:
        raise QuantizeError(f"unknown importance {importance!r}; choose {', '.join(IMPORTANCE)}")


def _helps(scheme: Scheme, group: Group) -> bool:
    """Where importance from the weights lowered the KL divergence: see docs/accuracy.md."""
    return group.target.expert is None


class Guides:
    def __init__(self, inventory: Inventory, importance: str) -> None:
        self._inventory, self._importance = inventory, importance
        self._parts: dict[tuple[str, str], Group] = {}
        self._expert_inputs: dict[str, list[Group]] = defaultdict(list)
        self._layer_balances: dict[str, Balance] = {}
        for group in inventory.groups:
            for matrix, target in group.members:
                self._parts[matrix.name.rpartition(".")[0], target.rule.part or ""] = group
            if shares_layer_input(group):
                self._expert_inputs[group.target.place.prefix].append(group)

    def all(self) -> dict[str, Guide]:
        """By matrix name."""
        guides: dict[str, Guide] = {}
        for group in self._inventory.groups:
            if group.asked and not isinstance(group.asked.scales, BlockScales):
                guides |= dict.fromkeys((matrix.name for matrix, _ in group.members), self.guide(group, group.asked))
        return guides

    def guide(self, group: Group, scheme: Scheme) -> Guide:
        peak = Peak(f"peak {group.name}", _matrices(group)) if needs_peak(scheme) else None
        if self._importance == "off" or (self._importance == "auto" and not _helps(scheme, group)):
            return Guide(peak=peak)
        importance = self._from_weights(group)
        return Guide(importance, self._balance(group, importance) if scheme.rotated else None, peak)

    def _balance(self, group: Group, importance: Statistic | None) -> Balance:
        if not shares_layer_input(group):
            return Balance(f"balance {group.name}", _matrices(group), importance)
        prefix = group.target.place.prefix
        if prefix not in self._layer_balances:
            # Chosen by name, so that sharding cannot change the sample.
            sample = tuple(m for expert in self._expert_inputs[prefix][:_SAMPLED_EXPERTS] for m in _matrices(expert))
            self._layer_balances[prefix] = Balance(f"balance {prefix}experts", sample, importance, _SAMPLED_ROWS)
        return self._layer_balances[prefix]

    def _from_weights(self, group: Group) -> Statistic | None:
        matrix, target = group.members[0]
        wanted = {"down": ("gate", "up"), "o": ("v",)}.get(target.rule.part or "")
        if wanted is None:
            return self._norm_gain(group)
        feeder = self._parts.get((matrix.name.rpartition(".")[0], wanted[0]))
        feeding = tuple(m for m, t in feeder.members if t.rule.part in wanted) if feeder else ()
        if not feeder or len({m.rows for m in feeding}) != 1:
            return None
        rows, key = feeding[0].rows, f"power {group.name}"
        if rows == matrix.columns:
            return OutputPower(key, feeding, self._norm_gain(feeder))
        heads = self._inventory.checkpoint.count("num_key_value_heads", "num_attention_groups")
        if target.rule.part == "o" and heads and rows % heads == matrix.columns % rows == 0:
            return OutputPower(key, feeding, self._norm_gain(feeder), rows // heads, matrix.columns // rows)
        return None

    def _norm_gain(self, group: Group) -> NormGain | None:
        matrix, target = group.members[0]
        norm = self._inventory.checkpoint.tensors.get(f"{target.place.prefix}{target.rule.norm}.weight")
        if norm is None or norm.shape != (matrix.columns,):
            return None
        return NormGain(norm.name, norm, self._inventory.family.norm_offset)


def shares_layer_input(group: Group) -> bool:
    """The gate and up of all routed experts in a layer see one input, so they share one transform."""
    return group.target.expert is not None and group.target.rule.part != "down"


def _matrices(group: Group) -> tuple[Matrix, ...]:
    return tuple(member.matrix for member in group.members)
