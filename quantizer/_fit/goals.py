"""The three ways to state a budget. Each sizes a group in its own terms."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from schemes import Scheme

from .._errors import QuantizeError
from .._options import Options
from .._plan.inventory import Group, Inventory
from .._plan.parallel import Splits, rank_shape, split_fault
from .._source.tensors import Logical
from .._wording import parse_size, size
from .cache import KV_BYTES, Workload, cache_bytes
from .cards import GIB, Cards, parse_cards

# Activations, graphs and the runtime, from a server's log on an R9700.
OVERHEAD = int(2.7 * GIB)
USABLE = 0.9
_HEADER_BYTES = 140  # for each tensor
_CUT_BY_THE_SERVER = ("embedding", "head", "vision", "attention")


class Goal(Protocol):
    def size_of(self, group: Group, scheme: Scheme | None) -> float: ...

    def splits(self, group: Group) -> bool: ...

    def budget(self, fixed: Sequence[Group], free: Sequence[Group]) -> float:
        """What is left for the `free` groups."""

    def shortfall(self, missing: float, free: Sequence[Group]) -> str: ...


def _ungrouped(inventory: Inventory) -> Iterable[tuple[Logical, str]]:
    grouped = {member.matrix.tensor.name for group in inventory.groups for member in group.members}
    return (
        (inventory.checkpoint.tensors[name], t.role) for name, t in inventory.targets.items() if name not in grouped
    )


def _kept_bytes(tensor: Logical) -> int:
    return tensor.weights * (tensor.encoding.bits if tensor.is_plain else 16) // 8


class _OnDisk:
    def __init__(self, inventory: Inventory, options: Options) -> None:
        self._inventory, self._options = inventory, options

    def size_of(self, group: Group, scheme: Scheme | None) -> float:
        return group.bytes_in(scheme)

    def splits(self, group: Group) -> bool:
        whole = self._options.expert_parallel and group.target.expert is not None
        return whole or not split_fault(self._inventory, group, self._options.tp or 1)


class TargetSize(_OnDisk):
    def budget(self, fixed: Sequence[Group], free: Sequence[Group]) -> float:
        tensors = len(self._inventory.targets) + 4 * sum(len(group.members) for group in self._inventory.groups)
        rest = sum(_kept_bytes(tensor) for tensor, _ in _ungrouped(self._inventory)) + tensors * _HEADER_BYTES
        return parse_size(self._options.target_size or 0) - rest - sum(g.bytes_in(g.wanted) for g in fixed)

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        least = parse_size(self._options.target_size or 0) + missing
        return f"the smallest output is {size(least)}, which is {size(missing)} above --target-size"


class TargetBits(_OnDisk):
    """The average over the layer matrices that are chosen for, and the experts among them that are kept."""

    def budget(self, fixed: Sequence[Group], free: Sequence[Group]) -> float:
        layers = {group.target.place.prefix for group in free if group.target.expert is not None}
        kept = [group for group in fixed if group.target.expert is not None and group.target.place.prefix in layers]
        weights = sum(group.weights for group in (*free, *kept))
        return (self._options.target_bits or 0) * weights / 8 - sum(group.bytes_in(group.wanted) for group in kept)

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        least = (self._options.target_bits or 0) + missing * 8 / sum(group.weights for group in free)
        return f"the smallest schemes average {least:.2f} bits, which is {size(missing)} above --target-bits"


class OnCards:
    """Sizes are those on one card."""

    def __init__(self, inventory: Inventory, options: Options, cards: Cards) -> None:
        self.cards, self._inventory, self._options = cards, inventory, options
        self.usable = options.usable_memory or USABLE
        context = options.context or inventory.checkpoint.count("max_position_embeddings")
        if (options.kv_dtype or "auto") not in KV_BYTES or not 0 < self.usable <= 1 or not context:
            raise QuantizeError("--fit needs a --context, a --kv-dtype of auto or fp8, and a --usable-memory up to 1")
        self.workload = Workload(context, options.sequences or 1, KV_BYTES[options.kv_dtype or "auto"])
        self.cache = cache_bytes(inventory, cards.number, self.workload)
        widths = {(g.members[0].matrix.columns, g.source_scheme) for g in inventory.groups if _is_expert_down(g)}
        multiples = ((width, scheme.scales.group or 1 if scheme else 32) for width, scheme in widths)
        uneven = any(width % (cards.number * max(32, multiple)) for width, multiple in multiples)
        self.expert_parallel = cards.number > 1 and (options.expert_parallel or uneven)
        self._experts = {
            prefix: len({g.target.expert for g in own}) for prefix, own in inventory.expert_layers().items()
        }

    def size_of(self, group: Group, scheme: Scheme | None) -> float:
        if group.target.role == "mtp":  # Loaded only for speculative decoding.
            return 0
        rows, columns = rank_shape(self._inventory, group, self.cards.number, self.expert_parallel)
        own = scheme._bytes(rows, columns) if scheme else rows * columns * 2
        if self.expert_parallel and group.target.expert is not None:
            count = self._experts[group.target.place.prefix]
            return own * math.ceil(count / self.cards.number) / count
        return own

    def splits(self, group: Group) -> bool:
        whole = self.expert_parallel and group.target.expert is not None
        return whole or not split_fault(self._inventory, group, self.cards.number)

    def weights(self, groups: Iterable[Group]) -> float:
        """With everything that is in no group."""
        rest = (
            _kept_bytes(tensor) / (self.cards.number if role in _CUT_BY_THE_SERVER else 1)
            for tensor, role in _ungrouped(self._inventory)
            if role != "mtp"
        )
        return sum(rest) + sum(self.size_of(group, group.wanted) for group in groups)

    def budget(self, fixed: Sequence[Group], free: Sequence[Group]) -> float:
        return self.cards.memory * self.usable - OVERHEAD - self.cache - self.weights(fixed)

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        def cache_at(context: int) -> int:
            return cache_bytes(self._inventory, self.cards.number, self.workload._replace(context=context))

        steps = range(0, self.workload.context, 1000)
        context = max(bisect.bisect_right(steps, self.cache - missing, key=cache_at) - 1, 0) * 1000
        return (
            f"even the smallest schemes need {missing / GIB:.1f} GiB more on each of "
            f"{self.cards.number} x {self.cards.name}; "
            + (f"a --context of {context} would fit" if context else "no context would fit")
        )

    def serve_flags(self) -> list[str]:
        flags = [f"--tensor-parallel-size {self.cards.number}"] if self.cards.number > 1 else []
        flags += ["--enable-expert-parallel"] if self.expert_parallel else []
        flags += [f"--max-model-len {self.workload.context}", f"--gpu-memory-utilization {self.usable}"]
        return flags + (["--kv-cache-dtype fp8"] if self.workload.kv_bytes == 1 else [])


def _is_expert_down(group: Group) -> bool:
    return group.target.expert == 0 and group.target.rule.part == "down"


def goal_of(inventory: Inventory, options: Options) -> Goal:
    if sum(goal is not None for goal in (options.fit, options.target_size, options.target_bits)) > 1:
        raise QuantizeError("pass only one of --fit, --target-size and --target-bits")
    if options.fit is None:
        if options.target_bits is not None and not 0 < options.target_bits < math.inf:
            raise QuantizeError("--target-bits must be a positive number")
        return (TargetSize if options.target_bits is None else TargetBits)(inventory, options)
    cards = parse_cards(options.fit)
    if options.tp not in (None, cards.number):
        raise QuantizeError(f"--fit {options.fit} means --tp {cards.number}; drop --tp")
    if fault := Splits(inventory).fault(cards.number, True):
        raise QuantizeError(f"{fault}; choose another number of cards")
    return OnCards(inventory, options, cards)
