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


def per_token(chunks: Tensor, models: list[Pass], base: Pass | None) -> list[Tensor]:
    """For each model, the rows that `summarise` takes. The base's logits are computed once for all."""
    columns: list[list[Tensor]] = [[] for _ in models]
    pieces = _log_probabilities([*models, base] if base else models)
    for logs, targets in zip(pieces, scored_targets(chunks).flatten().split(_POSITIONS), strict=True):
        losses = [-log.gather(1, targets[:, None].to(log.device))[:, 0] for log in logs]
        theirs = logs[-1]
        chances, top = theirs.exp(), theirs.argmax(1)
        for own, ours, loss in zip(columns, logs, losses, strict=False):
            if ours.shape != theirs.shape:
                raise QuantizeError("the two models have different vocabularies; --base must be the model's source")
            compared = [losses[-1], (chances * (theirs - ours)).sum(1), (ours.argmax(1) == top).float()] if base else []
            own.append(torch.stack([loss, *compared]).cpu().double())
    return [torch.cat(own, 1) for own in columns]


def score(chunks: Tensor, model: Pass, base: Pass | None = None) -> Perplexity:
    return summarise(len(chunks), *per_token(chunks, [model], base)[0])


def mean_with_error(values: Tensor) -> tuple[float, float]:
    """The standard error takes tokens as independent."""
    return float(values.mean()), float(values.std() / math.sqrt(len(values))) if len(values) > 1 else 0.0


def _exponential(values: Tensor) -> tuple[float, float]:
    mean, error = mean_with_error(values)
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
            "kl": mean_with_error(divergences),
            "same_top": mean_with_error(same_top),
        }
    fields = {
        key + ending: value for key, pair in figures.items() for ending, value in zip(("", "_error"), pair, strict=True)
    }
    return Perplexity(chunks=chunks, tokens=len(losses), **fields)
