"""How much each group's error would move the model's output, from the gradients at the group's outputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from quantizer.model import Group
from schemes.importance import balance_for

from .gradients import Flow


class Sensitivity:
    """Of one layer's groups."""

    def __init__(self, importance: Mapping[str, Tensor]) -> None:
        self._importance = importance
        self._totals: dict[Group, Any] = defaultdict(float)
        self._noise: dict[tuple[Group, int], tuple[Tensor, Tensor]] = {}

    def add(self, flow: Flow) -> None:
        if flow.group.name not in self._importance:
            return
        if (key := (flow.group, flow.member)) not in self._noise:
            # The error is taken to be even over the columns of the balanced matrix.
            squares = flow.weight.float().square()
            factors = balance_for(self._importance[flow.group.name].to(squares), squares.sum(0)).float().square()
            self._noise[key] = squares @ factors / len(factors), 1 / factors
        by_row, by_column = self._noise[key]
        self._totals[flow.group] += (flow.inputs.float().square() @ by_column) @ (flow.squares @ by_row)

    def by_name(self, tokens: int) -> dict[str, float]:
        return {group.name: float(total) / tokens / 2 for group, total in self._totals.items()}
