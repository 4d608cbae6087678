"""Tiny random models from transformers' own classes, in the layouts of their Hub releases."""

import re

import torch

from .checkpoints import config_of, in_fp8, load, write

TEXT = {
    "vocab_size": 256,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
SETTINGS = {
    "LlamaForCausalLM": TEXT | {"intermediate_size": 512, "tie_word_embeddings": True, "attention_bias": True},
    "Qwen3ForCausalLM": TEXT | {"intermediate_size": 512},
    "Qwen3MoeForCausalLM": TEXT
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "intermediate_size": 512}
    | {"num_hidden_layers": 3, "mlp_only_layers": [0]},
    "Gemma4ForCausalLM": TEXT
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192}
    | {"intermediate_size": 256, "global_head_dim": 128, "hidden_size_per_layer_input": 0},
    "MixtralForCausalLM": TEXT | ROUTED,
    "GraniteMoeForCausalLM": TEXT | ROUTED | {"head_dim": 64, "logits_scaling": 2.0, "attention_multiplier": 0.1},
    "MiniMaxM2ForCausalLM": TEXT | ROUTED | {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 128},
}


def saved(folder, architecture, **settings):
    """Tensors and config, as `save_pretrained` writes them."""
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**SETTINGS.get(architecture, {}) | settings))
    with torch.no_grad():
        for name, value in model.named_parameters():
            if value.ndim == 1 and "A_log" not in name:
                value += 0.1 * torch.randn_like(value)
            elif value.ndim > 1:
                value.normal_(0, 0.04)
    model.bfloat16().save_pretrained(folder)
    tensors, config = load(folder), config_of(folder)
    for path in folder.iterdir():
        path.unlink()
    return tensors, config


def tiny(folder, architecture, fp8=False, **settings):
    tensors, config = saved(folder, architecture, **settings)
    return write(folder, *(in_fp8(tensors, config) if fp8 else (tensors, config)))


def with_tokenizer(folder, bos=False):
    """One token for each byte."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("bos $A", special_tokens=[("bos", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def in_transformers(folder):
    """Stock transformers' model of a plain checkpoint, in float32."""
    import transformers

    config, options = config_of(folder), {"dtype": torch.float32, "output_loading_info": True}
    if config["model_type"] == "step3p5":  # It has a class for Step-3.7 only, which adds a vision tower.
        vision = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 1, "image_size": 56}
        options["config"] = transformers.Step3p7Config(text_config=config, vision_config=vision)
    architecture = "Step3p7ForConditionalGeneration" if "config" in options else config["architectures"][0]
    model, report = getattr(transformers, architecture).from_pretrained(folder, **options)
    assert not [key for key in report["missing_keys"] if not re.search("vision|projector", key)]
    return model
