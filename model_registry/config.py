"""A model's config.json, whose settings have different names in different models."""

from collections.abc import Mapping
from typing import Any


class ModelConfig:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        nested = raw.get("text_config")
        self.text = {**raw, **nested} if isinstance(nested, dict) else raw
        self.layers = self.count("num_hidden_layers")
        self.heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", "num_attention_groups")
        self.top_k = self.count("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts")
        self.max_context = self.count("max_position_embeddings")

    def count(self, *keys: str) -> int | None:
        """The first of these settings that is a positive whole number."""
        return next((value for value in map(self.text.get, keys) if type(value) is int and value > 0), None)

    def of_layer(self, key: str, layer: int) -> object:
        values = self.text.get(key)
        return values[layer] if isinstance(values, list) and layer < len(values) else None
