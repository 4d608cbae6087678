"""Gives a scheme to every group that no flag has decided."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from model_registry import ranges
from quantizer.core import Options, QuantizeError
from quantizer.layouts import Layout
from quantizer.model import Assignment, Group, Model, Schemes, Splits
from schemes import Scheme, all_schemes, get_scheme

from ..recipes import Recipe, with_codebook
from .allocate import Offer, allocate, least_size
from .cards import Cards, parse_cards
from .goals import Goal, TargetBits, TargetSize
from .menus import Item, build_menus, items_of, outstanding_experts
from .on_cards import OVERHEAD, OnCards

_MOST_CARDS = 128
_LOW_BITS = 4.0


@dataclass(frozen=True)
class Fit:
    allocation: tuple[str, ...] = ()
    memory_per_card: Mapping[str, int] = field(default_factory=dict)
    serve_flags: tuple[str, ...] = ()
    tp: int | None = None
    expert_parallel: bool = False
    notes: tuple[str, ...] = ()


def fit(
    model: Model,
    assignment: Assignment,
    pinned: Collection[Group],
    layout: Layout,
    recipe: Recipe,
    options: Options,
    sensitivity: Mapping[str, float],
) -> tuple[Assignment, Fit]:
    apart = outstanding_experts(model, sensitivity) if layout.needs_plugin and sensitivity else None
    goal, items = _goal_of(model, options, layout), items_of(model, pinned, apart)
    free = [group for item in items for group in item]
    if not free:
        raise QuantizeError("the flags leave no matrix to choose a scheme for; drop some --set or --exclude")
    fixed = {g: assignment.stored[g] for g in sorted(set(model.groups) - set(free), key=lambda group: group.name)}
    schemes = [with_codebook(scheme, options.codebook) for scheme in _candidates(recipe) if layout.serves(scheme)]
    if isinstance(goal, OnCards) and not layout.needs_plugin:
        schemes = [scheme for scheme in schemes if scheme.name in goal.cards.stock_schemes[layout.name]]

    def offers(goal: Goal) -> tuple[list[list[Offer]], float]:
        return build_menus(items, schemes, layout, sensitivity, goal), goal.budget(fixed, free)

    def other_cards(cards: Cards) -> list[str]:
        """The nearest numbers of cards that would do, below and above."""
        splits = Splits(model, [(group, scheme) for group, scheme in fixed.items() if scheme])

        def fits(count: int) -> bool:
            if splits.fault(count, False) and splits.fault(count, True):
                return False
            other = OnCards(model, options, layout, cards._replace(number=count))
            menus, budget = offers(other)
            return not splits.fault(count, other.expert_parallel) and least_size(menus) <= budget

        sides = range(cards.number - 1, 0, -1), range(cards.number + 1, _MOST_CARDS + 1)
        return [str(count) for side in sides for count in islice(filter(fits, side), 1)]

    def refusal(cause: str, joint: str, otherwise: str = "") -> QuantizeError:
        counts = other_cards(goal.cards) if isinstance(goal, OnCards) else []
        cards = f"{' or '.join(counts)} {'card' if counts == ['1'] else 'cards'}"
        return QuantizeError(cause + (f"{joint} {cards} would fit at this context" if counts else otherwise))

    if isinstance(goal, OnCards) and (fault := Splits(model).fault(goal.tp, goal.expert_parallel)):
        raise refusal(fault, "; change --fit:", "; no other number of these cards fits at this --context")
    menus, budget = offers(goal)
    if (missing := least_size(menus) - budget) > 0:
        raise refusal(f"nothing fits: {goal.shortfall(missing, free)}", ", and")
    chosen = {g: offer.scheme for item, offer in zip(items, allocate(menus, budget), strict=True) for g in item}
    assignment = assignment.requesting({g: None if s == g.source_scheme else s for g, s in chosen.items()})
    assignment = assignment.decoding(group for group, scheme in chosen.items() if scheme is None)
    notes = [] if any(assignment.requested.values()) else ["the model fits as it is, so nothing is quantized further"]
    bits = sum(group.bytes_in(chosen[group]) for group in free) * 8 / sum(group.weights for group in free)
    if bits < _LOW_BITS and any(assignment.requested[group] for group in free):
        notes.append(f"only {bits:.2f} bits a weight fit, which costs accuracy; check the perplexity")
    allocation = _describe(items, assignment.requested, apart or ())
    if not isinstance(goal, OnCards):
        return assignment, Fit(allocation, notes=tuple(notes))
    memory = {"weights": int(goal.weights(assignment.stored)), "kv_cache": goal.cache, "overhead": OVERHEAD}
    memory["usable"] = int(goal.cards.memory * goal.usable)
    flags, notes = tuple(goal.serve_flags()), notes + goal.kv_cache.doubts()
    return assignment, Fit(allocation, memory, flags, goal.cards.number, goal.expert_parallel, tuple(notes))


def _candidates(recipe: Recipe) -> list[Scheme]:
    """Whoever names a scheme that is quick to encode gets no slow ones."""
    slow = not recipe.roles or any(get_scheme(name).codec.slow for name in recipe.roles.values())
    return [scheme for scheme in all_schemes() if scheme.has_kernels and (slow or not scheme.codec.slow)]


def _goal_of(model: Model, options: Options, layout: Layout) -> Goal:
    if sum(goal is not None for goal in (options.fit, options.target_size, options.target_bits)) > 1:
        raise QuantizeError("pass only one of --fit, --target-size and --target-bits")
    if options.fit is None:
        return (TargetSize if options.target_bits is None else TargetBits)(model, options)
    cards = parse_cards(options.fit)
    if options.tp not in (None, cards.number):
        raise QuantizeError(f"--fit {options.fit} means --tp {cards.number}; drop --tp")
    return OnCards(model, options, layout, cards)


def _describe(items: Sequence[Item], requested: Schemes, apart: Collection[Group]) -> tuple[str, ...]:
    parts: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for item in items:
        group, module = item[0], item[0].target.server_names[0]
        if group in apart:
            module += f".{ranges(sorted({other.target.expert or 0 for other in item}))}"
        part = "down" if group.target.rule.part == "down" else "gate and up"
        parts[module, group.target.place.layer][part] = scheme.name if (scheme := requested[group]) else "keep"
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (module, layer), schemes in parts.items():
        alike = set(schemes.values())
        choice = alike.pop() if len(alike) == 1 else ", ".join(f"{name} ({part})" for part, name in schemes.items())
        layers[module, choice].append(layer)
    return tuple(
        f"{module}: {choice}" + (f" in layers {ranges(own)}" if own[0] >= 0 else "")
        for (module, choice), own in sorted(layers.items())
    )
