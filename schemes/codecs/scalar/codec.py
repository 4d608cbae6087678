"""The steps of the search for a scheme with a scale per group: fit, propose, pick."""

from functools import cache

import torch
from torch import Tensor

from schemes.packing import pack
from schemes.scheme import Scheme

from . import Backend
from .scales import BlockScales
from .values import Float8


@cache
def _on_device(steps: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(steps, dtype=torch.int32, device=device).view(-1, 1, 1)


def chosen(proposed: Tensor, choice: Tensor) -> Tensor:
    if len(proposed) == 1:
        return proposed[0]
    # float8 has no gather, so go through integers of the same width.
    as_integers = proposed.view(torch.int8 if proposed.itemsize == 1 else torch.int16)
    return as_integers.gather(0, choice[None].long()).view(proposed.dtype)[0]


class GroupSearch:
    def __init__(self, scheme: Scheme, backend: Backend, device: torch.device) -> None:
        assert not isinstance(scheme.values, Float8) and not isinstance(scheme.scales, BlockScales)
        self.values, self.scales, self.backend, self._device = scheme.values, scheme.scales, backend, device
        low, high = self.values._range
        self._end = low if self.scales._signed and -low > high else high
        self.targets = tuple(t * (high if t > 0 else -low) for t in scheme.search.targets)
        self.steps = scheme.search.steps

    def fit(self, x: Tensor, importance: Tensor) -> Tensor:
        ideal = self.backend.fit(x, importance, self.values, self.scales.group, self.targets)
        return ideal if self.targets else ideal.div_(self._end)

    def frame(self, ideal: Tensor, peak: Tensor | None) -> dict[str, Tensor]:
        return self.scales._frame(ideal, None if peak is None else peak / abs(self._end))

    def propose(self, ideal: Tensor, frame: dict[str, Tensor], steps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Storable scales near the ideal ones, as stored and as float32."""
        proposed = self.scales._propose(ideal, _on_device(steps, self._device), frame)
        return proposed, self.scales._decode(frame | {"weight_scale": proposed})

    def encode(self, x: Tensor, importance: Tensor, peak: Tensor | None) -> dict[str, Tensor]:
        """Leaves the residual in `x`."""
        ideal = self.fit(x, importance)
        frame = self.frame(ideal, peak)
        proposed, candidates = self.propose(ideal, frame, self.steps)
        choice, codes = self.backend.pick(x, importance, self.values, candidates)
        return frame | {"weight_packed": pack(codes, self.values.bits), "weight_scale": chosen(proposed, choice)}
