"""Measures a model, by itself or against its source."""

import os
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from quantizer.checkpoint import Checkpoint, Folder, Store, open_checkpoint, open_store, read_manifest
from quantizer.core import Perplexity, QuantizeError, log, readable, write_durably
from quantizer.core.devices import one_device
from quantizer.evaluation import Pass, Server, run_pass
from quantizer.formats import CARD, MANIFEST
from quantizer.layerwise import Runner, choose_dtype, has_tokenizer, text_chunks
from quantizer.publishing.card import with_perplexity
from quantizer.verification import require_intact

from .int8_runner import Int8Runner


def _chunks(store: Store, text: str | Path | None, context: int, count: int | None) -> Tensor:
    chunks = text_chunks(store, text, context, count)
    if count and len(chunks) < count:
        log.warning(f"--chunks {count} is more than the text has, so all its {len(chunks)} are scored")
    return chunks


def run_passes(
    names: Sequence[str | Path],
    text: str | Path | None,
    count: int | None,
    context: int,
    device: str | None,
    dtype: str | None,
    progress: bool,
    activations: str = "auto",
) -> tuple[Tensor, list[Checkpoint], list[Pass]]:
    """The base, if there is one, is the last. `activations` are those of the first."""
    checkpoints = [open_checkpoint(name) for name in names]
    for checkpoint in checkpoints:
        require_intact(checkpoint)
        for note in checkpoint.notes:
            log.warning(note)
    stores = [checkpoint.store for checkpoint in checkpoints]
    chunks = _chunks(next(filter(has_tokenizer, stores), stores[0]), text, context, count)
    where = one_device(device)
    precision = choose_dtype(checkpoints[0], where, dtype)
    kinds = [Int8Runner if activations == "int8" else Runner, *[Runner] * (len(names) - 1)]
    runners = [kind(own, where, precision, progress) for kind, own in zip(kinds, checkpoints, strict=True)]
    for name, runner in zip(names, runners, strict=True):
        if runner.vocabulary != runners[-1].vocabulary:
            raise QuantizeError(
                f"{name} and {names[-1]} have different vocabularies; --base must be the model's source"
            )
    passes = [run_pass(runner, chunks, store.name) for runner, store in zip(runners, stores, strict=True)]
    return chunks, checkpoints, passes


def measure_server(
    url: str, model: str | Path | None, text: str | Path | None, count: int | None, context: int, progress: bool
) -> Perplexity:
    server = Server(url)
    try:
        store = open_store(model or server.root)
    except QuantizeError as error:
        raise QuantizeError(f"the served model's tokenizer is needed, so pass --model ({error})") from error
    return server.score(_chunks(store, text, context, count), progress)


def check_recordable(model: str | Path | None) -> Path:
    if model is None or not (Path(model) / MANIFEST).is_file():
        raise QuantizeError(
            f"--record writes into the card of an output of nibblewise, and {model or '--server'} is not one"
        )
    if not os.access(model, os.W_OK):
        raise QuantizeError(f"--record writes into {model}, which is read-only; drop --record")
    return Path(model) / CARD


def _as_code(path: str | Path) -> str:
    return f"`{' '.join(readable(Path(os.path.abspath(path)).name).replace('`', '').split())}`"


def record(
    card: Path,
    result: Perplexity,
    base: str | Path | None,
    text: str | Path | None,
    context: int,
    activations: str = "auto",
) -> None:
    name = "WikiText-2 raw" if text is None else _as_code(text)
    sentence = f"{result.perplexity:.4f} ± {result.perplexity_error:.4f}"
    if base is not None:
        manifest = read_manifest(Folder(card.parent))
        other = "the source" if manifest and _as_code(manifest.run.source.name) == _as_code(base) else _as_code(base)
        sentence += (
            f" ({other}: {result.base_perplexity:.4f}), with a KL divergence of {result.kl:.4f} ± "
            f"{result.kl_error:.4f} and the same top token {result.same_top:.1%} of the time,"
        )
    sentence += f" on {result.chunks} chunks of {context} tokens of {name}, by llama.cpp's protocol."
    sentence += " The activations were rounded to int8." if activations == "int8" else ""
    # Its owner may have saved the card in another encoding, and those bytes stay.
    before = card.read_text("utf-8", "surrogateescape") if card.exists() else ""
    write_durably(card, with_perplexity(before, sentence).encode(errors="surrogateescape"))
