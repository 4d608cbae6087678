"""Runs a checkpoint in transformers, with one layer in memory at a time."""

from .runner import LayerCall, Runner, choose_dtype, replaced_forward
from .skeleton import Skeleton
from .text import WIKITEXT_SHA256, Tokenizer, clean_text, text_chunks
