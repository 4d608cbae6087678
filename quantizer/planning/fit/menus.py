"""What is chosen as one, which schemes it may take, and the error that each would cause."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

import torch

from quantizer.layouts import Layout
from quantizer.model import Group, Model, has_tied_tables
from schemes import Scheme
from schemes.encoding import Statistics, encode

from .allocate import Offer
from .goals import Goal

# With no measurement: a layer's parts matter about equally, however many weights each has (docs/fit.md).
_BY_ROLE = {"routed_expert": 2.0, "dense_mlp": 1.5, "shared_expert": 0.7, "attention": 1.0, "linear_attention": 1.0}
# Of all the layers together. A tied embedding is the head too.
_TABLES = {"embedding": 0.05, "head": 0.3}
_OUTPUT_SIDE = 0.6
# Balancing and rotation lower the output error at the same weight error.
_UNROTATED = 1.3
# Times the layer's mean. Among many experts, that is common and follows the sample, so it must also be a large share.
_OUTSTANDING, _MOST_COMPARED = 2, 64

Item = list[Group]


@cache
def typical_error(scheme: Scheme) -> float:
    weights = torch.randn(*((64, 128) if scheme.codec.slow else (128, 512)), generator=torch.Generator().manual_seed(0))
    errors = encode(scheme, weights.clone(), Statistics(), backend="reference").row_errors
    error = float(f"{errors.square().sum() / weights.square().sum():.2g}")
    return error * (1 if scheme.input_transform else _UNROTATED)


def items_of(model: Model, pinned: Collection[Group], apart: Collection[Group] | None) -> list[Item]:
    """Each fused group, and each layer's routed experts together.

    With `apart`, a layer's experts are four items: those and the others, and of each the down projections and the rest.
    """
    items: dict[object, Item] = defaultdict(list)
    for group in model.groups:
        target, by_role = group.target, all(t.rule.quantize in ("by_role", "with_plugin") for _, t in group.members)
        if group not in pinned and by_role and target.role in _BY_ROLE | _TABLES:
            together = target.place.prefix, None if apart is None else (group in apart, target.rule.part == "down")
            items[group if target.expert is None else together].append(group)
    return list(items.values())


def outstanding_experts(model: Model, measured: Mapping[str, float]) -> set[Group]:
    """Those that matter far more than their layer's others, as one does that every token visits."""
    found = set()
    for groups in model.expert_layers().values():
        sums: dict[int | None, float] = defaultdict(float)
        for group in groups:
            sums[group.target.expert] += measured.get(group.name, 0.0)
        least = _OUTSTANDING * sum(sums.values()) / min(len(sums), _MOST_COMPARED)
        found |= {group for group in groups if sums[group.target.expert] > least}
    return found


def _sensitivities(items: Sequence[Item], measured: Mapping[str, float], tied: bool) -> list[float]:
    """What was not measured gets its role's figure, scaled like the rest."""
    layers = Counter[str]()
    for group in (group for item in items for group in item if group.target.expert is not None):
        layers[group.target.place.prefix] += group.weights

    def share(item: Item) -> float:
        target = item[0].target
        if target.expert is not None:
            return sum(group.weights for group in item) / layers[target.place.prefix]
        return _OUTPUT_SIDE if target.rule.part in ("o", "down") else 1

    priors = [_BY_ROLE.get(item[0].target.role, 0) * share(item) for item in items]
    total = sum(priors) or 1
    priors = [
        prior or total * _TABLES["head" if tied else item[0].target.role]
        for item, prior in zip(items, priors, strict=True)
    ]
    own = [sum(measured.get(group.name, 0.0) for group in item) for item in items]
    scale = sum(own) / sum(prior for prior, value in zip(priors, own, strict=True) if value) if any(own) else 1.0
    return [value or prior * scale for prior, value in zip(priors, own, strict=True)]


def build_menus(
    items: Sequence[Item],
    schemes: Sequence[Scheme],
    layout: Layout,
    measured: Mapping[str, float],
    goal: Goal,
) -> list[list[Offer]]:
    menus = []
    for item, sensitivity in zip(items, _sensitivities(items, measured, has_tied_tables(goal.model)), strict=True):
        # A layer's experts are alike, so one of each shape stands for the rest.
        alike: dict[object, list[Group]] = defaultdict(list)
        for group in item:
            alike[group.target.rule.part == "down", group.weights, group.members[0].matrix.encoding].append(group)

        source, menu = item[0].source_scheme, []
        for scheme in dict.fromkeys([source, *schemes]):
            if scheme and any(
                not all(scheme.takes(matrix.rows, matrix.columns) for matrix in group.matrices)
                or (group.target.role == "embedding" and not scheme.has_independent_rows)
                or layout.group_refusal(group, scheme)
                or group.loader_fault(scheme)
                or not goal.splits(group, scheme)
                for group, *_ in alike.values()
            ):
                continue
            size = sum(goal.size_of(groups[0], scheme) * len(groups) for groups in alike.values())
            error = 0.0 if scheme is None or scheme == source else typical_error(scheme) * goal.slowness(scheme)
            menu.append(Offer(size, sensitivity * error, scheme))
        if any(offer.scheme and offer.scheme.codec.slow for offer in menu):  # It has less error, and decodes faster.
            menu = [o for o in menu if not (o.error and o.scheme and o.scheme.name in ("rfi2", "rfi3"))]
        # A source format that cannot be served here is still free of error once it is decoded.
        plain = Offer(sum(goal.size_of(groups[0], None) * len(groups) for groups in alike.values()), 0.0, None)
        menus.append(menu if any(offer.scheme == source for offer in menu) else [*menu, plain])
    return menus
