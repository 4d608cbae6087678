"""Lays a model out on cards: tensor parallel within a pipeline stage, and a run of layers for each stage."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from model_registry import TABLES, Workload, can_be_pipelined, stage_holds
from quantizer.core import Options, QuantizeError
from quantizer.layouts import Layout
from quantizer.model import Model, Schemes, Splits, has_tied_tables

from .allocate import Offer, allocate, least_size
from .cards import GIB, Card, spell_cards
from .goals import Goal
from .menus import Item
from .on_cards import OnCards, Place, kv_cache_of, place_of

# Activations, graphs and the runtime, from a server's log on an R9700.
OVERHEAD = int(2.7 * GIB)
_USABLE, _USABLE_IF_SHARED = 0.9, 0.85
_LARGE_CARD = 70 * GIB  # where vLLM's default batch grows from 2,048 tokens to 8,192

Menus = list[list[Offer]]


class Stage(NamedTuple):
    """The sizes are bytes on each of its cards."""

    layers: range
    weights: int
    kv_cache: int
    usable: int

    @property
    def spare(self) -> int:
        return self.usable - OVERHEAD - self.weights - self.kv_cache


class Deployment(NamedTuple):
    tp: int
    expert_parallel: bool
    workload: Workload
    usable: float
    stages: tuple[Stage, ...]
    chosen: list[Offer]  # for each item; the smallest if nothing fits

    @property
    def missing(self) -> int:
        return max(0, -min(stage.spare for stage in self.stages))


class _Rank(NamedTuple):
    goal: OnCards
    menus: Menus
    held: Counter[Place]
    tower: int


class Deployer:
    def __init__(
        self,
        model: Model,
        options: Options,
        layout: Layout,
        items: Sequence[Item],
        fixed: Schemes,
        menus_of: Callable[[Goal], Menus],
    ) -> None:
        self._model, self._options, self._layout, self._fixed, self._menus_of = model, options, layout, fixed, menus_of
        self._places, self._tied = [place_of(item[0].target) for item in items], has_tied_tables(model)
        self._splits = Splits(model, [(group, scheme) for group, scheme in fixed.items() if scheme])
        self.kv_cache = kv_cache_of(model)
        self._layers = max(self.kv_cache.layers) + 1
        self._rank = cache(self._measure_rank)

    def _measure_rank(self, tp: int) -> _Rank | str:
        """Or why there is no such rank."""
        if (fault := self._splits.fault(tp, False)) and self._splits.fault(tp, True):
            return fault
        goal = OnCards(self._model, self._options, self._layout, tp)
        return self._splits.fault(tp, goal.expert_parallel) or _Rank(
            goal, self._menus_of(goal), *goal.held(self._fixed)
        )

    def deploy(
        self, cards: Sequence[Card], workload: Workload, tp: int | None = None, towers: bool = True
    ) -> Deployment | str:
        """With the most tensor parallelism that fits, or else what comes nearest; or why vLLM can use no such cards."""
        found, faults = list[Deployment](), list[str]()
        for size in [tp] if tp else _sizes(cards):
            stages = len(cards) // size
            if isinstance(rank := self._rank(size), str):
                faults.append(rank)
            elif stages > 1 and (stages > self._layers or not can_be_pipelined(self._model.checkpoint.sizes.served)):
                faults.append(f"vLLM cannot cut this model's {self._layers} layers into {stages} pipeline stages")
            else:
                held = rank.held if towers else rank.held - Counter({None: rank.tower})
                found.append(self._on_stages(rank._replace(held=held), cards, workload))
                if not found[-1].missing:
                    break
        return min(found, key=lambda deployment: deployment.missing) if found else faults[0]

    def _on_stages(self, rank: _Rank, cards: Sequence[Card], workload: Workload) -> Deployment:
        tp, share = rank.goal.tp, _USABLE_IF_SHARED if any(card.shared for card in cards) else _USABLE
        share = self._options.usable_memory or share
        usable = [int(share * min(card.memory for card in cards[n : n + tp])) for n in range(0, len(cards), tp)]
        batch = 8192 if min(card.memory for card in cards) >= _LARGE_CARD else 2048
        workload = workload._replace(batch_tokens=batch, batches=len(usable) + 1)
        cache_of = cache(self.kv_cache.by_stage(tp, workload))
        everywhere = [self._outside_the_layers(number, len(usable)) for number in range(len(usable))]

        def stages(chosen: Sequence[Offer], runs: Sequence[range] | None = None) -> tuple[Stage, ...]:
            sizes = rank.held.copy()
            for place, offer in zip(self._places, chosen, strict=True):
                sizes[place] += round(offer.size)
            before = list(itertools.accumulate((sizes[layer] for layer in range(self._layers)), initial=0))
            rest = [sum(sizes[place] for place in own) for own in everywhere]

            def stage(number: int, run: range) -> Stage:
                return Stage(run, rest[number] + before[run.stop] - before[run.start], cache_of(run), usable[number])

            return tuple(map(stage, itertools.count(), runs or _balanced(self._layers, len(usable), stage)))

        chosen = [min(menu, key=lambda offer: offer[:2]) for menu in rank.menus]
        least = stages(chosen)
        runs = [stage.layers for stage in least]
        if min(stage.spare for stage in least) >= 0:
            # All stages together decide the tables and the split. Then each spends its own room on its layers.
            tables, even = self._pooled(rank.menus, chosen, everywhere, sum(stage.spare for stage in least))
            split = [stage.layers for stage in stages(even)]
            if min(stage.spare for stage in stages(tables, split)) >= 0:
                chosen, runs = tables, split
            for stage in stages(chosen, runs):
                own = [n for n, place in enumerate(self._places) if place in stage.layers]
                menus = [rank.menus[n] for n in own]
                for n, offer in zip(
                    own, allocate(menus, least_size(menus) + max(0, stage.spare - len(own))), strict=True
                ):
                    chosen[n] = offer
        return Deployment(tp, rank.goal.expert_parallel, workload, share, stages(chosen, runs), chosen)

    def _pooled(
        self, menus: Menus, least: list[Offer], everywhere: list[set[Place]], spare: int
    ) -> tuple[list[Offer], list[Offer]]:
        """The tables' offers beside the layers' smallest, and beside those grown evenly into the rest of the room."""
        copies = [sum(place in own for own in everywhere) or 1 for place in self._places]
        menus = [[offer._replace(size=offer.size * n) for offer in menu] for menu, n in zip(menus, copies, strict=True)]
        pooled = allocate(menus, least_size(menus) + max(0, spare - len(menus)))
        layers = {n for n, place in enumerate(self._places) if isinstance(place, int)}
        growth = sum(pooled[n].size for n in layers) / max(1, sum(least[n].size for n in layers))
        tables = [least[n] if n in layers else own._replace(size=own.size / copies[n]) for n, own in enumerate(pooled)]
        return tables, [own._replace(size=own.size * growth) if n in layers else own for n, own in enumerate(tables)]

    def _outside_the_layers(self, number: int, stages: int) -> set[Place]:
        config, ends = self._model.checkpoint.sizes.served, (number == 0, number == stages - 1)
        tables = {role for role in TABLES if stage_holds(config, role, *ends)}
        return {None, *tables, *(["embedding"] if self._tied and "head" in tables else [])}

    def require(self, cards: tuple[Card, ...], workload: Workload, tp: int | None) -> Deployment:
        """Says what would fit instead, if this does not."""
        if isinstance(found := self.deploy(cards, workload, tp), Deployment) and not found.missing:
            return found
        counts = " or ".join(map(str, self._other_counts(cards, workload)))
        other = f"{counts} {'card' if counts == '1' else 'cards'} would fit at this context"
        if isinstance(found, str):
            raise QuantizeError(
                f"{found}; {f'change --fit: {other}' if counts else 'no other number of these cards fits'}"
            )
        low, high = 0, -(-workload.context // 1000)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (middle, high) if self._fits(cards, workload._replace(context=middle * 1000), tp) else (low, middle)
            )
        halved = workload.kv_bytes > 1 and self._fits(cards, workload._replace(kv_bytes=1), tp)
        raise QuantizeError(
            f"nothing fits: even the smallest schemes need {found.missing / GIB:.1f} GiB more on each of "
            f"{spell_cards(cards)}; {'--kv-dtype fp8 would fit; ' * halved}"
            + (f"a --context of {low * 1000} would fit" if low else "no context would fit")
            + (f", and {other}" if counts else "")
        )

    def _fits(self, cards: Sequence[Card], workload: Workload, tp: int | None = None) -> bool:
        return isinstance(found := self.deploy(cards, workload, tp), Deployment) and not found.missing

    def _other_counts(self, cards: tuple[Card, ...], workload: Workload) -> Iterator[int]:
        """The nearest that would do, below and above."""
        for side in (range(len(cards) - 1, 0, -1), range(len(cards) + 1, 129)):
            counts = (n for n in side if self._fits((cards + cards[-1:] * n)[:n], workload))
            yield from itertools.islice(counts, 1)


def _sizes(cards: Sequence[Card]) -> list[int]:
    """Of a stage, largest first. One of unequal cards wastes the larger, so those come last."""

    def wastes(size: int) -> bool:
        memories = [[card.memory for card in cards[n : n + size]] for n in range(0, len(cards), size)]
        return any(min(own) < 0.95 * max(own) for own in memories)

    return sorted((size for size in range(len(cards), 0, -1) if len(cards) % size == 0), key=wastes)


def _balanced(layers: int, count: int, stage: Callable[[int, range], Stage]) -> list[range]:
    """The runs of layers that leave the fullest stage the most room."""
    best: dict[int, tuple[float, list[range]]] = {0: (math.inf, [])}
    for number in range(count):
        stops = [layers] if number == count - 1 else range(number + 1, layers - count + number + 2)
        best = {
            stop: max(
                (
                    (min(spare, stage(number, range(start, stop)).spare), [*runs, range(start, stop)])
                    for start, (spare, runs) in best.items()
                    if start < stop
                ),
                key=lambda pair: pair[0],
            )
            for stop in stops
        }
    return best[layers][1]
