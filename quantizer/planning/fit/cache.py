"""The KV cache on one card, by each layer's kind of attention."""

from collections import defaultdict
from typing import NamedTuple

from quantizer.core.errors import QuantizeError
from quantizer.model.model import Inventory, Member
from quantizer.model.parallel import kv_heads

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


def cache_bytes(inventory: Inventory, tp: int, workload: Workload) -> int:
    layers: dict[int, list[Member]] = defaultdict(list)
    for group in inventory.groups:
        if group.target.role in ("attention", "linear_attention"):
            layers[group.target.place.layer] += group.members
    if not layers:
        raise QuantizeError("--fit found no attention layers to size the KV cache by; use --target-size")
    return sum(_layer_bytes(inventory, layer, members, tp, workload) for layer, members in layers.items())


def _of_layer(inventory: Inventory, key: str, layer: int) -> object:
    values = inventory.checkpoint.text_config.get(key)
    return values[layer] if isinstance(values, list) and layer < len(values) else None


def _layer_bytes(inventory: Inventory, layer: int, members: list[Member], tp: int, workload: Workload) -> int:
    count, (context, sequences, kv_bytes, batch_tokens) = inventory.checkpoint.count, workload
    if any(target.role == "linear_attention" for _, target in members):
        return sequences * _state_size(inventory) // tp * _STATE_BYTES
    rows = {matrix.name.rpartition(".")[2]: matrix.rows for matrix, _ in members}
    in_flight = _BATCHES_IN_FLIGHT * batch_tokens
    windowed = min(sequences * context, sequences * (count("sliding_window") or context) + in_flight)
    index = (count("index_head_dim") or 0) + _INDEX_SCALE_BYTES if count("index_topk") else 0
    # Latent attention has one head, which every rank holds.
    if "kv_a_proj_with_mqa" in rows:
        return sequences * context * (rows["kv_a_proj_with_mqa"] * kv_bytes + index)
    if "wkv" in rows:
        ratio = _of_layer(inventory, "compress_ratios", layer)
        compressed = sequences * context // ratio if isinstance(ratio, int) and ratio else 0
        pending = windowed * _compressor_outputs(inventory, members[0].target.place.prefix) * _COMPRESSOR_BYTES
        return (windowed + compressed) * rows["wkv"] * kv_bytes + (compressed * index if ratio == 4 else 0) + pending
    keys = next((matrix.rows for matrix, target in members if target.rule.part == "k"), None)
    if keys is None:
        raise QuantizeError(
            f"--fit cannot tell the KV cache of layer {layer}, which has no key matrix; use --target-size"
        )
    kind = _of_layer(inventory, "layer_types", layer)
    heads = (count("num_global_key_value_heads") if kind == "full_attention" else None) or kv_heads(inventory) or tp
    width = 2 * keys // min(tp, heads) + rows.get("index_k_proj", 0)
    sliding = kind == "sliding_attention" if kind else inventory.checkpoint.text_config.get("use_sliding_window", True)
    return (windowed if sliding else sequences * context) * width * kv_bytes


def _compressor_outputs(inventory: Inventory, layer_prefix: str) -> int:
    names = (f"{layer_prefix}attn.{owner}compressor.wkv.weight" for owner in ("", "indexer."))
    return sum(tensor.shape[0] for tensor in filter(None, map(inventory.checkpoint.tensors.get, names)))


def _state_size(inventory: Inventory) -> int:
    """A linear-attention layer keeps a matrix for each head, however long the context."""
    count, nested = inventory.checkpoint.count, inventory.checkpoint.text_config.get("linear_attn_config")
    if isinstance(nested, dict):
        return int(nested.get("num_heads", 0) * nested.get("head_dim", 0) ** 2)
    heads, key, value = (count(f"linear_{name}") or 0 for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    return heads * key * value
