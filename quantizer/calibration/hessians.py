"""One layer's plain Hessians: sums of x x^T over the inputs. Each is too large to keep, so it is used and dropped."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property, reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantizer.model import Group

from .probe import Probe

_EXPERT_TOKENS = 4096  # those that matter most
# Heavy, because the text that a model meets is never the text that it was calibrated on.
_DAMPING, _EXPERT_DAMPING, _DOWN_DAMPING = 0.3, 0.65, 1.0
_DIAGONAL_SHARE, _LAYER_SHARE = 0.15, 0.35


def shrunk(hessian: Tensor, tokens: int, prior: Tensor, least: float) -> Tensor:
    """With few tokens for its width, the estimate fades into the prior: a matrix, or else a diagonal."""
    share = least + (1 - least) * len(hessian) / (len(hessian) + 2 * tokens)
    hessian = hessian * ((1 - share) / hessian.diagonal().mean().clamp(min=1e-30))
    (hessian if prior.ndim == 2 else hessian.diagonal()).add_(prior, alpha=share)
    return hessian


def damped(hessian: Tensor, tokens: int, damping: float) -> Tensor:
    """Alike for every column. A quiet one would otherwise be given huge errors, and spoil its group's scale."""
    diagonal = hessian.diagonal()
    typical = torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()).clamp(min=1e-30)
    diagonal.add_(typical * (damping * (1 + len(hessian) / tokens)))
    return hessian


def layer_hessian(batches: Iterable[Tensor]) -> Tensor:
    """Of all the tokens that reach a layer's experts, with a mean diagonal of 1."""
    hessian = reduce(Tensor.add_, (x.T @ x for x in map(Tensor.float, batches)))
    return hessian / hessian.diagonal().mean().clamp(min=1e-30)


def _of_down(inner: Tensor, routing: Tensor) -> Tensor | None:
    """An expert's inner values are sparse and of any size, so each token counts by its size, not by the square."""
    if not len(inner):
        return None
    x = inner * (routing / inner.norm(dim=1, keepdim=True).clamp(min=1e-20)).abs().sqrt()
    return damped(x.T @ x, len(x), _DOWN_DAMPING)


def head_hessian(states: list[Tensor], importance: Tensor) -> Tensor | None:
    """From batches of what reaches the head."""
    if states[0].shape[-1] != len(importance):
        return None
    hessian, tokens = importance.new_zeros(len(importance), len(importance)), 0
    for batch in states:
        x = batch.flatten(0, -2).to(hessian)
        hessian, tokens = hessian.addmm_(x.T, x), tokens + len(x)
    return damped(shrunk(hessian, tokens, importance, _DIAGONAL_SHARE), tokens, _DAMPING)


class Hessians:
    def __init__(self, probe: Probe, wanted: Collection[Group | None]) -> None:
        self._probe, self._wanted = probe, wanted
        self._sums: dict[Group, Tensor] = {}
        self._tokens: dict[Group, int] = defaultdict(int)
        self._routed: list[tuple[Tensor, Tensor, Tensor]] = []

    def linear(self, group: Group, module: nn.Linear, inputs: Tensor, _outputs: Tensor) -> None:
        if group in self._wanted and module is self._probe.linears[group][0]:
            x = inputs.float()
            if group not in self._sums:
                self._sums[group] = x.new_zeros(x.shape[1], x.shape[1])
            self._sums[group].addmm_(x.T, x)
            self._tokens[group] += len(x)

    def routing(self, inputs: Tensor, experts: Tensor, weights: Tensor) -> None:
        self._routed.append((inputs, experts, weights))

    def of(self, group: Group, importance: Tensor) -> Tensor | None:
        """[K, K], up to a factor. `importance` [K] has a mean of 1."""
        if group in self._sums:
            count = self._tokens[group]
            return damped(shrunk(self._sums.pop(group), count, importance, _DIAGONAL_SHARE), count, _DAMPING)
        if (expert := group.target.expert) is None or not self._routed:
            return None
        inputs, experts, weights = self._all_routed
        tokens, slots = experts.eq(expert).nonzero(as_tuple=True)
        routing, order = weights[tokens, slots].float().sort(descending=True, stable=True)
        x, routing = inputs[tokens[order[:_EXPERT_TOKENS]]], routing[:_EXPERT_TOKENS, None]
        if not group.shares_layer_input:
            return _of_down(self._probe.inner(F.linear(x, self._probe.gate_up[expert])).float(), routing)
        x = x * routing
        return damped(shrunk(x.T @ x, len(x), self._layer_hessian, _LAYER_SHARE), len(inputs), _EXPERT_DAMPING)

    @cached_property
    def _all_routed(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self._routed, strict=True)))

    @cached_property
    def _layer_hessian(self) -> Tensor:
        return layer_hessian(inputs for inputs, _, _ in self._routed)
