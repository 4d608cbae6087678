"""How much each group's error would move the output, from one backward pass through the layers.

To second order, noise n on a matrix's outputs adds half the mean of (g . n)^2 to the KL divergence, where g is
the gradient of the log-likelihood of tokens drawn from the model itself.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantizer.core import progress_bar
from quantizer.layerwise import LayerCall, Runner, replaced_forward
from quantizer.model import Group, Model
from schemes.importance import balance_for

from .probe import Probe, Visit, groups_by_layer

SEQUENCES = 16


def measure_sensitivity(
    runner: Runner, model: Model, sequences: Tensor, importance: Mapping[str, Tensor]
) -> dict[str, float]:
    sequences = sequences[:: max(1, len(sequences) // SEQUENCES)][:SEQUENCES]
    calls: dict[nn.Module, list[LayerCall]] = {}
    with closing(runner.layers(sequences, "sensitivity, forward")) as forward:
        for loaded in forward:
            waiting = (batch.at for batch in loaded.batches.values())
            calls[loaded.module] = [call._replace(args=(call.args[0].cpu(), *call.args[1:])) for call in waiting]
            last = loaded.run()
    gradients = _output_gradients(runner, sequences, last)
    totals: dict[Group, Any] = defaultdict(float)
    skeleton, layers = runner.skeleton, groups_by_layer(model)
    for layer in progress_bar(list(calls)[::-1], desc="sensitivity, backward", shown=runner.progress):
        with skeleton.loaded(layer):
            watcher = _Watcher(Probe(skeleton, layer, layers[list(skeleton.layers).index(layer)]), importance, totals)
            with watcher.probe.watching(watcher.linear, watcher.expert), torch.enable_grad():
                for number, call in enumerate(calls.pop(layer)):
                    inputs = call.args[0].to(skeleton.device).detach().requires_grad_()
                    output = tree_leaves(call._replace(args=(inputs, *call.args[1:])).run())[0]
                    gradients[number] = torch.autograd.grad(output, inputs, gradients[number])[0]
            del watcher
    return {group.name: float(total) / sequences.numel() / 2 for group, total in totals.items()}


def _output_gradients(runner: Runner, sequences: Tensor, last: dict[int, Any]) -> list[Tensor]:
    """With every layer standing in for the last, the model's own forward leads from there to the logits."""
    skeleton, draw = runner.skeleton, torch.Generator().manual_seed(0)
    gradients = []
    with skeleton.loaded(skeleton.decoder, skeleton.layers), skeleton.loaded(skeleton.model.get_output_embeddings()):
        for first, output in last.items():
            rows = []
            for row in range(len(tree_leaves(output)[0])):
                one = tree_map_only(Tensor, partial(_one_row, row), output)
                leaf = tree_leaves(one)[0].requires_grad_()
                with ExitStack() as stack, torch.enable_grad():
                    for layer in skeleton.layers:
                        stack.enter_context(replaced_forward(layer, lambda *_, one=one, **__: one))
                    ids = sequences[first + row, None].to(skeleton.device)
                    logits = skeleton.model(input_ids=ids, use_cache=False).logits[0].float()
                    chances = torch.rand(len(logits), 1, generator=draw).to(logits.device)
                    drawn = (logits.detach().softmax(-1).cumsum(-1) < chances).sum(-1).clamp(max=logits.shape[1] - 1)
                    rows += torch.autograd.grad(F.cross_entropy(logits, drawn, reduction="sum"), leaf)
            gradients.append(torch.cat(rows))
    return gradients


def _one_row(row: int, batch: Tensor) -> Tensor:
    return batch[row : row + 1].detach()


class _Watcher:
    def __init__(self, probe: Probe, importance: Mapping[str, Tensor], totals: dict[Group, Any]) -> None:
        self.probe, self._importance, self._totals = probe, importance, totals

    def linear(self, group: Group, module: nn.Linear, inputs: Tensor, outputs: Tensor) -> None:
        self._watch(group, module.weight, inputs, outputs)

    def expert(self, visit: Visit) -> None:
        experts, groups, number = self.probe.experts, self.probe.expert_groups, visit.expert
        self._watch(groups[number, False], experts.gate_up_proj[number], visit.inputs, visit.gate_up)
        self._watch(groups[number, True], experts.down_proj[number], visit.inner, visit.outputs)

    def _watch(self, group: Group, weight: Tensor, inputs: Tensor, outputs: Tensor) -> None:
        if not outputs.requires_grad or group.name not in self._importance:
            return
        # The error is taken to be even over the columns of the balanced matrix.
        squares = weight.float().square()
        factors = balance_for(self._importance[group.name].to(squares), squares.sum(0)).float().square()
        row_noise, token_power = squares @ factors / len(factors), inputs.detach().float().square() @ (1 / factors)

        def add(gradient: Tensor) -> None:
            self._totals[group] += token_power @ (gradient.flatten(0, -2).float().square() @ row_noise)

        outputs.register_hook(add)
