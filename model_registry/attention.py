"""Each layer's window and heads, as transformers resolves a config and vLLM then builds the layer."""

from collections.abc import Callable

from .config import ModelConfig

_SLIDING, _CHUNKED, _FULL = "sliding_attention", "chunked_attention", "full_attention"
# vLLM gives these a window only if every layer has it.
_ONE_WINDOW = ("qwen2", "qwen3", "mixtral", "minimax_m2")

_Pattern = Callable[[ModelConfig, int], object]  # whether a layer is local, or None


def _full_every(period: int, key: str = "") -> _Pattern:
    return lambda config, layer: (layer + 1) % (config.count(key) or period)


def _all_local(config: ModelConfig, layer: int) -> object:
    period = config.count("sliding_window_pattern")
    return not period or (layer + 1) % period


def _has_rope(config: ModelConfig, layer: int) -> object:
    listed = config.of_layer("no_rope_layers", layer)  # Despite its name, 1 stands for RoPE.
    return _full_every(4, "no_rope_layer_interval")(config, layer) if listed is None else listed


# What a config without `layer_types` means, by model type.
_PATTERNS: dict[str, _Pattern] = {
    model_type: pattern
    for model_types, pattern in {
        "llama mistral ministral mixtral phi3 phimoe qwen3_moe starcoder2": _all_local,
        "gemma2 gpt_oss vaultgemma": _full_every(2),
        "gemma3": _full_every(6, "sliding_window_pattern"),
        "gemma3n": _full_every(5),
        "gemma4 gemma4_unified": _full_every(6),
        "cohere2 exaone4 exaone_moe": _full_every(4, "sliding_window_pattern"),
        "olmo3": _full_every(4),
        "afmoe": _full_every(4, "global_attn_every_n_layers"),
        "cwm granite_swa granitemoe_swa": lambda _, layer: layer % 4,
        "qwen2 qwen2_vl qwen2_5_vl qwen3": lambda config, _: config.text.get("max_window_layers") == 0,
        "qwen2_moe": lambda *_: False,
        "mimo_v2 mimo_v2_flash": lambda config, layer: config.of_layer("hybrid_layer_pattern", layer),
        "llama4": _has_rope,
        "smollm3": lambda config, layer: not _has_rope(config, layer),
    }.items()
    for model_type in model_types.split()
}


def layer_type(config: ModelConfig, layer: int) -> object:
    """An entry of `layer_types`, or None if the config does not tell."""
    model_type, listed = config.model_type, config.of_layer("layer_types", layer)
    if model_type.startswith("gemma4") and layer + 1 == config.layers:
        return _FULL
    if listed and model_type != "gpt_oss":  # vLLM alternates its layers, whatever the list says.
        mixed = any(other != listed for other in config.text["layer_types"])
        return _FULL if mixed and listed == _SLIDING and model_type.startswith(_ONE_WINDOW) else listed
    local = _PATTERNS[model_type](config, layer) if model_type in _PATTERNS else None
    if local is None:
        return None
    return (_CHUNKED if model_type == "llama4" else _SLIDING) if local else _FULL


def _stated_window(config: ModelConfig) -> int | None:
    off = config.text.get("use_sliding_window") is False
    return None if off else config.count("sliding_window_size", "sliding_window")


def window(config: ModelConfig, layer: int) -> int | None:
    """How many tokens a layer keeps. None stands for all, which is also the answer in doubt."""
    kind = layer_type(config, layer)
    if kind == _CHUNKED:
        return config.count("attention_chunk_size") if config.model_type == "llama4" else None
    if kind != _SLIDING:
        return None
    own = config.of_layer("sliding_windows", layer)
    return own or None if isinstance(own, int) else _stated_window(config)


def window_is_unclear(config: ModelConfig, layer: int) -> bool:
    """Whether `window` may have given all tokens to a layer that keeps fewer."""
    kind, listed = layer_type(config, layer), config.of_layer("layer_types", layer)
    if window(config, layer) or kind == _FULL or config.text.get("use_sliding_window") is False:
        return False
    if listed:
        return any(word in str(listed) for word in ("sliding", "chunked", "window"))
    return any(value for key, value in config.text.items() if "sliding_window" in key or key == "attention_chunk_size")


def shares_cache(config: ModelConfig, layer: int) -> bool:
    """Gemma's last layers may read the keys and values of earlier ones."""
    shared = config.count("num_kv_shared_layers") if config.model_type.startswith("gemma") else None
    return bool(shared and config.layers and layer >= config.layers - shared)


def layer_heads(config: ModelConfig, layer: int) -> tuple[int | None, int | None]:
    """The query heads and the KV heads."""
    heads, kv_heads, kind = config.heads, config.kv_heads, layer_type(config, layer)
    if kind == _FULL and config.text.get("attention_k_eq_v") is not False:
        kv_heads = config.count("num_global_key_value_heads") or kv_heads
    if kind == _SLIDING:
        own = config.section("attention_other_setting").heads
        heads = own or config.count("num_sliding_attention_heads", "swa_num_attention_heads") or heads
        kv_heads = config.count("swa_num_key_value_heads") or kv_heads
    if isinstance(listed := config.of_layer("num_attention_heads_per_layer", layer), int):
        heads = listed
    overrides = config.section("per_layer_config")
    for key in overrides.text:
        if key.lstrip("0") == str(layer).lstrip("0"):  # transformers pads the numbers with zeros.
            heads, kv_heads = overrides.section(key).heads or heads, overrides.section(key).kv_heads or kv_heads
    return heads, kv_heads or heads
