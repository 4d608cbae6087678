"""A tiny random checkpoint of any architecture, made by shrinking transformers' default config."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load, save_file
from transformers.models.auto import modeling_auto

_HIDDEN, _HEADS, _VOCABULARY, _MOST_WEIGHTS = 256, 4, 320, 40_000_000
# Each value, with the settings that get it if a config has them. No matrix of an MLP is square.
_VALUES: list[tuple[Any, str]] = [
    (_HIDDEN, "hidden_size n_embd n_embed d_model word_embed_proj_dim"),
    (_HEADS, "num_attention_heads n_head n_heads swa_num_attention_heads linear_num_value_heads linear_num_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads"),
    (2, "linear_num_key_heads num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (2, "index_n_heads o_groups attn_layer_period expert_layer_period full_attention_interval"),
    (64, "head_dim v_head_dim swa_head_dim swa_v_head_dim global_head_dim qk_nope_head_dim index_head_dim kv_channels"),
    (64, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim"),
    (32, "qk_rope_head_dim rotary_dim mamba_chunk_size chunk_size hidden_size_per_layer_input"),
    (16, "mamba_d_state ssm_state_size state_size"),
    (64, "time_step_rank mamba_dt_rank kv_lora_rank"),
    (8, "mamba_n_heads mamba_num_heads n_mamba_heads"),
    (768, "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (768, "block_ff_dim mlp_intermediate_size prefix_dense_intermediate_size"),
    (192, "moe_intermediate_size expert_ffn_hidden_size expert_intermediate_size shared_expert_intermediate_size"),
    (192, "shared_intermediate_size moe_shared_expert_intermediate_size q_lora_rank"),
    (128, "o_lora_rank moe_latent_size"),
    (512, "mamba_d_ssm"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (1, "n_group topk_group n_groups mamba_n_groups num_expert_group first_k_dense_replace num_dense_layers"),
    (1, "attn_layer_offset bos_token_id"),
    (0, "num_nextn_predict_layers num_kv_shared_layers pad_token_id"),
    (2, "eos_token_id"),
    (_VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    (1024, "max_position_embeddings n_positions max_seq_len"),
]
_SETTINGS = {name: value for value, names in _VALUES for name in names.split()}
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_TOWER: dict[str, Any] = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128}
_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "out_hidden_size": _HIDDEN}
_TOWER |= {"num_heads": 2, "deepstack_visual_indexes": [0]}
_KDA = {"num_heads": _HEADS, "head_dim": 64, "short_conv_kernel_size": 4}
_MAMBA_LAYERS = {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2}
# Where a default does not survive shrinking, or lacks what the releases have and vLLM reads.
_OWN: dict[str, dict[str, Any]] = {
    "falcon": {"new_decoder_architecture": True, "ffn_hidden_size": 4 * _HIDDEN},
    "granitemoehybrid": _MAMBA_LAYERS,
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "block_auto_adjust_ff_dim": False}
    | {"conv_dim": _HIDDEN, "block_dim": _HIDDEN},
    "qwen3_vl_moe_text": {"norm_topk_prob": True, "head_dim": 128},
    "glm5_next_text": {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "kimi_linear": {"mla_use_nope": True, "first_k_dense_replace": 1}
    | {"linear_attn_config": {"kda_layers": [1, 2], "full_attn_layers": [3], **_KDA}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"intermediate_size": 512},
    "falcon_mamba": {"intermediate_size": 512},
    "mamba2": {"num_heads": 8},
    "glm4_moe": {"head_dim": 64},
    "llama4_text": {"num_experts_per_tok": 1},
    "llama4_vision_model": {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
    "mistral4": {"qk_nope_head_dim": 32, "head_dim": 64},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64}
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1, 0], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 1e-5}
    | {"swa_num_attention_heads": _HEADS, "swa_num_key_value_heads": 4, "swa_head_dim": 64, "sliding_window_size": 129}
    | {"add_swa_attention_sink_bias": True},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    **{name: {"head_dim": 64, "num_key_value_heads": 2} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "nemotron")},
}
# transformers runs these in another model's classes, and saves that name in place of the one that the releases have.
_RELEASED_AS = {
    "exaone": "ExaoneForCausalLM",
    "param2moe": "Param2MoEForCausalLM",
    "sarvam_moe": "SarvamMoEForCausalLM",
}
# Saving reverses transformers' renamings, and so also renames these tensors, which the releases do not.
_MISNAMED = {
    "kimi_linear": {r"block_sparse_moe(?=\.(gate|up|down)_proj)": "mlp"},
    "hy_v4": {r"(?<!self_attn)\.linear_gate": ".gate_proj", r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre"}
    | {r"hc_pre\.hc_head": "hc_head"},
}


def _model_class(model_type: str) -> Any:
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return getattr(transformers, classes[model_type])


def load_tiny_model(folder: Path) -> Any:
    """In float32, by transformers alone."""
    config = transformers.AutoConfig.from_pretrained(folder)
    return _model_class(config.model_type).from_pretrained(folder, config=config, dtype=torch.float32)


def _as_released(model_type: str, folder: Path) -> None:
    """Undoes what `save_pretrained` does otherwise than the releases, which are what vLLM reads."""
    if name := _RELEASED_AS.get(model_type):
        config = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
    for pattern, name in _MISNAMED.get(model_type, {}).items():
        file = folder / "model.safetensors"
        save_file({re.sub(pattern, name, key): value for key, value in load(file.read_bytes()).items()}, file)


def _shrunk(raw: dict[str, Any]) -> dict[str, Any]:
    """Keeps the first layer of each kind."""
    count = next((raw[key] for key in _LAYER_COUNTS if raw.get(key)), 0)
    by_layer = {key: value for key, value in raw.items() if isinstance(value, list) and len(value) == count > 3}
    kinds = [str([value[layer] for value in by_layer.values()]) for layer in range(count)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})[:4]
    own = raw | {key: [value[layer] for layer in kept] for key, value in by_layer.items()}
    own |= {key: len(kept) for key in _LAYER_COUNTS if key in raw}
    for key in raw.keys() & _SETTINGS.keys():
        if raw[key] or key.endswith("_token_id"):
            own[key] = [_SETTINGS[key]] * len(own[key]) if isinstance(raw[key], list) else _SETTINGS[key]
    if raw.get("kv_lora_rank"):
        own |= {"num_key_value_heads": _HEADS, "head_dim": _SETTINGS["qk_rope_head_dim"]}
        own.pop("qk_head_dim", None)
    own.pop("per_layer_config", None)
    for key, nested in raw.items():
        if key in ("vision_config", "audio_config") and nested:
            tower = {k: v for k, v in _TOWER.items() if k in nested} | _OWN.get(nested.get("model_type", ""), {})
            own[key] = {"deepstack_visual_indexes": []} | nested | tower
        elif key.endswith("_config") and isinstance(nested, dict) and key in own:
            own[key] = _shrunk(nested)
    return own | _OWN.get(raw.get("model_type", ""), {})


def tiny_model(model_type: str, folder: Path, **settings: Any) -> Path:
    """With a tokenizer that has one token for each byte."""
    default = transformers.AutoConfig.for_model(model_type)
    config = type(default).from_dict(_shrunk(default.to_dict()) | settings)
    kind = _model_class(model_type)
    with torch.device("meta"):
        if (weights := kind(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for name, value in model.named_parameters():
            if value.ndim > 1:
                value.normal_(0, 0.04)
            elif "A_log" not in name:
                value += 0.1 * torch.randn_like(value)
        model.eval()(input_ids=torch.arange(3, 9)[None], use_cache=False)  # Not every shrunk config runs.
    model.bfloat16().save_pretrained(folder)
    _as_released(model_type, folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
