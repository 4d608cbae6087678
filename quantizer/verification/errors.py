"""The error of quantized matrices, as a run and `verify` both report it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_WORST = 5


@dataclass(frozen=True)
class Errors:
    sums: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by matrix: squared error and weights

    def relative(self, names: Iterable[str] | None = None) -> float | None:
        """The relative MSE of these matrices, or of all. To four digits, which is as far as devices agree."""
        if not (sums := [self.sums[name] for name in (self.sums if names is None else names)]):
            return None
        error, weights = map(sum, zip(*sums, strict=True))
        return float(f"{error / weights:.4g}") if weights else 0.0

    def worst(self) -> tuple[tuple[str, float], ...]:
        each = [(name, self.relative([name]) or 0.0) for name in self.sums]
        return tuple(sorted(each, key=lambda pair: -pair[1])[:_WORST])


def error_limit(bits: int) -> float:
    """Several times the relative MSE of any scheme of this width, so beyond it something is wrong."""
    return {1: 0.9, 2: 0.6, 3: 0.25}.get(bits, 0.1)
