"""What MLX, llama.cpp, transformers, vLLM and SGLang do differently for particular models."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .classifier import Target
from .config import ModelConfig

Value = TypeVar("Value")

# For Qwen3.5, MLX turns these convolutions and adds 1 to these norms. It tells by the former, and so do we.
MLX_TURNED = "linear_attn.conv1d.weight"
MLX_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")

# Model types that transformers has only as the text model of another class.
TRANSFORMERS_WRAPPERS = {"step3p5": "Step3p7ForConditionalGeneration"}

# vLLM reads DeepSeek V4.1's n-gram tables only in their own FP8, so codes and scales are copied as plain tensors.
KEPT_ENCODED = ".engram.embed"

AUDIO = re.compile(r"audio|speech")  # in the names of a tower's tensors

# Model types whose language model both vLLM and transformers load from the whole model's tensor names.
_TEXT_CLASSES = {
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
}

# In a derived family, by model type: the matrices below a layer that only a glob selects, and why.
_KEPT = {
    "(?!minicpm3).*": ((r"kv_b_proj", "vLLM keeps a 16-bit copy of it"),),  # MiniCPM3's is a plain linear layer.
    ".*": ((r"indexer|compressor", "vLLM reads it unquantized"),),
}

UNNAMED = "unnamed"  # What the plug-in calls a module that vLLM builds without a name.
_WITH_PLUGIN: dict[str, Any] = {"quantize": "with_plugin"}
# In a derived family, by model type: the keys that a rule gets because of how vLLM builds or loads its matrix.
_AMENDED: dict[str, tuple[tuple[str, dict[str, Any]], ...]] = {
    "falcon|bloom|llama4": ((r"query_key_value|[qkv]_proj", _WITH_PLUGIN | {"reordered": True}),),
    "falcon_h1": ((r"^mamba\.", _WITH_PLUGIN),),  # It has another layer's number: see `usual_name`.
    "gemma3n": ((r"^laurel\.", _WITH_PLUGIN),),  # It is narrower than stock kernels' tiles.
    "minicpm3": ((r"q_a_proj", _WITH_PLUGIN | {"server": [f"self_attn.{UNNAMED}"]}),),
    "param2moe": ((r"attention\.dense", {"server": ["self_attn.o_proj"]}),),
}


class Unserved(NamedTuple):
    """Matrices that their family quantizes by role, although vLLM cannot always load them so."""

    glob: str
    reason: str
    in_plugin_layout: bool  # The standard layouts always have the fault.


UNSERVED = {
    "glm5_next": Unserved("*.self_attn.*", "vLLM builds this model's attention unquantized", True),
    "qwen4_exp": Unserved(
        "*.self_attn.[qkv]_proj", "on NVIDIA cards, stock vLLM fuses q, k and v with the unquantized index", False
    ),
}

# What precedes a layer's number in vLLM, where neither the checkpoint nor transformers spells it so.
VLLM_STACKS = {"exaone": ("model.h",)}

# transformers multiplies by these modules' weights without calling them.
USED_BY_WEIGHT = ("dt_proj",)

# Model types whose head vLLM builds with the quantization config.
_QUANTIZED_HEADS = (
    "llama|mistral|mixtral|qwen2|qwen3(_5)?(_moe)?(_text)?|phi3|gemma[34](_text)?|granite.*|deepseek_v(2|3|32)|"
    "glm4_moe(_lite)?|glm_moe_dsa|kimi_k3|minimax_m[23]|nemotron_h|lfm2|exaone4|apertus"
)

# SGLang's name for an MTP layer that the checkpoint numbers after the others.
SGLANG_DRAFT = "model.decoder"
_SGLANG_RENAMES_SCALES = ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2", "kimi_k25", "kimi_k3")

_LLAMA_CPP_ENDINGS = {"routed_expert": "_exps", "shared_expert": "_shexp", "dense_mlp": ""}
# Attention whose name says more than its part, by the last word of the checkpoint's name.
_LLAMA_CPP_ATTENTION = {
    "q_a_proj": ("attn_q_a",),
    "q_b_proj": ("attn_q_b",),
    "kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    "kv_b_proj": ("attn_kv_b",),
    "in_proj_qkv": ("attn_qkv",),
    "in_proj_z": ("attn_gate",),
    "out_proj": (),  # llama.cpp reorders the value heads that feed it.
}


def llama_cpp_names(target: Target) -> list[str]:
    """The names under which llama.cpp may hold a matrix."""
    part, place = target.rule.part, target.place
    names: tuple[str, ...] = ("attn_output",) if part == "o" else (f"attn_{part}", "attn_qkv") if part else ()
    if (ending := _LLAMA_CPP_ENDINGS.get(target.rule.role)) is None:
        names = _LLAMA_CPP_ATTENTION.get(place.rest.rpartition(".")[2], names)
    else:
        names = (f"ffn_{part}{ending}", *([f"ffn_gate_up{ending}"] if part != "down" else []))
    return [f"blk.{place.layer}.{name}.weight" for name in names] if place.stack == "layers" else []


def sglang_finds_quark_block_scales(model_type: object, target: Target) -> bool:
    """SGLang holds them as `weight_scale_inv`. Few of its loaders rename Quark's `weight_scale`; most drop it."""
    return model_type in _SGLANG_RENAMES_SCALES and target.rule.role == "attention"


