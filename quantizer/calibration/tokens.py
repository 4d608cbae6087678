"""The sequences that calibration runs on."""

import hashlib
import random
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from quantizer.checkpoint import Store
from quantizer.core import QuantizeError
from quantizer.layerwise import WIKITEXT_SHA256, Tokenizer, clean_text

CONTEXT = 512
SEQUENCES, RANDOM_SEQUENCES, MOST_SEQUENCES = 64, 16, 128
_SAMPLE = ("prose", "code", "chat", "languages")
_REPLACED = 0.2


class Sample(NamedTuple):
    sequences: Tensor
    # How many of them, from the first, are text. Random tokens reach rare experts, but mislead LDLQ.
    natural: int


def calibration_sample(store: Store, text: str | Path | None) -> Sample:
    tokenizer, draw = Tokenizer(store), random.Random(0)
    ids = _built_in(tokenizer, draw) if text is None else _own_text(tokenizer, Path(text))
    natural = len(ids) // CONTEXT
    noise = [int(draw.random() * tokenizer.size) for _ in range(min(RANDOM_SEQUENCES, -(-natural // 3)) * CONTEXT)]
    return Sample(tokenizer.chunks(ids[: natural * CONTEXT] + noise, CONTEXT), natural)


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


def _own_text(tokenizer: Tokenizer, path: Path) -> list[int]:
    text = clean_text(path.read_bytes(), str(path))
    if hashlib.sha256(f"{text}\n".encode()).hexdigest() == WIKITEXT_SHA256:
        raise QuantizeError(f"{path} is the text that `quantize perplexity` measures with; calibrate on another one")
    ids = tokenizer.ids(text)
    count = len(ids) // CONTEXT
    if not count:
        raise QuantizeError(
            f"{path} has {len(ids)} tokens, and calibration needs at least {CONTEXT}; pass a longer text"
        )
    # Evenly spaced, so that a long text counts as a whole.
    picked = range(count) if count <= MOST_SEQUENCES else [n * count // MOST_SEQUENCES for n in range(MOST_SEQUENCES)]
    return [token for chunk in picked for token in ids[chunk * CONTEXT : (chunk + 1) * CONTEXT]]
