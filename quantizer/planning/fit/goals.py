"""What a budget is, and the two that count bytes on disk. Each sizes a group in its own terms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from quantizer.checkpoint import Logical
from quantizer.core import Options, parse_size, size
from quantizer.model import Group, Model, Schemes, split_fault
from schemes import Scheme

_HEADER_BYTES = 140  # for each tensor


def kept_bytes(tensor: Logical) -> int:
    return tensor.weights * (tensor.encoding.bits if tensor.is_plain else 16) // 8


class Goal:
    """Sizes are those on disk, unless a subclass says otherwise."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self._options = model, options
        self.tp, self.expert_parallel = options.tp or 1, options.expert_parallel

    def size_of(self, group: Group, scheme: Scheme | None) -> float:
        return group.bytes_in(scheme)

    def splits(self, group: Group, scheme: Scheme) -> bool:
        whole = self.expert_parallel and group.target.expert is not None
        return whole or not split_fault(self.model, group, scheme, self.tp)

    def slowness(self, scheme: Scheme) -> float:
        """What a scheme's error is multiplied by."""
        return 1.0


class OnDisk(Goal, ABC):
    @abstractmethod
    def budget(self, fixed: Schemes, free: Sequence[Group]) -> float:
        """What is left for the `free` groups."""

    @abstractmethod
    def shortfall(self, missing: float, free: Sequence[Group]) -> str: ...


class TargetSize(OnDisk):
    def budget(self, fixed: Schemes, free: Sequence[Group]) -> float:
        tensors = len(self.model.targets) + 4 * sum(len(group.members) for group in self.model.groups)
        rest = sum(kept_bytes(tensor) for tensor, _ in self.model.ungrouped()) + tensors * _HEADER_BYTES
        return parse_size(self._options.target_size or 0) - rest - sum(g.bytes_in(s) for g, s in fixed.items())

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        least = parse_size(self._options.target_size or 0) + missing
        return f"the smallest output is {size(least)}, which is {size(missing)} above --target-size"


class TargetBits(OnDisk):
    """The average over the layer matrices that are chosen for, and the experts among them that are kept."""

    def budget(self, fixed: Schemes, free: Sequence[Group]) -> float:
        layers = {group.target.place.prefix for group in free if group.target.expert is not None}
        kept = [group for group in fixed if group.target.expert is not None and group.target.place.prefix in layers]
        weights = sum(group.weights for group in (*free, *kept))
        return (self._options.target_bits or 0) * weights / 8 - sum(group.bytes_in(fixed[group]) for group in kept)

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        least = (self._options.target_bits or 0) + missing * 8 / sum(group.weights for group in free)
        return f"the smallest schemes average {least:.2f} bits, which is {size(missing)} above --target-bits"
