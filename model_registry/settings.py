"""The settings of config.json that say what the weights are, as opposed to how a user wants them run."""

import re
from collections.abc import Mapping
from typing import Any

_DEFINING = re.compile(
    r"(^|_)(size|dim|depth|width|rank|heads|groups?|experts|layers|bias|act|activation|eps|softcapping|multiplier)$"
    r"|^(model_type|architectures|tie_word_embeddings|layer_types|n_(embd|head|layer|inner)|d_model)$"
    r"|^(first_k_dense_replace|decoder_sparse_step|moe_layer_freq|moe_layers_enum|compress_ratios|attention_k_eq_v)$"
    r"|^(scoring_func|norm_topk_prob|routed_scaling_factor|logits_scaling|partial_rotary_factor|swiglu_limit)$"
)
_FREE = re.compile(r"top_?k|ngram|beam|window|chunk_size|image_size|^ep_size$")
_SECTIONS = ("text_config", "vision_config", "audio_config", "linear_attn_config")
_DEPTH = 2


def defining_settings(config: Mapping[str, Any], depth: int = _DEPTH) -> dict[str, Any]:
    """By dotted name. The context length, RoPE scaling, top-k, dtype and token ids are not among them."""
    found: dict[str, Any] = {}
    for key, value in config.items():
        if key in _SECTIONS and isinstance(value, dict) and depth:
            found |= {f"{key}.{name}": own for name, own in defining_settings(value, depth - 1).items()}
        elif _DEFINING.search(key) and not _FREE.search(key) and value is not None:
            found[key] = value
    return found
