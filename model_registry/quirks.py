"""What MLX, llama.cpp, transformers, vLLM and SGLang do differently for particular models."""

from typing import Any

from .classifier import Target

# For Qwen3.5, MLX turns these convolutions and adds 1 to these norms. It tells by the former, and so do we.
MLX_TURNED = "linear_attn.conv1d.weight"
MLX_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")

# Model types that transformers has only as the text model of another class.
TRANSFORMERS_WRAPPERS = {"step3p5": "Step3p7ForConditionalGeneration"}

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
