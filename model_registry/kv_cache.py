"""The KV cache on one card, by each layer's kind of attention."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .classifier import Target
from .config import ModelConfig
from .rules import RegistryError

KV_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "fp8": 1}
_BATCHES_IN_FLIGHT = 2  # vLLM keeps their tokens beyond a sliding window while it reads a prompt.
_STATE_BYTES = 3 * 4  # Two float32 copies, for prefix caching, each padded and with its convolution's state.
_INDEX_SCALE_BYTES = 4
# For each output of DeepSeek V4's compressors: a float32 value and score, and a fifth for the pages' padding.
_COMPRESSOR_BYTES = 10


class Workload(NamedTuple):
    context: int
    sequences: int
    kv_bytes: int
    batch_tokens: int


def layer_cache_bytes(
    config: ModelConfig,
    matrices: Sequence[tuple[Target, int]],
    rows_of: Callable[[str], int],
    tp: int,
    workload: Workload,
) -> int:
    """From one layer's attention matrices and their rows. `rows_of` gives those of any other tensor, or 0."""
    count, place, (context, sequences, kv_bytes, batch_tokens) = config.count, matrices[0][0].place, workload
    if any(target.role == "linear_attention" for target, _ in matrices):
        return sequences * _state_size(config) // tp * _STATE_BYTES
    rows = {target.place.rest.rpartition(".")[2]: features for target, features in matrices}
    in_flight = _BATCHES_IN_FLIGHT * batch_tokens
    windowed = min(sequences * context, sequences * (count("sliding_window") or context) + in_flight)
    index = (count("index_head_dim") or 0) + _INDEX_SCALE_BYTES if count("index_topk") else 0
    # Latent attention has one head, which every rank holds.
    if "kv_a_proj_with_mqa" in rows:
        return sequences * context * (rows["kv_a_proj_with_mqa"] * kv_bytes + index)
    if "wkv" in rows:
        ratio = config.of_layer("compress_ratios", place.layer)
        compressed = sequences * context // ratio if isinstance(ratio, int) and ratio else 0
        compressors = (f"{place.prefix}attn.{owner}compressor.wkv.weight" for owner in ("", "indexer."))
        pending = windowed * sum(map(rows_of, compressors)) * _COMPRESSOR_BYTES
        return (windowed + compressed) * rows["wkv"] * kv_bytes + (compressed * index if ratio == 4 else 0) + pending
    keys = next((features for target, features in matrices if target.rule.part == "k"), None)
    if keys is None:
        raise RegistryError(
            f"--fit cannot tell the KV cache of layer {place.layer}, which has no key matrix; use --target-size"
        )
    kind = config.of_layer("layer_types", place.layer)
    heads = (count("num_global_key_value_heads") if kind == "full_attention" else None) or config.kv_heads or tp
    width = 2 * keys // min(tp, heads) + rows.get("index_k_proj", 0)
    sliding = kind == "sliding_attention" if kind else config.text.get("use_sliding_window", True)
    return (windowed if sliding else sequences * context) * width * kv_bytes


def _state_size(config: ModelConfig) -> int:
    """A linear-attention layer keeps a matrix for each head, however long the context."""
    count, nested = config.count, config.text.get("linear_attn_config")
    if isinstance(nested, dict):
        return int(nested.get("num_heads", 0) * nested.get("head_dim", 0) ** 2)
    heads, key, value = (count(f"linear_{name}") or 0 for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    return heads * key * value
