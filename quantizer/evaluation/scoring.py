"""Perplexity and KL divergence over the second half of each chunk."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from quantizer.core import Perplexity, QuantizeError
from quantizer.layerwise import Runner

_POSITIONS = 256  # whose logits are held at once


class Pass(NamedTuple):
    """A model, and what reached its head at the scored positions."""

    runner: Runner
    hidden: Tensor


def scored_targets(chunks: Tensor) -> Tensor:
    return chunks[:, chunks.shape[1] // 2 + 1 :]


def run_pass(runner: Runner, chunks: Tensor, label: str = "layers") -> Pass:
    scored = slice(chunks.shape[1] // 2, chunks.shape[1] - 1)
    return Pass(runner, runner.hidden_states(chunks, keep=scored, label=label).flatten(0, 1))


def _log_probabilities(passes: list[Pass]) -> Iterator[list[Tensor]]:
    with ExitStack() as stack, torch.no_grad():
        heads = [stack.enter_context(one.runner.head()) for one in passes]
        for pieces in zip(*(one.hidden.split(_POSITIONS) for one in passes), strict=True):
            yield [head(piece).log_softmax(-1) for head, piece in zip(heads, pieces, strict=True)]


def score(chunks: Tensor, model: Pass, base: Pass | None = None) -> Perplexity:
    columns = []
    passes = [model, base] if base else [model]
    for logs, targets in zip(
        _log_probabilities(passes), scored_targets(chunks).flatten().split(_POSITIONS), strict=True
    ):
        rows = [-log.gather(1, targets[:, None].to(log.device))[:, 0] for log in logs]
        if base:
            ours, theirs = logs
            if ours.shape != theirs.shape:
                raise QuantizeError("the two models have different vocabularies; --base must be the model's source")
            rows += [(theirs.exp() * (theirs - ours)).sum(1), (ours.argmax(1) == theirs.argmax(1)).float()]
        columns.append(torch.stack(rows).cpu().double())
    return summarise(len(chunks), *torch.cat(columns, 1))


def _mean(values: Tensor) -> tuple[float, float]:
    """With its standard error, taking tokens as independent."""
    return float(values.mean()), float(values.std() / math.sqrt(len(values))) if len(values) > 1 else 0.0


def _exponential(values: Tensor) -> tuple[float, float]:
    mean, error = _mean(values)
    if not mean < 700:
        raise QuantizeError("the model's output is not finite, so it is broken; run `quantize verify` on it")
    return math.exp(mean), math.exp(mean) * error


def summarise(chunks: int, losses: Tensor, *compared: Tensor) -> Perplexity:
    """`compared` is the base's losses, the KL divergences and whether the top tokens agree."""
    figures = {"perplexity": _exponential(losses)}
    if compared:
        base_losses, divergences, same_top = compared
        figures |= {
            "base_perplexity": _exponential(base_losses),
            "ratio": _exponential(losses - base_losses),
            "kl": _mean(divergences),
            "same_top": _mean(same_top),
        }
    fields = {
        key + ending: value for key, pair in figures.items() for ending, value in zip(("", "_error"), pair, strict=True)
    }
    return Perplexity(chunks=chunks, tokens=len(losses), **fields)
