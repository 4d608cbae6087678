"""The importance of a norm's outputs, from the norms alone."""

from functools import cached_property

import torch
from torch import Tensor

from model_registry import FEED_FORWARD
from quantizer.checkpoint import DTYPES, Logical
from quantizer.core import BadWeights
from quantizer.model import Group, Model

from .checks import has_non_finite

_FLOOR = 0.1  # of the median
_QUIETEST, _EXPONENT, _LIMITS = 0.1, -0.75, (0.25, 100.0)


class Norms:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._gains: dict[str, Tensor] = {}

    def before(self, group: Group) -> Logical | None:
        matrix, target = group.members[0]
        norm = self._model.checkpoint.tensors.get(f"{target.place.prefix}{target.rule.norm}.weight")
        return norm if norm and norm.shape == (matrix.columns,) else None

    def importance(self, norm: Logical) -> Tensor:
        power = self._squared_gain(norm)
        if self._residual_power is not None and len(self._residual_power) == len(power):
            power = power * self._residual_power
        return power + _FLOOR * power.median()

    @cached_property
    def _residual_power(self) -> Tensor | None:
        """A few channels of the residual stream are huge in every layer, and feed-forward norms turn those down.

        A small gain therefore marks a large input, not an unimportant one.
        """
        groups = (g for g in self._model.groups if g.target.role in FEED_FORWARD and not g.target.expert)
        norms = {norm.name: norm for group in groups if (norm := self.before(group))}
        if len({norm.shape for norm in norms.values()}) != 1:
            return None
        gains = torch.stack([self._squared_gain(norm) for norm in norms.values()])
        power = gains.clamp(min=1e-3).log().quantile(_QUIETEST, 0).mul(_EXPONENT).exp()
        return (power / power.median()).clamp(*_LIMITS)

    def _squared_gain(self, norm: Logical) -> Tensor:
        """Relative to its median. Read by itself, so that a Hub model's shards need not be fetched for it."""
        if norm.name not in self._gains:
            stored = norm.parts["weight"]
            data = self._model.checkpoint.store.read(stored.file, stored.offset, stored.nbytes)[0]
            gain = norm.encoding.decode({"weight": torch.frombuffer(bytearray(data), dtype=DTYPES[stored.dtype])})
            if has_non_finite(squared := (gain + self._model.family.norm_offset).square()):
                raise BadWeights(f"{norm.name} holds NaN or Inf; the source is damaged, so download it again")
            self._gains[norm.name] = squared / squared.median().clamp(min=1e-6 * float(squared.max()) + 1e-30)
        return self._gains[norm.name]
