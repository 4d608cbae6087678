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
