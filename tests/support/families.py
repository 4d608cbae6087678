"""A tiny checkpoint of each family, made by shrinking its release's tensor table: the same names and formats."""

import re
from functools import partial

import torch

from model_registry.patterns import expand
from quantizer.checkpoint.header import DTYPES

from . import sources
from .checkpoints import write
from .family_configs import EXPERTS, FAMILIES
from .tables import TABLES


def _names(pattern, layers):
    """Of the kept layers and experts; a vision tower keeps one layer."""
    pattern = re.sub(r"experts\.\{[^}]*\}", f"experts.{{0-{EXPERTS - 1}}}", pattern)
    kept = (0,) if re.search(r"vis(ion|ual)", pattern) else (0, 1, 2) if pattern.startswith("mtp") else layers
    for name in expand([pattern]):
        layer = re.search(r"(?:layers|blocks|mtp)\.(\d+)\.", name)
        if layer is None:
            yield name
        elif int(layer[1]) in kept:
            yield f"{name[: layer.start(1)]}{kept.index(int(layer[1]))}{name[layer.end(1) :]}"


def _source_format(name, dtype, table):
    """How to write it, the name's ending that this replaces, and how many weights a stored element holds."""
    if name.endswith("_blocks"):
        return sources.gpt_oss_fp4, "_blocks", 2
    if name.endswith(".weight_packed"):
        return (sources.int4, ".weight_packed", 8) if dtype == "I32" else (sources.mxfp4, ".weight_packed", 2)
    if dtype == "I8":
        return sources.deepseek_fp4, ".weight", 2
    if dtype == "F8_E4M3":
        scale = table.get(f"{name}_scale_inv", [None])[0]
        return (
            {None: sources.deepseek_fp8, "U8": sources.mxfp8}.get(scale)
            or partial(sources.fp8, scale_dtype=DTYPES[scale]),
            ".weight",
            1,
        )
    return None, "", 1


def shrunk(family):
    """Tensors and config."""
    torch.manual_seed(0)
    tiny, tensors = FAMILIES[family], {}
    rows = map(str.split, (TABLES / f"{tiny.table}.txt").read_text().splitlines()[2:])
    table = {
        name: (dtype, list(map(int, shape.split("x"))))
        for pattern, dtype, shape in rows
        for name in _names(pattern, tiny.layers)
    }
    for name, (dtype, shape) in table.items():
        if re.search(r"weight_(scale|scale_inv|shape)$|\.scale$|_scales$", name):
            continue
        encode, ending, per_element = _source_format(name, dtype, table)
        shape = [*shape[:2], shape[2] * shape[3]] if ending == "_blocks" else shape
        shape = [tiny.sizes.get(length, length) for length in (*shape[:-1], shape[-1] * per_element)]
        if re.search(r"\.gate\.(weight|bias)$|e_score|experts\.\w+_proj$", name):
            shape[0] = EXPERTS
        shape = [8] if name.endswith("attn_sink") else shape
        gain = re.search(r"norm\w*\.weight$|layer_scalar", name) and not re.search("m3|step|qwen3_5", family)
        value = torch.rand(shape).argsort(-1) if dtype == "I64" else torch.randn(shape) * 0.04 + bool(gain)
        own = encode(value) if encode else {"": value.to(DTYPES[dtype])}
        tensors |= {name.removesuffix(ending) + key: part for key, part in own.items()}
    return tensors, tiny.config


def tiny_release(folder, family):
    return write(folder / family, *shrunk(family), shards=2)
