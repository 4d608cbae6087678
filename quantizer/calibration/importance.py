"""The first pass: each input's mean square, and each expert's largest output."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from quantizer.formats.statistics import Measurements
from quantizer.layerwise.runner import Runner
from quantizer.model.model import Group, Inventory

from .probe import Probe, Visit, groups_by_layer


class _Sums:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.linears: dict[Group, Tensor | float] = defaultdict(float)
        if probe.experts is not None:
            count, width, inner = probe.experts.down_proj.shape
            zeros = probe.experts.down_proj.new_zeros
            self.inputs, self.inner, self.peaks = (zeros(count, n, dtype=torch.float32) for n in (width, inner, 1))
            self.tokens = [0.0] * count

    def linear(self, group: Group, module: nn.Linear, inputs: Tensor, _outputs: Tensor) -> None:
        if module is self.probe.linears[group][0]:
            self.linears[group] += inputs.float().square().sum(0)

    def expert(self, visit: Visit) -> None:
        routing, expert = visit.routing.float(), visit.expert
        self.inputs[expert] += (visit.inputs * routing).square_().sum(0)
        self.inner[expert] += (visit.inner * routing).square_().sum(0)
        self.peaks[expert].clamp_(min=(visit.outputs * routing).abs_().max())
        self.tokens[expert] += len(routing)

    def file_in(self, measured: Measurements, layer: int) -> None:
        for group, power in self.linears.items():
            measured.add(group.name, torch.as_tensor(power))
        if self.probe.experts is not None:
            measured.expert_peaks[layer] = self.peaks.flatten().tolist()
            for down, powers in ((False, self.inputs), (True, self.inner)):
                groups = [group for (_, is_down), group in self.probe.expert_groups.items() if is_down == down]
                measured.add_experts(groups, powers, self.tokens)


def measure_importance(runner: Runner, inventory: Inventory, sequences: Tensor) -> Measurements:
    """Every token counts, the first of a sequence too: its huge activations are what must not be disturbed."""
    measured, layers = Measurements(), groups_by_layer(inventory)

    @contextmanager
    def observe(index: int, layer: nn.Module) -> Iterator[None]:
        sums = _Sums(Probe(runner.skeleton, layer, layers[index]))
        with sums.probe.watching(sums.linear, sums.expert):
            yield
        sums.file_in(measured, index)

    runner.hidden_states(sequences, observe, keep=slice(0), label="measuring")
    return measured
