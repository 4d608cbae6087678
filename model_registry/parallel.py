"""The counts in a config that vLLM must divide among tensor-parallel ranks."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .attention import layer_heads
from .config import ModelConfig

_VOCABULARY_PADDING = 64
# vLLM gives every rank the whole vision tower, always or when its heads do not divide.
_WHOLE_TOWERS = ("gemma3n", "gemma4", "kimi", "muse")
# vLLM refuses these more ranks than experts, even where it cuts every expert.
_AN_EXPERT_A_RANK = ("cohere2", "ernie", "exaone", "hy_v", "laguna", "lfm2", "mimo", "minimax_m", "qwen", "step")
# vLLM builds these models' embedding, or head, only on the pipeline stage that uses it. Others hold it on all.
_ON_ONE_STAGE = {
    "embedding": "llama|mistral|qwen[23]|minimax_m2|deepseek_v(2|3|32)|glm_moe_dsa|glm4_moe",
    "head": "llama|mistral|qwen[23]|minimax_m2|deepseek_v(2|3|32)|glm_moe_dsa|glm4_moe|qwen3_5(_moe)?",
}


class Divided(NamedTuple):
    size: int
    what: str
    replicated: bool = False  # if there are more ranks than this

    def takes(self, tp: int) -> bool:
        return self.size % tp == 0 or (self.replicated and tp % self.size == 0)


def divided_counts(config: ModelConfig, layers: Iterable[int]) -> list[Divided]:
    counts = dict.fromkeys(_counts(config, layers))
    return [Divided(size, what, replicated) for size, what, replicated in counts if size]


def _counts(config: ModelConfig, layers: Iterable[int]) -> Iterator[tuple[int | None, str, bool]]:
    count = config.count
    for heads, kv_heads in (layer_heads(config, layer) for layer in layers):
        yield heads, "attention heads", False
        yield None if count("kv_lora_rank") else kv_heads, "KV heads", True
    yield config.section("sparse_attention_config").count("sparse_num_index_heads"), "index heads", True
    yield count("linear_num_key_heads"), "linear-attention key heads", False
    yield count("linear_num_value_heads"), "linear-attention value heads", False
    yield config.section("linear_attn_config").count("num_heads"), "linear-attention heads", False
    yield count("mamba_n_heads", "mamba_num_heads"), "Mamba heads", False
    yield count("o_groups"), "groups of attention outputs", False
    if vocabulary := count("vocab_size"):
        yield vocabulary + -vocabulary % _VOCABULARY_PADDING, "rows of padded vocabulary", False
    if config.model_type.startswith("deepseek_v4"):
        yield config.experts, "experts", False
    if config.model_type == "gpt_oss":
        yield count("intermediate_size"), "features in each expert", False
    if not config.model_type.startswith(_WHOLE_TOWERS):
        tower = config.section("vision_config")
        yield tower.count("num_heads", "num_attention_heads", "heads"), "vision heads", False
        yield tower.count("intermediate_size"), "features in the vision MLP", False


def needs_an_expert_a_rank(config: ModelConfig) -> bool:
    return config.model_type.startswith(_AN_EXPERT_A_RANK)


def can_be_pipelined(config: ModelConfig) -> bool:
    """Not if a layer reads another's KV cache."""
    return not (config.count("num_kv_shared_layers") or config.model_type == "deepseek_v41")


def stage_holds(config: ModelConfig, table: str, first: bool, last: bool) -> bool:
    return (last if table == "head" else first) or not re.fullmatch(_ON_ONE_STAGE[table], config.model_type)
