"""From a text file to chunks of tokens, by llama.cpp's protocol."""

import hashlib
import io
import re
import shutil
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from model_registry import ModelConfig, needs_bos
from quantizer.checkpoint import Store
from quantizer.checkpoint.hub_calls import hub_call
from quantizer.core import QuantizeError
from quantizer.formats import CONFIG

from .chat import ChatTemplate, settings_of, spelling
from .corpus import Corpus, blocks, read_corpus

# The copy of WikiText-2 raw (Merity et al., 2016; CC BY-SA) that llama.cpp's own script fetches.
WIKITEXT_REPO, WIKITEXT_ARCHIVE = "ggml-org/ci", "wikitext-2-raw-v1.zip"
WIKITEXT_MEMBER = "wikitext-2-raw/wiki.test.raw"
WIKITEXT_SHA256 = "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08"
_PASS_A_TEXT = "pass --text FILE, such as wiki.test.raw from WikiText-2 raw"
_TOKENIZER = "tokenizer.json"
_OTHER_VOCABULARIES = re.compile(r"vocab\.(json|txt)|[^/]*\.(model|tiktoken)|tekken\.json")
_THEIR_SETTINGS = re.compile(r"merges\.txt|(config|tokenizer_config|special_tokens_map|added_tokens)\.json")
_BLOCK, _SPARE_TOKENS = 1 << 16, 1024


def fetch_wikitext() -> bytes:
    download = partial(hf_hub_download, WIKITEXT_REPO, WIKITEXT_ARCHIVE, repo_type="dataset")
    try:
        path = Path(str(hub_call(WIKITEXT_REPO, download, attempts=1)))
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive, archive.open(WIKITEXT_MEMBER) as member:
            data = member.read(1 << 24)
    except (QuantizeError, zipfile.BadZipFile, KeyError) as error:
        raise QuantizeError(
            f"WikiText-2 could not be fetched ({str(error).partition(';')[0]}); {_PASS_A_TEXT}"
        ) from error
    if hashlib.sha256(data).hexdigest() != WIKITEXT_SHA256:
        raise QuantizeError(f"the WikiText-2 from {WIKITEXT_REPO} has the wrong SHA-256 hash; {_PASS_A_TEXT}")
    return data


def has_tokenizer(store: Store) -> bool:
    return any(file == _TOKENIZER or _OTHER_VOCABULARIES.fullmatch(file) for file in store.files)


def _converted(store: Store) -> Any:
    from transformers import AutoTokenizer

    wanted = (file for file in store.files if _OTHER_VOCABULARIES.fullmatch(file) or _THEIR_SETTINGS.fullmatch(file))
    with tempfile.TemporaryDirectory() as folder:
        for file in wanted:
            shutil.copy(store.path(file), Path(folder, file))
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


class Tokenizer:
    """It reproduces llama.cpp's ids, and runs no code from the checkpoint."""

    def __init__(self, store: Store) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise QuantizeError("this needs tokenizers; install nibblewise with its `eval` extra") from error
        if not has_tokenizer(store):
            raise QuantizeError(
                f"{store.name} has no tokenizer.json, nor a tokenizer of another kind; copy one into it"
            )
        try:
            if _TOKENIZER in store.files:
                self._tokenizer = tokenizers.Tokenizer.from_str(store.path(_TOKENIZER).read_text("utf-8-sig"))
            else:
                self._tokenizer = _converted(store)
        except Exception as error:
            name = _TOKENIZER if _TOKENIZER in store.files else "tokenizer"
            raise QuantizeError(f"the {name} of {store.name} cannot be read ({error})") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.settings = settings_of(store, "tokenizer_config.json")
        self.template = ChatTemplate(store, self.settings)
        self.bos = self._added_bos(needs_bos(ModelConfig(settings_of(store, CONFIG))))

    def _added_bos(self, forced: bool) -> int | None:
        marked = self._tokenizer.encode("a")
        if marked.special_tokens_mask[-1:] == [1] or self.settings.get("add_eos_token"):
            raise QuantizeError("this tokenizer appends an end token, which llama.cpp's protocol rejects")
        if marked.special_tokens_mask[:1] == [1]:
            return int(marked.ids[0])
        token = spelling(self.settings.get("bos_token"))
        return self._tokenizer.token_to_id(token) if (forced or self.settings.get("add_bos_token")) and token else None

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size(with_added_tokens=False))

    def ids(self, text: str, has_special_tokens: bool = False) -> list[int]:
        self._tokenizer.encode_special_tokens = not has_special_tokens  # that is, as ordinary text
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids if self.bos is None or (has_special_tokens and ids[:1] == [self.bos]) else [self.bos, *ids]

    def chunks(self, ids: list[int], context: int) -> Tensor:
        """The remainder is dropped, and BOS replaces each chunk's first token."""
        chunks = torch.tensor(ids[: len(ids) // context * context], dtype=torch.long).view(-1, context)
        if self.bos is not None:
            chunks[:, 0] = self.bos
        return chunks


def _leading_ids(tokenizer: Tokenizer, corpus: Corpus, wanted: int | None) -> list[int]:
    """At least so many, or all. Tokenizing takes over 100 bytes for each character, so it stops early if it can."""
    read = []
    for block in blocks(corpus.pieces, _BLOCK):
        read.append(block)
        if wanted and len(read).bit_count() == 1:  # Each try is twice as long as the last.
            ids = tokenizer.ids("".join(read), corpus.has_special_tokens)
            if len(ids) > wanted + _SPARE_TOKENS:  # The cut changes the last few.
                return ids
    return tokenizer.ids("".join(read), corpus.has_special_tokens)


def text_chunks(store: Store, text: str | Path | None, context: int, count: int | None) -> Tensor:
    if context < 4 or (count is not None and count < 1):
        raise QuantizeError("--context must be at least 4, and --chunks at least 1")
    tokenizer = Tokenizer(store)
    with io.BufferedReader(io.BytesIO(fetch_wikitext())) if text is None else Path(text).open("rb") as file:
        corpus = read_corpus(file, str(text), tokenizer.template)
        ids = _leading_ids(tokenizer, corpus, count and max(count, 2) * context)
    if len(ids) < 2 * context:
        raise QuantizeError(
            f"{text} has {len(ids)} tokens, and a context of {context} needs at least {2 * context}; "
            "pass a longer text or a smaller --context"
        )
    return tokenizer.chunks(ids, context)[:count]
