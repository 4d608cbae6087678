"""Small checkpoints, written and read with the safetensors library."""

import json
import re

import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from quantizer.cli import main

INDEX = "model.safetensors.index.json"


def weight(*shape, dtype=torch.bfloat16):
    return (torch.randn(*shape) * 0.05).to(dtype)


def decoder(layers=2, hidden=128, inner=256, experts=0, vocabulary=64):
    """Tensors and config: Llama's names, or with experts MiniMax-M2's."""
    tensors = {"model.norm.weight": 1 + weight(hidden)}
    tensors |= {f"{name}.weight": weight(vocabulary, hidden) for name in ("model.embed_tokens", "lm_head")}
    for layer in range(layers):
        own = {f"{norm}_layernorm": 1 + 4 * weight(hidden) for norm in ("input", "post_attention")}
        own |= {f"self_attn.{part}_proj": weight(hidden, hidden) for part in "qkvo"}
        blocks = [f"block_sparse_moe.experts.{expert}" for expert in range(experts)] or ["mlp"]
        gate, up, down = ("w1", "w3", "w2") if experts else ("gate_proj", "up_proj", "down_proj")
        for block in blocks:
            own |= {f"{block}.{gate}": weight(inner, hidden), f"{block}.{up}": weight(inner, hidden)}
            own[f"{block}.{down}"] = weight(hidden, inner)
        if experts:
            own["block_sparse_moe.gate"] = weight(experts, hidden, dtype=torch.float32)
        tensors |= {f"model.layers.{layer}.{name}.weight": value for name, value in own.items()}
    config = {
        "model_type": "minimax_m2" if experts else "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": vocabulary,
        "torch_dtype": "bfloat16",
    }
    return tensors, config


def block_fp8(matrix, rows=128, columns=128):
    """Codes and scales, for the last two axes."""
    *lead, height, width = matrix.shape
    padded = torch.nn.functional.pad(matrix.float(), (0, -width % columns, 0, -height % rows))
    blocks = padded.view(*lead, -1, rows, padded.shape[-1] // columns, columns)
    scale = blocks.abs().amax((-3, -1)) / 448
    codes = (blocks / scale[..., :, None, :, None]).view(padded.shape)[..., :height, :width]
    return codes.to(torch.float8_e4m3fn).contiguous(), scale


def from_block_fp8(codes, scale, rows=128, columns=128):
    spread = scale.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return codes.float() * spread[..., : codes.shape[-2], : codes.shape[-1]]


def in_fp8(tensors, config, pattern=r"layers\.\d+\..*(_proj|_mqa|\.w\d)\.weight$"):
    tensors = dict(tensors)
    for name in [name for name in tensors if re.search(pattern, name)]:
        tensors[name], tensors[f"{name}_scale_inv"] = block_fp8(tensors[name])
    entry = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return tensors, config | {"quantization_config": entry}


def write(folder, tensors, config, shards=1):
    """Names are dealt to the shards in turn, so a weight and its scale lie in different ones."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    where = {name: files[number % shards] for number, name in enumerate(sorted(tensors))}
    for file in files:
        save_file(
            {name: tensors[name].contiguous().clone() for name in where if where[name] == file},
            folder / file,
            {"format": "pt"},
        )
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": where}))
    return folder


def load(folder):
    return {name: t.clone() for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def rewrite(folder, change):
    """Edits the tensors of a one-shard output, and keeps its index in step."""
    (shard,) = folder.glob("*.safetensors")
    change(tensors := load(folder))
    save_file(tensors, shard, {"format": "pt"})
    edit_json(folder / INDEX, lambda index: index.update(weight_map=dict.fromkeys(tensors, shard.name)))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def same_bytes(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (a, b)))


def relative_error(found, expected):
    return float((found.double() - expected.double()).square().sum() / expected.double().square().sum())


def cli(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def succeeds(*words):
    result = cli(*words)
    assert result.exit_code == 0, result.output
    return result


def refused(*words):
    """The one line that the command failed with."""
    result = cli(*words)
    assert result.exit_code != 0, result.output
    last = result.stderr.strip().splitlines()[-1]
    assert last.startswith("Error: ") and "Traceback" not in result.output, result.output
    return last


def planned(model, *words):
    return json.loads(succeeds("--model", model, "--dry-run", "--json", *words).stdout)
