"""Measures a model, by itself or against its source."""

from pathlib import Path

from quantizer.checkpoint import open_checkpoint, open_store
from quantizer.core import Perplexity, QuantizeError, write_durably
from quantizer.core.devices import parse_devices
from quantizer.evaluation import Server, run_pass, score
from quantizer.formats import CARD, MANIFEST
from quantizer.layerwise import Runner, choose_dtype, text_chunks
from quantizer.publishing.card import with_perplexity
from quantizer.verification import require_intact


def measure(
    model: str | Path,
    base: str | Path | None,
    text: str | Path | None,
    count: int | None,
    context: int,
    device: str | None,
    dtype: str | None,
    progress: bool,
) -> Perplexity:
    checkpoints = [open_checkpoint(name) for name in (model, base) if name is not None]
    for checkpoint in checkpoints:
        require_intact(checkpoint)
    stores = [checkpoint.store for checkpoint in checkpoints]
    chunks = text_chunks(next((s for s in stores if "tokenizer.json" in s.files), stores[0]), text, context, count)
    where = parse_devices(device)[0]
    precision = choose_dtype(checkpoints[0], where, dtype)
    runners = [Runner(checkpoint, where, precision, progress) for checkpoint in checkpoints]
    if len({runner.vocabulary for runner in runners}) > 1:
        raise QuantizeError(f"{model} and {base} have different vocabularies; --base must be the model's source")
    return score(chunks, *(run_pass(runner, chunks, store.name) for runner, store in zip(runners, stores, strict=True)))


def measure_server(
    url: str, model: str | Path | None, text: str | Path | None, count: int | None, context: int, progress: bool
) -> Perplexity:
    server = Server(url)
    try:
        store = open_store(model or server.root)
    except QuantizeError as error:
        raise QuantizeError(f"the served model's tokenizer is needed, so pass --model ({error})") from error
    return server.score(text_chunks(store, text, context, count), progress)


def check_recordable(model: str | Path | None) -> Path:
    if model is None or not (Path(model) / MANIFEST).is_file():
        raise QuantizeError("--record writes into the card of an output of nibblewise, and --model is not one")
    return Path(model) / CARD


def record(card: Path, result: Perplexity, text: str | Path | None, context: int) -> None:
    name = "WikiText-2 raw" if text is None else f"`{Path(text).name.replace('`', '')}`"
    sentence = f"{result.perplexity:.4f} ± {result.perplexity_error:.4f}"
    if result.kl is not None:
        sentence += (
            f" (the source: {result.base_perplexity:.4f}), with a KL divergence of {result.kl:.4f} ± "
            f"{result.kl_error:.4f} and the same top token {result.same_top:.1%} of the time,"
        )
    sentence += f" on {result.chunks} chunks of {context} tokens of {name}, by llama.cpp's protocol."
    write_durably(card, with_perplexity(card.read_text("utf-8") if card.exists() else "", sentence).encode())
