"""Measures one stage of a layer on the quantized model's activations, against the source's."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantizer.layerwise import LoadedLayer
from quantizer.model import Group
from schemes import Scheme
from schemes.encoding import vector_for_ldlq

from .gradients import Gradients
from .hessians import damped, layer_hessian, shrunk
from .probe import Probe
from .regression import Regression, held_out
from .trace import Event, Site, Trace, tapped

EXPERT_TOKENS = 8192  # those that matter most
_DIAGONAL_SHARE, _LAYER_SHARE, _DOWN_DIAGONAL_SHARE = 0.1, 0.2, 0.3
_DAMPING, _EXPERT_DAMPING, _DOWN_DAMPING = 0.2, 0.5, 0.6
_TRIAL_EXPERTS = 8


class Fitted(NamedTuple):
    hessian: Tensor | None  # [K, K], damped
    correct: Callable[[Tensor], Tensor] | None = None  # from the weights [N, K] to their correction
    input_vector: Tensor | None = None  # [K], if other groups share it


class _Reached(BaseException):
    """Ends a batch's forward once it has passed the stage."""


class Stage:
    """Making it runs the layer as far as its sites, with the weights that the layer has by then."""

    def __init__(self, probe: Probe, trace: Trace, gradients: Gradients, sites: list[Site], layer: LoadedLayer) -> None:
        self._probe, self._trace, self._sites, self._tokens = probe, trace, sites, sum(trace.batch_tokens)
        self._device = trace.layer_inputs[0].device
        self._held = held_out(self._tokens, self._device)
        self._weights = {
            site: gradients.token_weights(site if isinstance(site, Group) else None, self._tokens) for site in sites
        }
        self._sums: dict[Site, Regression] = {}
        self._routed: list[tuple[Tensor, ...]] = []
        self._vectors: dict[Scheme, Tensor] = {}
        self._span = slice(0, 0)
        with tapped(probe, self._on_event), torch.no_grad():
            for self._batch, call in enumerate(layer.calls()):
                self._span = slice(self._span.stop, self._span.stop + trace.batch_tokens[self._batch])
                self._left, self._drift = set(sites), None
                if gain := trace.residual_gain:
                    self._drift = (trace.layer_inputs[self._batch].float() - call.args[0]).flatten(0, 1) / gain
                with suppress(_Reached):
                    call.run()

    def _misses(self, event: Event) -> Tensor:
        """For a block's last site, they include how far the residual stream has drifted."""
        ours = event.inputs if event.outputs is None else event.outputs
        misses = self._trace.values[event.site][self._batch].to(ours.device).float() - ours
        if event.outputs is not None and self._drift is not None:
            self._drift = misses = misses + self._drift
        return misses

    def _on_event(self, event: Event) -> None:
        site, x, comparable = event.site, event.inputs, event.site in self._trace.values
        if site not in self._sites:
            if comparable and event.outputs is not None:
                self._misses(event)
            return
        if comparable:
            misses, weights, held = self._misses(event), self._weights[site][self._span], self._held[self._span]
        else:
            misses, weights, held = x.new_zeros(len(x), 0), x.new_ones(len(x)).float(), x.new_zeros(len(x)).bool()
        if event.routing:
            self._routed.append((x.clone(), *event.routing, weights, held, misses if site == "down" else held))
        if site != "down":
            if site not in self._sums:
                self._sums[site] = Regression(x.shape[1], misses.shape[1], x.device)
            self._sums[site].add(x, misses, weights, held)
        if comparable:
            self._left.discard(site)
        if not self._left:
            raise _Reached

    def fit(self, group: Group, scheme: Scheme, importance: Tensor) -> Fitted:
        """`importance` [K] has a mean of 1."""
        if (expert := group.target.expert) is not None:
            if not self._routed:
                return Fitted(None)
            return self._fit_gate_up(expert, scheme) if group.shares_layer_input else self._fit_down(expert)
        if (sums := self._sums.pop(group, None)) is None:
            return Fitted(None)
        hessian = damped(shrunk(sums.hessian(), self._tokens, importance, _DIAGONAL_SHARE), self._tokens, _DAMPING)
        if group not in self._trace.values:
            return Fitted(hessian)
        solution = sums.solution(sums.trial())
        # A block's last matrix was fitted to its outputs' misses, and any other to those of its inputs.
        return Fitted(hessian, lambda weights: solution if group in self._trace.last_in_block else weights @ solution)

    @cached_property
    def _all_routed(self) -> tuple[Tensor, ...]:
        return tuple(map(torch.cat, zip(*self._routed, strict=True)))

    def _visits(self, expert: int) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that matter most to it, their routing weights, and the size of their gradients."""
        _, experts, routing, weights, _, _ = self._all_routed
        tokens, slots = experts.eq(expert).nonzero(as_tuple=True)
        own = routing[tokens, slots].float()
        sizes, order = (own.abs() * weights[tokens].sqrt()).sort(descending=True, stable=True)
        return tokens[order[:EXPERT_TOKENS]], own[order[:EXPERT_TOKENS]], sizes[:EXPERT_TOKENS]

    @cached_property
    def _of_layer_input(self) -> tuple[Tensor, Tensor | None]:
        """What all experts' gate and up share: a Hessian, and the correction of their input."""
        sums = self._sums.pop("gate_up")
        solution = sums.solution(sums.trial()) if "gate_up" in self._trace.values else None
        return layer_hessian(inputs for inputs, *_ in self._routed), solution

    def _shared_vector(self, scheme: Scheme) -> Tensor | None:
        if scheme.input_transform and scheme not in self._vectors:
            power = torch.stack([weights.float().square().sum(0) for weights in self._probe.gate_up.data]).sum(0)
            hessian = damped(self._of_layer_input[0].clone(), self._tokens, _EXPERT_DAMPING)
            self._vectors[scheme] = vector_for_ldlq(scheme, hessian, power)
        return self._vectors.get(scheme)

    def _fit_gate_up(self, expert: int, scheme: Scheme) -> Fitted:
        (tokens, _, sizes), (prior, solution) = self._visits(expert), self._of_layer_input
        x = _by_size(self._all_routed[0][tokens], sizes)
        hessian = damped(shrunk(x.T @ x, len(x), prior, _LAYER_SHARE), self._tokens, _EXPERT_DAMPING)
        correct = None if solution is None else lambda weights: weights @ solution
        return Fitted(hessian, correct, self._shared_vector(scheme))

    def _down_sums(self, expert: int) -> tuple[Tensor, Regression]:
        """Each of a token's experts takes the share of its miss that needs the least change."""
        inputs, _, routing, _, held, misses = self._all_routed
        tokens, own, sizes = self._visits(expert)
        inner = self._probe.inner(F.linear(inputs[tokens], self._probe.gate_up[expert]))
        shares = own / routing[tokens].float().square().sum(1).clamp(min=1e-20)
        sums = Regression(inner.shape[1], misses.shape[1], inner.device)
        sums.add(inner, misses[tokens] * shares[:, None], sizes.square(), held[tokens])
        return _by_size(inner, sizes), sums

    @cached_property
    def _down_trial(self) -> Tensor:
        """One expert has too few tokens for a trial of its own."""
        count = len(self._probe.experts.down_proj)
        sample = range(0, count, -(-count // _TRIAL_EXPERTS))
        return torch.stack([self._down_sums(expert)[1].trial() for expert in sample]).sum(0)

    def _fit_down(self, expert: int) -> Fitted:
        x, sums = self._down_sums(expert)
        if not len(x):
            return Fitted(None)
        correct = (lambda _: sums.solution(self._down_trial)) if "down" in self._trace.values else None
        hessian = x.T @ x
        hessian = hessian.lerp_(hessian.diagonal().diag(), _DOWN_DIAGONAL_SHARE)
        return Fitted(damped(hessian, len(x), _DOWN_DAMPING), correct)


def _by_size(x: Tensor, gradients: Tensor) -> Tensor:
    """Scaled so that each token counts by sqrt(|g|) |x| in a Hessian. Higher powers leave too few that count."""
    x = x.float()
    return x * (gradients.sqrt() / x.norm(dim=1).clamp(min=1e-20)).sqrt()[:, None]
