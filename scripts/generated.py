"""Checkpoints with the real names, shapes and formats of models that are too large to fetch."""

import itertools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from quantizer.checkpoint.header import DTYPE_NAMES, Stored
from quantizer.planning.tasks import Shard, copy_of, place
from schemes import get_scheme
from schemes.encoding import Statistics, encode

HIDDEN, INNER, EXPERTS, TOP, HEADS, KV_HEADS, HEAD, VOCABULARY = 3072, 1536, 256, 8, 48, 8, 128, 200064
_VARIANTS = 3


@cache
def _fp8(rows: int, columns: int, variant: int) -> dict[str, Tensor]:
    weights = torch.randn(rows, columns, generator=torch.Generator().manual_seed(variant)) * 0.02
    tensors = encode(get_scheme("fp8_block"), weights, Statistics()).tensors
    return {"weight": tensors["weight"].contiguous(), "weight_scale_inv": tensors["weight_scale"].contiguous()}


def _tensors(layers: int, experts: int, vocabulary: int) -> Iterator[tuple[str, Tensor]]:
    variants = itertools.cycle(range(_VARIANTS))
    table = (torch.randn(1024, HIDDEN) * 0.02).bfloat16().repeat(-(-vocabulary // 1024), 1)[:vocabulary]
    table[:8192] = torch.randn(len(table[:8192]), HIDDEN) * 0.02
    yield from {"model.embed_tokens.weight": table, "lm_head.weight": table}.items()
    yield "model.norm.weight", torch.ones(HIDDEN).bfloat16()
    queries, keys = HEADS * HEAD, KV_HEADS * HEAD
    shapes = {
        "q_proj": (queries, HIDDEN),
        "k_proj": (keys, HIDDEN),
        "v_proj": (keys, HIDDEN),
        "o_proj": (HIDDEN, queries),
    }
    shapes = {f"self_attn.{name}": shape for name, shape in shapes.items()}
    for expert in range(experts):
        own = {"w1": (INNER, HIDDEN), "w2": (HIDDEN, INNER), "w3": (INNER, HIDDEN)}
        shapes |= {f"block_sparse_moe.experts.{expert}.{name}": shape for name, shape in own.items()}
    norms = {
        "input_layernorm": HIDDEN,
        "post_attention_layernorm": HIDDEN,
        "self_attn.q_norm": queries,
        "self_attn.k_norm": keys,
    }
    for prefix in (f"model.layers.{layer}." for layer in range(layers)):
        yield from ((f"{prefix}{name}.weight", (torch.rand(width) + 0.5).bfloat16()) for name, width in norms.items())
        yield f"{prefix}block_sparse_moe.gate.weight", torch.randn(experts, HIDDEN) * 0.02
        yield f"{prefix}block_sparse_moe.e_score_correction_bias", torch.zeros(experts)
        for name, shape in shapes.items():
            yield from ((f"{prefix}{name}.{suffix}", t) for suffix, t in _fp8(*shape, next(variants)).items())


def write_minimax(
    folder: Path, layers: int, experts: int = EXPERTS, vocabulary: int = VOCABULARY, shard_size: int = 2 * 10**9
) -> Path:
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    tensors = dict(_tensors(layers, experts, vocabulary))
    stored = [Stored(name, DTYPE_NAMES[t.dtype], tuple(t.shape), "", 0) for name, t in tensors.items()]
    shards = place(map(copy_of, stored), shard_size)

    def write(shard: Shard) -> None:
        with (folder / shard.file).open("wb") as stream:
            stream.write(shard.header)
            for slot in shard.slots:
                stream.write(tensors[slot.name].view(torch.uint8).numpy().data)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, shards))
    config = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_local_experts": experts,
        "num_experts_per_tok": TOP,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "vocab_size": vocabulary,
        "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_sparse_qwen(folder: Path) -> Path:
    """Qwen3-8B's headers, over files that take no disk."""
    layers, hidden, inner, vocabulary = 36, 4096, 12288, 151936
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layer |= {f"self_attn.{part}_proj": (KV_HEADS * HEAD, hidden) for part in "kv"}
    layer |= {f"mlp.{part}_proj": (inner, hidden) for part in ("gate", "up")}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    folder.mkdir()
    for shard in place(
        [copy_of(Stored(f"{name}.weight", "BF16", shape, "", 0)) for name, shape in shapes.items()], 10**10
    ):
        with (folder / shard.file).open("wb") as stream:
            stream.write(shard.header)
            stream.truncate(shard.size)
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": hidden // HEAD,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD,
        "vocab_size": vocabulary,
        "max_position_embeddings": 40960,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
