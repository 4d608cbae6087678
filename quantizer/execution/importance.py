"""Chooses the statistics that guide each matrix's search."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from quantizer.checkpoint.tensors import Matrix
from quantizer.core.errors import QuantizeError
from quantizer.model.model import Group, Inventory
from quantizer.model.parallel import kv_heads
from schemes import BlockScales, E8M0Scales, Scheme
from schemes.encoding import needs_peak

from .norms import Norms
from .statistics import Balance, Guide, Known, OutputPower, Peak, Statistic

IMPORTANCE = ("auto", "weights", "off")
_SAMPLED_EXPERTS, _SAMPLED_ROWS = 8, 256


def check_importance(importance: str) -> None:
    if importance not in IMPORTANCE:
        raise QuantizeError(f"unknown importance {importance!r}; choose {', '.join(IMPORTANCE)}")


def _helps(scheme: Scheme, group: Group) -> bool:
    """Where importance from the weights lowered the KL divergence: see docs/accuracy.md."""
    return group.target.expert is None and (scheme.rotated or not isinstance(scheme.scales, E8M0Scales))


class Guides:
    def __init__(self, inventory: Inventory, importance: str, measured: Mapping[str, Tensor] | None = None) -> None:
        self._inventory, self._importance, self._measured = inventory, importance, measured or {}
        self._norms = Norms(inventory)
        self._after_norms: dict[str, Known] = {}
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
        importance = shared = self._measurement(group.name)
        if shares_layer_input(group):
            shared = self._measurement(layer_input_name(group.target.place.prefix))
        if shared is None:
            if self._importance == "off" or (self._importance == "auto" and not _helps(scheme, group)):
                return Guide(peak=peak)
            shared = self._from_weights(group)
        return Guide(importance or shared, self._balance(group, shared) if scheme.rotated else None, peak)

    def _measurement(self, name: str) -> Statistic | None:
        return Known(f"measured {name}", self._measured[name]) if name in self._measured else None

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
        heads = kv_heads(self._inventory)
        if target.rule.part == "o" and heads and rows % heads == matrix.columns % rows == 0:
            return OutputPower(key, feeding, self._norm_gain(feeder), rows // heads, matrix.columns // rows)
        return None

    def _norm_gain(self, group: Group) -> Known | None:
        if (norm := self._norms.before(group)) and norm.name not in self._after_norms:
            self._after_norms[norm.name] = Known(norm.name, self._norms.importance(norm))
        return self._after_norms[norm.name] if norm else None


def shares_layer_input(group: Group) -> bool:
    """The gate and up of all routed experts in a layer see one input, so they share one transform."""
    return group.target.expert is not None and group.target.rule.part != "down"


def layer_input_name(prefix: str) -> str:
    """What the importance of that shared input is filed under."""
    return f"{prefix}experts"


def _matrices(group: Group) -> tuple[Matrix, ...]:
    return tuple(member.matrix for member in group.members)
