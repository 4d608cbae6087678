"""A model's config.json, whose settings have different names in different models."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

# Defaults of transformers' config classes. A multimodal model's config often leaves them out.
_DEFAULTS: dict[str, dict[str, int]] = {
    **{name: {"sliding_window": 4096} for name in ("cohere2", "exaone4", "gemma2", "ministral", "mistral", "olmo3")},
    **{name: {"use_sliding_window": False} for name in ("qwen2", "qwen3", "qwen3_moe", "smollm3")},
    "gemma3": {"sliding_window": 4096, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262_208},
    "gemma3n": {"sliding_window": 512, "num_kv_shared_layers": 15},
    "gemma4": {"sliding_window": 512},
    "gpt_oss": {"sliding_window": 128},
    "llama": {"num_attention_heads": 32},
    "llama4": {"attention_chunk_size": 8192},
}


class ModelConfig:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        nested = raw.get("text_config")
        self.text = {**raw, **nested} if isinstance(nested, dict) else raw
        self.layers = self.count("num_hidden_layers")
        self.heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", "num_attention_groups")
        self.top_k = self.count("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts")
        self.max_context = self.count("max_position_embeddings")
        self.experts = self.count("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
        self.model_type = str(self.text.get("model_type")).removesuffix("_text")

    @cached_property
    def served(self) -> "ModelConfig":
        """The language model's settings as vLLM sees them: wherever they are nested, and with their defaults."""
        text = {**self.text}
        for key in ("llm_config", "language_config", "thinker_config"):
            text |= self.section(key).text
        text.pop("text_config", None)
        return ModelConfig(_DEFAULTS.get(ModelConfig(text).model_type, {}) | text)

    def section(self, key: str) -> "ModelConfig":
        nested = self.text.get(key)
        return ModelConfig(nested if isinstance(nested, dict) else {})

    def count(self, *keys: str) -> int | None:
        """The first of these settings that is a positive whole number, written as 4, 4.0 or "4"."""
        texts = (str(self.text.get(key)).removesuffix(".0") for key in keys)
        return next((int(text) for text in texts if re.fullmatch(r"[1-9][0-9]{0,17}", text)), None)

    def of_layer(self, key: str, layer: int) -> object:
        values = self.text.get(key)
        return values[layer] if isinstance(values, list) and layer < len(values) else None
