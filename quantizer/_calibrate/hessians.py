"""One layer's second moments of inputs. They are too large to keep, so each is used and dropped."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._plan.inventory import Group
from .._workers.guides import shares_layer_input
from .probe import Probe

_EXPERT_TOKENS = 4096  # those with the largest routing weights
# Heavy, because the text that a model meets is never the text that it was calibrated on.
_DAMPING, _EXPERT_DAMPING = 0.15, 0.4
_DOWN_DAMPING, _TOKENS_PER_DOWN_COLUMN = 0.6, 8
_HUGE = 30  # times the median token's size


def _shrunk(moments: Tensor, tokens: int, prior: Tensor, damping: float = _DAMPING) -> Tensor:
    """With few tokens for its width, the estimate fades into the prior: a matrix, or else a diagonal."""
    share = damping + (1 - damping) * len(moments) / (len(moments) + 2 * tokens)
    moments = moments * ((1 - share) / moments.diagonal().mean().clamp(min=1e-30))
    (moments if prior.ndim == 2 else moments.diagonal()).add_(prior, alpha=share)
    return moments


def _of_down(x: Tensor) -> Tensor | None:
    """An expert's inner values are sparse, so only many tokens, or huge ones, say anything about other text."""
    if not len(x):
        return None
    sizes = x.norm(dim=1, keepdim=True)
    excess = (sizes / (_HUGE * sizes.median()).clamp(min=1e-30)).clamp_(min=1)
    if len(x) < _TOKENS_PER_DOWN_COLUMN * x.shape[1] and excess.max() == 1:
        return None
    x = x / excess  # Or the other tokens would pay any price for these.
    return _shrunk(x.T @ x, len(x), x.new_ones(x.shape[1]), _DOWN_DAMPING)


class Hessians:
    def __init__(self, probe: Probe, wanted: Collection[Group]) -> None:
        self._probe, self._wanted = probe, wanted
        self._moments: dict[Group, Tensor] = {}
        self._tokens: dict[Group, int] = defaultdict(int)
        self._routed: list[tuple[Tensor, Tensor, Tensor]] = []

    def linear(self, group: Group, module: nn.Linear, inputs: Tensor, _outputs: Tensor) -> None:
        if group in self._wanted and module is self._probe.linears[group][0]:
            x = inputs.float()
            if group not in self._moments:
                self._moments[group] = x.new_zeros(x.shape[1], x.shape[1])
            self._moments[group].addmm_(x.T, x)
            self._tokens[group] += len(x)

    def routing(self, inputs: Tensor, experts: Tensor, weights: Tensor) -> None:
        self._routed.append((inputs, experts, weights))

    def of(self, group: Group, importance: Tensor) -> Tensor | None:
        """`importance` has a mean of 1, and so has the result's diagonal."""
        if group in self._moments:
            return _shrunk(self._moments.pop(group), self._tokens[group], importance)
        if (expert := group.target.expert) is None or not self._routed:
            return None
        inputs, experts, weights = self._all_routed
        tokens, slots = experts.eq(expert).nonzero(as_tuple=True)
        routing, order = weights[tokens, slots].float().sort(descending=True, stable=True)
        x, routing = inputs[tokens[order[:_EXPERT_TOKENS]]], routing[:_EXPERT_TOKENS, None]
        if not shares_layer_input(group):
            return _of_down(self._probe.inner(F.linear(x, self._probe.experts.gate_up_proj[expert])) * routing)
        x = x * routing
        return _shrunk(x.T @ x, len(x), _shrunk(self._layer_moments, len(inputs), importance), _EXPERT_DAMPING)

    @cached_property
    def _all_routed(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self._routed, strict=True)))

    @cached_property
    def _layer_moments(self) -> Tensor:
        return torch.stack([inputs.float().T @ inputs.float() for inputs, _, _ in self._routed]).sum(0)
