"""Runs a checkpoint in transformers, with one layer in memory at a time."""

from .corpus import blocks, read_corpus
from .runner import LayerCall, LoadedLayer, Runner, choose_dtype, in_batches, replaced_forward
from .skeleton import Skeleton
from .text import WIKITEXT_SHA256, Tokenizer, has_tokenizer, text_chunks
from .unusual import InputRouted, WeightProducts
