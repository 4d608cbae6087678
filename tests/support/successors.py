"""Tiny checkpoints of models that have no public listing: their forerunner's, changed as vLLM's loader asks."""

import re

import torch

from . import sources
from .families import shrunk
from .family_configs import settings


def _drawn(prefix, **shapes):
    return {f"{prefix}{name}.weight": (torch.randn(shape) * 0.04).bfloat16() for name, shape in shapes.items()}


def step5():
    """Layers 0 and 2 have sparse attention."""
    tensors, config = shrunk("step3")
    for layer in (0, 2):
        own = f"model.layers.{layer}.self_attn."
        tensors |= _drawn(own, q_proj=(6144, 256), k_proj=(384, 256), v_proj=(384, 256), o_proj=(256, 6144))
        tensors |= _drawn(own, g_proj=(32, 256), q_norm=192, k_norm=192)
        tensors |= _drawn(f"{own}sparse_indexer_", q=(1024, 256), k=(256, 256), z=(256, 256), w=(4, 256))
        tensors |= _drawn(f"{own}sparse_indexer_", q_norm=256, k_norm=256)
        tensors |= {f"{own}sparse_indexer_k_norm.bias": torch.zeros(256).bfloat16(), f"{own}ssmax_s": torch.ones(32)}
    return tensors, config | settings(
        "model_type=step5 num_attention_heads=32 head_dim=192",
        architectures=["Step5ForCausalLM"],
        sparse_config={"sparse_indexer_num_heads": 4, "index_tp_size": 2},
    )


def deepseek_v41():
    """Layer 1 has an n-gram table, and the compressed cache and index that layer 2 shares."""
    older, config = shrunk("deepseek_v4")
    tensors = {name: t for name, t in older.items() if not re.search(r"hc_head|tid2eid|compressor|indexer", name)}
    tensors["layers.0.ffn.gate.bias"] = older["layers.1.ffn.gate.bias"]
    tensors |= _drawn("layers.1.attn.compressor.", wkv=(512, 512), wgate=(512, 512), norm=512)
    tensors |= _drawn("layers.1.attn.indexer.", wq_b=(8192, 1024), weights_proj=(64, 512), wk=(128, 512), k_norm=128)
    for name, shape, block in (("embed", (128, 64), (1, 32)), ("wkv", (2560, 256), (32, 32))):
        codes, exponents = sources.exponent_fp8(torch.randn(shape), *block)
        own = f"layers.1.engram.{name}"
        tensors |= {f"{own}.weight": codes, f"{own}.scale": exponents.view(torch.float8_e8m0fnu)}
    tensors |= {f"layers.1.engram.{name}_weight": torch.ones(4, 512).bfloat16() for name in "qk"}
    tower = {"vision.patch_embed.proj": (64, 588), "aligner.w1": (512, 576), "aligner.w2": (512, 512)}
    tensors |= _drawn("", **tower) | _drawn("vision.", norm=64)
    tensors |= {f"{name}.bias": torch.zeros(rows).bfloat16() for name, (rows, _) in tower.items()}
    tensors |= {f"image_{name}": torch.randn(512) for name in ("start", "end", "newline")}
    outer = {key: config[key] for key in ("dtype", "quantization_config")}
    text = {key: value for key, value in config.items() if key not in (*outer, "architectures")} | settings(
        "model_type=deepseek_v41_text num_nextn_predict_layers=3 num_hash_layers=0 "
        "engram_max_ngram_size=3 engram_n_heads=2 engram_head_dim=64 "
        "engram_vocab_size=16 engram_compressed_vocab_size=104 engram_pad_token_id=0",
        compress_ratios=[0, 2, 2, 0, 0, 0],
        **{f"{kind}_layer_ids": [1] for kind in ("engram", "kv_source", "index_source")},
        engram_num_embeddings=[128],
    )
    return tensors, outer | settings(
        "model_type=deepseek_v41",
        architectures=["DeepseekV41ForCausalLM"],
        text_config=text,
        vision_config={"hidden_size": 64},
    )


SUCCESSORS = {"step5": step5, "deepseek_v41": deepseek_v41}
