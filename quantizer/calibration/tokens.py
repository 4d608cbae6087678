"""The sequences that calibration runs on."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from quantizer.checkpoint import Store
from quantizer.core import QuantizeError
from quantizer.layerwise import WIKITEXT_SHA256, Tokenizer, blocks, read_corpus

CONTEXT = 512
SEQUENCES, RANDOM_SEQUENCES, MOST_SEQUENCES = 64, 16, 128
OPENING, MOST_OPENINGS, _TOKENS_PER_OPENING, _CHAT_OPENINGS = 8, 512, 48, 8
_SAMPLE = ("prose", "code", "chat", "languages")
_REPLACED = 0.2
_BLOCK = 16 * CONTEXT  # characters: enough for a sequence
_MOST_BLOCKS = 8 * MOST_SEQUENCES
Item = TypeVar("Item")


class Sample(NamedTuple):
    sequences: Tensor
    # How many of them, from the first, are text. Random tokens reach rare experts, but mislead LDLQ.
    natural: int
    openings: Tensor  # [count, OPENING]: short sequences, each with another first token


def calibration_sample(store: Store, text: str | Path | Sequence[str] | None) -> Sample:
    tokenizer, draw = Tokenizer(store), random.Random(0)
    ids = _built_in(tokenizer, draw) if text is None else _own_text(tokenizer, text)
    natural = len(ids) // CONTEXT
    noise = [int(draw.random() * tokenizer.size) for _ in range(min(RANDOM_SEQUENCES, -(-natural // 3)) * CONTEXT)]
    sequences = tokenizer.chunks(ids[: natural * CONTEXT] + noise, CONTEXT)
    return Sample(sequences, natural, torch.tensor(_openings(tokenizer, ids, draw), dtype=torch.long).view(-1, OPENING))


def _openings(tokenizer: Tokenizer, ids: list[int], draw: random.Random) -> list[list[int]]:
    """Without BOS, any token may come first, and must become the attention sink. The text has too few such tokens."""
    if tokenizer.bos is not None:
        return []
    by_token: dict[int, list[int]] = {}
    for start in sorted(range(len(ids) - OPENING), key=lambda _: draw.random()):
        by_token.setdefault(ids[start], ids[start : start + OPENING])
    try:
        chat = tokenizer.ids(tokenizer.template.render([{"role": "user", "content": "Hello"}], None), True)
        chats = [(chat + ids)[:OPENING]] * _CHAT_OPENINGS
    except (QuantizeError, ValueError):  # Such a model is not served chats.
        chats = []
    return [*chats, *by_token.values()][: min(MOST_OPENINGS, len(ids) // _TOKENS_PER_OPENING)]


def _built_in(tokenizer: Tokenizer, draw: random.Random) -> list[int]:
    """The text, then copies of it with some tokens replaced: new words in realistic surroundings."""
    texts = [(Path(__file__).parent / "sample" / f"{name}.txt").read_text("utf-8") for name in _SAMPLE]
    paragraphs = "\n".join(texts).split("\n\n")
    ids = tokenizer.ids("\n\n".join(paragraphs))
    wanted = (SEQUENCES - RANDOM_SEQUENCES) * CONTEXT
    while len(ids) < wanted:
        shuffled = tokenizer.ids("\n\n".join(sorted(paragraphs, key=lambda _: draw.random())))
        ids += [int(draw.random() * tokenizer.size) if draw.random() < _REPLACED else token for token in shuffled]
    return ids[:wanted]


def _own_text(tokenizer: Tokenizer, text: str | Path | Sequence[str]) -> list[int]:
    if isinstance(text, str | Path):
        with Path(path := str(text)).open("rb") as stream:
            pieces, special = read_corpus(stream, path, tokenizer.template)
            kept, sha256 = _thinned(blocks(pieces, _BLOCK))
    else:
        path, special = "calibrate_text", False
        kept, sha256 = _thinned(blocks(iter(["\n\n".join(text)]), _BLOCK))
    if sha256 == WIKITEXT_SHA256:
        raise QuantizeError(f"{path} is the text that `quantize perplexity` measures with; calibrate on another one")
    if len(kept) <= MOST_SEQUENCES:
        ids = tokenizer.ids("".join(kept), special)
        starts = _evenly_spaced(range(0, len(ids) - CONTEXT + 1, CONTEXT))
        ids = [token for start in starts for token in ids[start : start + CONTEXT]] or ids
    else:  # Tokenizing takes over 100 bytes for each character, so the places are picked first.
        ids = [token for block in _evenly_spaced(kept) for token in tokenizer.ids(block, special)[:CONTEXT]]
    if len(ids) < CONTEXT:
        raise QuantizeError(
            f"{path} has {len(ids)} tokens, and calibration needs at least {CONTEXT}; pass a longer text"
        )
    return ids


def _thinned(text: Iterable[str]) -> tuple[list[str], str]:
    """Every block, or every second, fourth and so on, as few as need be; and the hash of the whole text."""
    kept, stride, sha256 = list[str](), 1, hashlib.sha256()
    for number, block in enumerate(text):
        sha256.update(block.encode())
        if number % stride == 0:
            kept.append(block)
        if len(kept) > _MOST_BLOCKS:
            kept, stride = kept[::2], stride * 2
    sha256.update(b"\n")
    return kept, sha256.hexdigest()


def _evenly_spaced(items: Sequence[Item]) -> list[Item]:
    """So that a long text counts as a whole."""
    count = min(len(items), MOST_SEQUENCES)
    return [items[n * len(items) // count] for n in range(count)]
