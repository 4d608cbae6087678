"""A backward pass with one layer in memory. The layers' inputs wait on disk.

It starts from the log-likelihood of tokens that follow the model's own predictions. To second order, noise n on a
matrix's outputs then adds half the mean of (g . n)^2 to the KL divergence, where g is the gradient there.
"""

import itertools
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

from .tokens import CONTEXT


class BackwardLayer(NamedTuple):
    number: int
    module: nn.Module
    batches: list[Callable[[], None]]  # each runs one, forward and backward


def backward(
    runner: Runner, batches: list[Tensor], folder: Path, labels: tuple[str, str]
) -> Generator[BackwardLayer, None, None]:
    """From the last layer to the first. Each must be run before the next is drawn."""
    skeleton, steps = runner.skeleton, list[tuple[int, nn.Module, list[LayerCall]]]()

    def run(step: int, batch: int, call: LayerCall) -> None:
        path = folder / f"{step}.{batch}"
        inputs = torch.load(path, map_location=skeleton.device, weights_only=True).requires_grad_()
        path.unlink()
        with torch.enable_grad():
            output = tree_leaves(call._replace(args=(inputs, *call.args)).run())[0]
        gradients[batch] = torch.autograd.grad(output, inputs, gradients[batch])[0]

    folder.mkdir(exist_ok=True)
    try:
        with closing(runner.layers(batches, labels[0])) as forward:
            for step, layer in enumerate(forward):
                for batch, call in enumerate(layer.calls()):
                    with (folder / f"{step}.{batch}").open("wb") as file:  # So a full disk is an OSError.
                        torch.save(call.args[0].to("cpu", copy=True), file)
                steps.append((layer.number, layer.module, [c._replace(args=c.args[1:]) for c in layer.calls()]))
                last = layer.run()
        gradients = _output_gradients(runner, batches, last)
        del last
        for step in progress_bar(range(len(steps))[::-1], desc=labels[1], unit="layer", shown=runner.progress):
            number, module, calls = steps.pop()
            with skeleton.loaded(module):
                yield BackwardLayer(number, module, [partial(run, step, *batch) for batch in enumerate(calls)])
    finally:
        shutil.rmtree(folder)


def _output_gradients(runner: Runner, batches: list[Tensor], last: list[Any]) -> list[Tensor]:
    """With every layer standing in for the last, the model's own forward leads from there to the logits."""
    skeleton, gradients, seeds = runner.skeleton, [], itertools.count()
    with skeleton.loaded(skeleton.decoder, skeleton.layers), skeleton.loaded(skeleton.model.get_output_embeddings()):
        for batch, output in zip(batches, last, strict=True):
            parts, shape, rows = [], tree_leaves(output)[0].shape, CONTEXT // batch.shape[1]
            # Several residual streams may come before the batch.
            axis = next(axis for axis in range(len(shape)) if shape[axis : axis + 2] == batch.shape)
            for number, ids in enumerate(batch.to(skeleton.device).split(rows)):
                own = tree_map_only(Tensor, partial(_rows, axis, number * rows, len(ids)), output)
                leaf = tree_leaves(own)[0].requires_grad_()
                with ExitStack() as stack, torch.enable_grad():
                    for layer in skeleton.layers:
                        stack.enter_context(replaced_forward(layer, lambda *_, own=own, **__: own))
                    logits = skeleton.model(input_ids=ids, use_cache=False).logits.flatten(0, 1)
                parts += torch.autograd.grad(logits, leaf, _logit_gradient(logits.detach(), next(seeds)))
            gradients.append(torch.cat(parts, axis))
    return gradients


def _logit_gradient(logits: Tensor, seed: int) -> Tensor:
    """It has the covariance of a sampled token's gradient, without the heavy tail of the rare ones."""
    count, vocabulary = logits.shape
    signs = torch.randint(2, (count + vocabulary,), generator=torch.Generator().manual_seed(seed)).mul(2.0).sub(1)
    chances = logits.float().softmax(-1)
    noise = chances.sqrt().mul_(signs.to(logits.device).unfold(0, vocabulary, 1)[:count])
    return noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1).to(logits.dtype)


def _rows(axis: int, first: int, count: int, batch: Tensor) -> Tensor:
    return batch.narrow(axis, first, count).detach()
