"""One layer's second moments of inputs. They are too large to keep, so each is used and dropped."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantizer.execution.importance import shares_layer_input
from quantizer.model.model import Group

from .probe import Probe

_EXPERT_TOKENS = 4096  # those with the largest routing weights
# Heavy, because the text that a model meets is never the text that it was calibrated on.
_DAMPING, _EXPERT_DAMPING, _DOWN_DAMPING = 0.3, 0.65, 1.0
_DIAGONAL_SHARE, _LAYER_SHARE = 0.15, 0.35


def _shrunk(moments: Tensor, tokens: int, prior: Tensor, least: float) -> Tensor:
    """With few tokens for its width, the estimate fades into the prior: a matrix, or else a diagonal."""
    share = least + (1 - least) * len(moments) / (len(moments) + 2 * tokens)
    moments = moments * ((1 - share) / moments.diagonal().mean().clamp(min=1e-30))
    (moments if prior.ndim == 2 else moments.diagonal()).add_(prior, alpha=share)
    return moments


def _damped(moments: Tensor, tokens: int, damping: float) -> Tensor:
    """Alike for every column. A quiet one would otherwise be given huge errors, and spoil its group's scale."""
    diagonal = moments.diagonal()
    typical = torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()).clamp(min=1e-30)
    diagonal.add_(typical * (damping * (1 + len(moments) / tokens)))
    return moments


def _of_down(inner: Tensor, routing: Tensor) -> Tensor | None:
    """An expert's inner values are sparse and of any size, so each token counts by its size, not by the square."""
    if not len(inner):
        return None
    x = inner * (routing / inner.norm(dim=1, keepdim=True).clamp(min=1e-20)).abs().sqrt()
    return _damped(x.T @ x, len(x), _DOWN_DAMPING)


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
        """Up to a factor. `importance` has a mean of 1."""
        if group in self._moments:
            count = self._tokens[group]
            return _damped(_shrunk(self._moments.pop(group), count, importance, _DIAGONAL_SHARE), count, _DAMPING)
        if (expert := group.target.expert) is None or not self._routed:
            return None
        inputs, experts, weights = self._all_routed
        tokens, slots = experts.eq(expert).nonzero(as_tuple=True)
        routing, order = weights[tokens, slots].float().sort(descending=True, stable=True)
        x, routing = inputs[tokens[order[:_EXPERT_TOKENS]]], routing[:_EXPERT_TOKENS, None]
        if not shares_layer_input(group):
            return _of_down(self._probe.inner(F.linear(x, self._probe.experts.gate_up_proj[expert])).float(), routing)
        x = x * routing
        return _damped(_shrunk(x.T @ x, len(x), self._layer_moments, _LAYER_SHARE), len(inputs), _EXPERT_DAMPING)

    @cached_property
    def _all_routed(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self._routed, strict=True)))

    @cached_property
    def _layer_moments(self) -> Tensor:
        moments = torch.stack([inputs.float().T @ inputs.float() for inputs, _, _ in self._routed]).sum(0)
        return moments / moments.diagonal().mean().clamp(min=1e-30)