def padded_rows(module: str) -> int:
    """The most rows that vLLM adds to a fused matrix, and clears in its `weight`. Only Kimi K3 has any."""
    return 15 if module.endswith("in_proj_qkvgfab") else 0


def unpadded_expert_width(config: Any, width: int) -> int:
    """With many ranks, vLLM widens Kimi K3's experts for its own kernels. Ours need no padding."""
    return int(config.moe_intermediate_size) if config.model_type == "kimi_linear" else width


def _look_up(table: Mapping[str, Sequence[tuple[str, Value]]], model_type: str, rest: str) -> Value | None:
    rules = (rule for types, own in table.items() if re.fullmatch(types, model_type) for rule in own)
    return next((value for pattern, value in rules if re.search(pattern, rest)), None)


def why_not_quantized(model_type: str, rest: str) -> str | None:
    return _look_up(_KEPT, model_type, rest)


def amendments(model_type: str, rest: str) -> dict[str, Any]:
    return _look_up(_AMENDED, model_type, rest) or {}


def is_reordered(model_type: str, module: str) -> bool:
    """By vLLM's name for the module."""
    return "vision" not in module and "reordered" in amendments(model_type.removesuffix("_text"), module)


def usual_name(config: Any, module: str) -> str:
    """vLLM numbers Falcon-H1's Mamba blocks after the last layer."""
    if config.model_type == "falcon_h1" and (place := re.fullmatch(r"model\.(\d+)\.mixer\.(.+)", module)):
        return f"model.layers.{int(place[1]) - config.num_hidden_layers}.mamba.{place[2]}"
    return module


def is_tower(name: str, target: Target) -> bool:
    return target.role == "vision" or (target.place.stack is None and bool(AUDIO.search(name)))


def text_only_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """None where the config must stay, and vLLM needs --language-model-only."""
    if (kind := _TEXT_CLASSES.get(str(config.get("model_type")))) is None or "text_config" not in config:
        return None
    shared = {key: config[key] for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in config}
    return config["text_config"] | shared | {"architectures": [kind], "model_type": f"{config['model_type']}_text"}


def is_draft_table(target: Target) -> bool:
    """An MTP layer's own embedding or head."""
    return target.role == "mtp" and target.place.rest.endswith(
        ("embed_tokens", "shared_head.head", "shared_head.output")
    )


def needs_bos(config: ModelConfig) -> bool:
    """llama.cpp gives Gemma 4 one, whatever its tokenizer's files say."""
    return config.model_type.startswith("gemma4")


def stock_vllm_quantizes_head(config: ModelConfig) -> bool:
    return bool(re.fullmatch(_QUANTIZED_HEADS, config.model_type))
