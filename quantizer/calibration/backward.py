"""A backward pass with one layer in memory. The layers' inputs wait on disk.

It starts from the log-likelihood of tokens that follow the model's own predictions. To second order, noise n on a
matrix's outputs then adds half the mean of (g . n)^2 to the KL divergence, where g is the gradient there.
"""

import shutil
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantizer.core import progress_bar
from quantizer.layerwise import LayerCall, Runner, replaced_forward


class BackwardLayer(NamedTuple):
    number: int
    module: nn.Module
    run: Callable[[], None]  # every batch, forward and backward


def backward(
    runner: Runner, sequences: Tensor, folder: Path, labels: tuple[str, str]
) -> Generator[BackwardLayer, None, None]:
    """From the last layer to the first. Each must be run before the next is drawn."""
    skeleton, steps = runner.skeleton, list[tuple[int, nn.Module, list[LayerCall]]]()

    def run(step: int, calls: list[LayerCall]) -> None:
        for batch, call in enumerate(calls):
            path = folder / f"{step}.{batch}"
            inputs = torch.load(path, map_location=skeleton.device, weights_only=True).requires_grad_()
            path.unlink()
            with torch.enable_grad():
                output = tree_leaves(call._replace(args=(inputs, *call.args)).run())[0]
            gradients[batch] = torch.autograd.grad(output, inputs, gradients[batch])[0]

    folder.mkdir(exist_ok=True)
    try:
        with closing(runner.layers(sequences, labels[0])) as forward:
            for step, layer in enumerate(forward):
                for batch, call in enumerate(layer.calls()):
                    with (folder / f"{step}.{batch}").open("wb") as file:  # So a full disk is an OSError.
                        torch.save(call.args[0].to("cpu", copy=True), file)
                steps.append((layer.number, layer.module, [c._replace(args=c.args[1:]) for c in layer.calls()]))
                last = layer.run()
        gradients = _output_gradients(runner, sequences, last)
        del last
        for step in progress_bar(range(len(steps))[::-1], desc=labels[1], unit="layer", shown=runner.progress):
            number, module, calls = steps.pop()
            with skeleton.loaded(module):
                yield BackwardLayer(number, module, partial(run, step, calls))
    finally:
        shutil.rmtree(folder)


def _output_gradients(runner: Runner, sequences: Tensor, last: dict[int, Any]) -> list[Tensor]:
    """With every layer standing in for the last, the model's own forward leads from there to the logits."""
    skeleton, gradients = runner.skeleton, []
    with skeleton.loaded(skeleton.decoder, skeleton.layers), skeleton.loaded(skeleton.model.get_output_embeddings()):
        for first, output in last.items():
            rows, shape = [], tree_leaves(output)[0].shape
            axis = shape.index(sequences.shape[1], 1) - 1  # Several residual streams may come before the batch.
            for row in range(shape[axis]):
                one = tree_map_only(Tensor, partial(_one_row, axis, row), output)
                leaf = tree_leaves(one)[0].requires_grad_()
                with ExitStack() as stack, torch.enable_grad():
                    for layer in skeleton.layers:
                        stack.enter_context(replaced_forward(layer, lambda *_, one=one, **__: one))
                    ids = sequences[first + row, None].to(skeleton.device)
                    logits = skeleton.model(input_ids=ids, use_cache=False).logits[0]
                rows += torch.autograd.grad(logits, leaf, _logit_gradient(logits.detach(), first + row))
            gradients.append(torch.cat(rows, axis))
    return gradients


def _logit_gradient(logits: Tensor, seed: int) -> Tensor:
    """It has the covariance of a sampled token's gradient, without the heavy tail of the rare ones."""
    count, vocabulary = logits.shape
    signs = torch.randint(2, (count + vocabulary,), generator=torch.Generator().manual_seed(seed)).mul(2.0).sub(1)
    chances = logits.float().softmax(-1)
    noise = chances.sqrt().mul_(signs.to(logits.device).unfold(0, vocabulary, 1)[:count])
    return noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1).to(logits.dtype)


def _one_row(axis: int, row: int, batch: Tensor) -> Tensor:
    return batch.narrow(axis, row, 1).detach()
