"""The KV cache on one card, by each layer's kind of attention."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .attention import layer_heads, shares_cache, window, window_is_unclear
from .classifier import Target
from .config import ModelConfig
from .patterns import ranges
from .rules import RegistryError

KV_BYTES = {"auto": 2, "bfloat16": 2, "float16": 2, "fp8": 1}
_STATE_BYTES = 10  # Two float32 copies, for prefix caching, and a quarter for the convolution's state and padding.
_INDEX_SCALE_BYTES = 4
# For each output of DeepSeek V4's compressors: a float32 value and score, and a fifth for the pages' padding.
_COMPRESSOR_BYTES = 10
_SIMILAR_COUNTS = 1.5  # Below this ratio, vLLM pads the rarer kind of layer to the count of the other.


class Workload(NamedTuple):
    context: int
    sequences: int
    kv_bytes: int
    batch_tokens: int
    batches: int = 2  # in flight; vLLM keeps their tokens beyond a sliding window while it reads a prompt

    def tokens(self, window: int | None) -> int:
        """How many a layer holds, over all sequences."""
        in_flight = self.batches * self.batch_tokens
        return min(self.sequences * self.context, self.sequences * (window or self.context) + in_flight)


@dataclass(frozen=True)
class KvCache:
    config: ModelConfig
    # For every layer, its attention matrices with their rows. None may have been recognised.
    layers: Mapping[int, Sequence[tuple[Target, int]]]
    rows_of: Callable[[str], int]  # of any other tensor, or 0

    def nbytes(self, tp: int, workload: Workload) -> int:
        return self.by_stage(tp, workload)(range(max(self.layers, default=0) + 1))

    def by_stage(self, tp: int, workload: Workload) -> Callable[[range], int]:
        """The bytes for a pipeline stage, from its layers."""
        kinds: dict[object, dict[int, int]] = defaultdict(dict)
        for layer, matrices in sorted(self.layers.items()):
            if self._has_state(layer):
                kinds["state"][layer] = workload.sequences * _state_size(self.config) // tp * _STATE_BYTES
            if _attends(matrices) and not shares_cache(self.config, layer):
                kind, size = self._attention(matrices, tp, workload)
                kinds[kind][layer] = size
        if unknown := self._unknown():
            largest = max(kinds.values(), key=lambda sizes: max(sizes.values()), default={0: 0})
            largest |= dict.fromkeys(unknown, max(largest.values()))
        # vLLM deals each kind's layers out to equally large groups, and pads a stage's groups to its largest.
        counts = sorted(map(len, kinds.values())) or [1]
        size = counts[-1] if counts[-1] < counts[0] * _SIMILAR_COUNTS else counts[0]
        groups = [(sizes, -(-len(sizes) // size), max(sizes.values())) for sizes in kinds.values()]

        def nbytes(layers: range) -> int:
            held = [[sizes[layer] for layer in layers if layer in sizes] for sizes, _, _ in groups]
            most = max((-(-len(own) // count) for own, (_, count, _) in zip(held, groups, strict=True)), default=0)
            return sum(sum(own) + (most * n - len(own)) * top for own, (_, n, top) in zip(held, groups, strict=True))

        return nbytes

    @property
    def has_states(self) -> bool:
        return any(map(self._has_state, self.layers))

    def doubts(self) -> list[str]:
        """What `nbytes` could not tell, and how it counts that."""
        keyed = (layer for layer, own in self.layers.items() if any(target.rule.part == "k" for target, _ in own))
        notes = []
        if unclear := sorted(layer for layer in keyed if window_is_unclear(self.config, layer)):
            notes.append(
                f"config.json does not tell the attention window of layers {ranges(unclear)}, so their KV cache is "
                "counted for the whole context, which may be too much"
            )
        if unknown := self._unknown():
            notes.append(
                f"no attention was recognised in layers {ranges(unknown)}, so each is counted like the layer with the "
                "largest KV cache, which may be too much"
            )
        if self.has_states and not _state_size(self.config):
            notes.append("config.json does not tell the size of the linear-attention states, so they are not counted")
        if self.config.model_type == "deepseek_v41":
            notes.append("vLLM's padding of this model's KV cache is not counted, so it may be half as large again")
        return notes

    def _has_state(self, layer: int) -> bool:
        if not (matrices := self.layers[layer]):
            return _state_size(self.config) > 0
        # Falcon-H1 runs Mamba beside the attention.
        return not _attends(matrices) or self.rows_of(f"{matrices[0][0].place.prefix}mamba.A_log") > 0

    def _unknown(self) -> list[int]:
        return sorted(layer for layer, matrices in self.layers.items() if not matrices and not self._has_state(layer))

    def _attention(self, matrices: Sequence[tuple[Target, int]], tp: int, workload: Workload) -> tuple[int | None, int]:
        """The window by which vLLM groups the layer, and its bytes."""
        config, place, kv_bytes, tokens = self.config, matrices[0][0].place, workload.kv_bytes, workload.tokens(None)
        rows = {target.place.rest.rpartition(".")[2]: features for target, features in matrices}
        index = (config.count("index_head_dim") or 0) + _INDEX_SCALE_BYTES if config.count("index_topk") else 0
        # Latent attention has one head, which every rank holds.
        if "kv_a_proj_with_mqa" in rows:
            return None, tokens * (rows["kv_a_proj_with_mqa"] * kv_bytes + index)
        if "wkv" in rows:
            ratio, recent = _compression(config, place.layer), workload.tokens(config.count("sliding_window"))
            owners = ("compressor.wkv", "indexer.compressor.wkv", "indexer.wk")
            own, indexers, index_keys = (self.rows_of(f"{place.prefix}attn.{owner}.weight") for owner in owners)
            compressed = tokens // ratio if ratio and own else 0  # In V4.1, some layers share another's.
            pending = recent * (own + indexers) * _COMPRESSOR_BYTES
            indexed = compressed * index if indexers or index_keys else 0
            return None, (recent + compressed) * rows["wkv"] * kv_bytes + indexed + pending
        parts = {target.rule.part: features for target, features in reversed(matrices)}
        heads, kv_heads = layer_heads(config, place.layer)
        if "k" not in parts and heads and (fused := rows.get("qkv_proj") or rows.get("query_key_value")):
            parts["k"] = fused * (kv_heads or heads) // (heads + 2 * (kv_heads or heads))
        if "k" not in parts:
            raise RegistryError(
                f"--fit cannot tell the KV cache of layer {place.layer}, which has no key matrix; use --target-size"
            )
        ranks, kept = min(tp, kv_heads or tp), window(config, place.layer)
        width = (parts["k"] + parts.get("v", parts["k"])) // ranks + rows.get("index_k_proj", 0)
        return kept, workload.tokens(kept) * width * kv_bytes


def _attends(matrices: Sequence[tuple[Target, int]]) -> bool:
    return bool(matrices) and all(target.role != "linear_attention" for target, _ in matrices)


def _compression(config: ModelConfig, layer: int) -> int | None:
    """DeepSeek lists the ratios. transformers saves a type for each layer, and a ratio for each type."""
    listed, kind = config.of_layer("compress_ratios", layer), str(config.of_layer("layer_types", layer))
    return listed if isinstance(listed, int) else config.section("compress_rates").count(kind)


def _state_size(config: ModelConfig) -> int:
    """The elements that a linear-attention, Mamba or convolution layer keeps, however long the context."""
    spellings = (
        (config.section("linear_attn_config"), "num_heads head_dim head_dim"),
        (config, "linear_num_value_heads linear_key_head_dim linear_value_head_dim"),
        (config, "mamba_d_ssm mamba_d_state"),
        (config, "mamba_expand hidden_size mamba_d_state"),
        (config, "mamba_num_heads mamba_head_dim ssm_state_size"),
        (config, "conv_L_cache hidden_size"),
    )
    sizes = (math.prod(section.count(key) or 0 for key in keys.split()) for section, keys in spellings)
    return next(filter(None, sizes), 0)
