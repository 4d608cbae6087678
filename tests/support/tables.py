"""Full-size checkpoints that take no disk: real headers over sparse files."""

import json
import math
from pathlib import Path

from model_registry.patterns import expand
from quantizer.checkpoint.header import DTYPES

TABLES = Path(__file__).parents[1] / "data" / "tables"
NAMES = sorted(path.stem for path in TABLES.glob("*.txt"))
_PER_SHARD = 4000


def read_table(name):
    _, settings, *rows = (TABLES / f"{name}.txt").read_text().splitlines()
    config = {key: int(value) if value.isdigit() else value for key, value in (s.split("=") for s in settings.split())}
    tensors = {
        tensor: (dtype, [int(length) for length in shape.split("x")])
        for pattern, dtype, shape in map(str.split, rows)
        for tensor in expand([pattern])
    }
    return tensors, config


def write_sparse(folder, tensors, config):
    folder.mkdir(parents=True)
    names, where = list(tensors), {}
    for number, first in enumerate(range(0, len(names), _PER_SHARD)):
        header, end, file = {}, 0, f"model-{number:05}.safetensors"
        for name in names[first : first + _PER_SHARD]:
            dtype, shape = tensors[name]
            start, end, where[name] = end, end + math.prod(shape) * DTYPES[dtype].itemsize, file
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def full_size(folder, name, **settings):
    tensors, config = read_table(name)
    return write_sparse(folder / name, tensors, config | settings)


# The rest of two releases' sizes, with which vLLM builds them.
SIZES = {
    "Qwen3.6-27B": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 64,
            "num_attention_heads": 24,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "vocab_size": 248_320,
            "attn_output_gate": True,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 48,
            "full_attention_interval": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "mamba_ssm_dtype": "float32",
            "max_position_embeddings": 262_144,
        },
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 5120},
    },
    "MiniMax-M2.7": {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "vocab_size": 200_064,
        "head_dim": 128,
        "rotary_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "max_position_embeddings": 196_608,
    },
}
