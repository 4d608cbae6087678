"""Gives a scheme to every group that no flag has decided."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from model_registry._patterns import ranges
from schemes import all_schemes

from .._errors import QuantizeError
from .._layouts import Layout
from .._options import Options
from .._plan.inventory import Group, Inventory
from .._plan.parallel import Splits
from .allocate import Offer, allocate, least_size
from .goals import OVERHEAD, Goal, OnCards, goal_of
from .menus import Item, build_menus, items_of, outstanding_experts

_MOST_CARDS = 128
_LOW_BITS = 4.0


@dataclass(frozen=True)
class Fit:
    allocation: tuple[str, ...] = ()
    memory_per_card: Mapping[str, int] = field(default_factory=dict)
    serve_flags: tuple[str, ...] = ()
    tp: int | None = None
    expert_parallel: bool = False


def fit(
    inventory: Inventory, decided: Collection[Group], layout: Layout, options: Options, sensitivity: Mapping[str, float]
) -> Fit:
    apart = outstanding_experts(inventory, sensitivity) if layout.needs_plugin else set()
    goal, items = goal_of(inventory, options), items_of(inventory, decided, apart)
    free = [group for item in items for group in item]
    if not free:
        raise QuantizeError("the flags leave no matrix to choose a scheme for; drop some --set or --exclude")
    fixed = sorted(set(inventory.groups) - set(free), key=lambda group: group.name)
    schemes = [scheme for scheme in all_schemes() if layout.serves(scheme)]
    if isinstance(goal, OnCards) and not layout.needs_plugin:
        schemes = [scheme for scheme in schemes if scheme.name in goal.cards.stock_schemes[layout.name]]

    def offers(goal: Goal) -> tuple[list[list[Offer]], float]:
        return build_menus(items, schemes, layout, sensitivity, goal.size_of, goal.splits), goal.budget(fixed, free)

    menus, budget = offers(goal)
    if (missing := least_size(menus) - budget) > 0:
        remedy = ""
        for count in range(goal.cards.number + 1, _MOST_CARDS + 1) if isinstance(goal, OnCards) else ():
            if isinstance(goal, OnCards) and not Splits(inventory).fault(count, True):
                menus, budget = offers(OnCards(inventory, options, goal.cards._replace(number=count)))
                if least_size(menus) <= budget:
                    remedy = f", and {count} cards would at this context"
                    break
        raise QuantizeError(f"nothing fits: {goal.shortfall(missing, free)}{remedy}")
    for item, offer in zip(items, allocate(menus, budget), strict=True):
        for group in item:
            group.asked, group.held = None if offer.scheme == group.source_scheme else offer.scheme, offer.scheme
            group.decoded = offer.scheme is None
    if not any(group.asked for group in inventory.groups):
        inventory.notes.append("the model fits as it is, so nothing is quantized further")
    bits = sum(group.bytes_in(group.held) for group in free) * 8 / sum(group.weights for group in free)
    if bits < _LOW_BITS and any(group.asked for group in free):
        inventory.notes.append(f"only {bits:.2f} bits a weight fit, which costs accuracy; check the perplexity")
    allocation = _describe(items, apart)
    if not isinstance(goal, OnCards):
        return Fit(allocation)
    memory = {"weights": int(goal.weights(inventory.groups)), "kv_cache": goal.cache, "overhead": OVERHEAD}
    memory["usable"] = int(goal.cards.memory * goal.usable)
    return Fit(allocation, memory, tuple(goal.serve_flags()), goal.cards.number, goal.expert_parallel)


def _describe(items: Sequence[Item], apart: Collection[Group]) -> tuple[str, ...]:
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for group, *_ in items:
        module = group.target.server_names[0] + (f".{group.target.expert}" if group in apart else "")
        layers[module, group.asked.name if group.asked else "keep"].append(group.target.place.layer)
    return tuple(f"{module}: {scheme} in layers {ranges(own)}" for (module, scheme), own in sorted(layers.items()))
