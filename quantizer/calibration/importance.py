"""The first pass: each input's mean square, and each expert's largest output."""

import math
from collections import defaultdict
from contextlib import closing

import torch
from torch import Tensor, nn

from quantizer.core import QuantizeError
from quantizer.formats import Measurements
from quantizer.layerwise import Runner, in_batches
from quantizer.model import Group, Model, head_of

from .probe import Probe, Visit, groups_by_layer

_PRIOR_TOKENS = 32  # what an expert's own tokens are weighed against


class _Sums:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.linears: dict[Group, Tensor | float] = defaultdict(float)
        if probe.experts is not None:
            count, width, inner = probe.experts.down_proj.shape
            zeros = probe.experts.down_proj.new_zeros
            self.inputs, self.inner, self.amax = (zeros(count, n, dtype=torch.float32) for n in (width, inner, 1))
            self.tokens = [0.0] * count

    def linear(self, group: Group, module: nn.Linear, inputs: Tensor, _outputs: Tensor) -> None:
        if module is self.probe.linears[group][0]:
            self.linears[group] += inputs.float().square().sum(0)

    def expert(self, visit: Visit) -> None:
        routing, expert = visit.routing.float(), visit.expert
        self.inputs[expert] += (visit.inputs * routing).square_().sum(0)
        self.inner[expert] += (visit.inner * routing).square_().sum(0)
        self.amax[expert].clamp_(min=(visit.outputs * routing).abs_().max())
        self.tokens[expert] += len(routing)

    def importance(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for group, power in self.linears.items():
            found |= normalized(group.name, torch.as_tensor(power))
        for down in (False, True) if self.probe.experts is not None else ():
            groups = [group for (_, is_down), group in self.probe.expert_groups.items() if is_down == down]
            found |= expert_importance(groups, self.inner if down else self.inputs, self.tokens)
        return found


def normalized(name: str, power: Tensor) -> dict[str, Tensor]:
    """Nothing if the input was all zeros."""
    if not math.isfinite(total := float(power.sum())):
        raise QuantizeError(f"the input of {name} is not finite; the source is damaged, or overflows")
    return {name: (power / (total / len(power))).to("cpu", torch.bfloat16)} if total > 0 else {}


def expert_importance(groups: list[Group], powers: Tensor, tokens: list[float]) -> dict[str, Tensor]:
    """From one projection's `powers` [experts, K]. The fewer tokens an expert saw, the more it resembles the rest."""
    prior, found = torch.ones_like(powers[0]), {}
    if groups[0].shares_layer_input and bool(powers.any()):
        prior, found = powers.sum(0) / powers.sum(0).mean(), normalized(groups[0].layer_input_name, powers.sum(0))
    own = powers / powers.mean(1, keepdim=True).clamp(min=1e-30)
    blended = (own * powers.new_tensor(tokens)[:, None] + prior * _PRIOR_TOKENS).cpu()
    for group in groups:
        found |= normalized(group.name, blended[group.target.expert])
    return found


def measure_importance(runner: Runner, model: Model, sequences: Tensor, label: str) -> Measurements:
    """Every token counts, the first of a sequence too: its huge activations are what must not be disturbed."""
    importance, expert_amax, groups = dict[str, Tensor](), {}, groups_by_layer(model)
    with closing(runner.layers(in_batches(sequences), label, keep=slice(None))) as layers:
        for layer in layers:
            sums = _Sums(Probe(runner.skeleton, layer.module, groups[layer.number]))
            with sums.probe.watching(sums.linear, sums.expert):
                layer.run()
            importance |= sums.importance()
            if sums.probe.experts is not None:
                expert_amax[layer.number] = sums.amax.flatten().tolist()
    power = torch.stack([states.float().square().sum((0, 1)) for states in runner.take_hidden_states()]).sum(0)
    if (head := head_of(model)) and head.columns == len(power):
        importance |= normalized(head.name, power)
    return Measurements(importance, expert_peaks=expert_amax)
