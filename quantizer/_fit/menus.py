"""What is chosen as one, which schemes it may take, and the error that each would cause."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch

from schemes import Scheme
from schemes._search import reference
from schemes._search.encode import Guidance, encode

from .._layouts import Layout
from .._plan.inventory import Group, Inventory
from .allocate import Offer

# With no measurement: a layer's parts matter about equally, however many weights each has (docs/fit.md).
_BY_ROLE = {"routed_expert": 2.0, "dense_mlp": 1.5, "shared_expert": 0.7, "attention": 1.0, "linear_attention": 1.0}
_OUTPUT_SIDE = 0.6
# Balancing and rotation lower the output error at the same weight error.
_UNROTATED = 1.3

Item = list[Group]
Sizer = Callable[[Group, Scheme | None], float]


@cache
def typical_error(scheme: Scheme) -> float:
    weights = torch.randn(128, 512, generator=torch.Generator().manual_seed(0))
    errors = encode(scheme, weights.clone(), Guidance(), reference).row_errors
    return float(f"{errors.square().sum() / weights.square().sum():.2g}") * (1 if scheme.rotated else _UNROTATED)


def items_of(inventory: Inventory, decided: Collection[Group]) -> list[Item]:
    """Each fused group, and each layer's routed experts together."""
    items: dict[object, Item] = defaultdict(list)
    for group in inventory.groups:
        by_role = all(target.rule.quantize == "by_role" for _, target in group.members)
        if group not in decided and by_role and group.target.role in _BY_ROLE:
            items[group if group.target.expert is None else group.target.place.prefix].append(group)
    return list(items.values())


def _sensitivities(items: Sequence[Item], measured: Mapping[str, float]) -> list[float]:
    """What was not measured gets its role's figure, scaled like the rest."""
    priors = [
        _BY_ROLE[target.role] * (_OUTPUT_SIDE if target.expert is None and target.rule.part in ("o", "down") else 1)
        for target in (item[0].target for item in items)
    ]
    own = [sum(measured.get(group.name, 0.0) for group in item) for item in items]
    scale = sum(own) / sum(prior for prior, value in zip(priors, own, strict=True) if value) if any(own) else 1.0
    return [value or prior * scale for prior, value in zip(priors, own, strict=True)]


def build_menus(
    items: Sequence[Item],
    schemes: Sequence[Scheme],
    layout: Layout,
    measured: Mapping[str, float],
    size_of: Sizer,
    splits: Callable[[Group], bool],
) -> list[list[Offer]]:
    menus = []
    for item, sensitivity in zip(items, _sensitivities(items, measured), strict=True):
        # A layer's experts are alike, so one of each shape stands for the rest.
        alike: dict[object, list[Group]] = defaultdict(list)
        for group in item:
            alike[group.target.rule.part == "down", group.weights, group.members[0].matrix.encoding].append(group)

        source, menu = item[0].source_scheme, []
        for scheme in dict.fromkeys([source, *schemes]):
            trials = [replace(groups[0], held=scheme) for groups in alike.values()]
            if scheme and any(
                trial.members[0].matrix.columns % scheme._column_multiple
                or layout.group_refusal(trial)
                or not splits(trial)
                for trial in trials
            ):
                continue
            size = sum(size_of(groups[0], scheme) * len(groups) for groups in alike.values())
            menu.append(
                Offer(size, 0.0 if scheme is None or scheme == source else sensitivity * typical_error(scheme), scheme)
            )
        # A source format that cannot be served here is still free of error once it is decoded.
        plain = Offer(sum(size_of(groups[0], None) * len(groups) for groups in alike.values()), 0.0, None)
        menus.append(menu if any(offer.scheme == source for offer in menu) else [*menu, plain])
    return menus
