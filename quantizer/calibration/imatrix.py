"""Reads llama.cpp's importance matrices: GGUF, and the older .dat."""

import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantizer.core.errors import QuantizeError
from quantizer.core.messages import some
from quantizer.formats.statistics import Measurements
from quantizer.model.model import Group, Inventory

_ENDINGS = {"routed_expert": "_exps", "shared_expert": "_shexp", "dense_mlp": ""}
# Attention whose name says more than its part, by the last word of the checkpoint's name.
_BY_NAME = {
    "q_a_proj": ("attn_q_a",),
    "q_b_proj": ("attn_q_b",),
    "kv_a_proj_with_mqa": ("attn_kv_a_mqa",),
    "kv_b_proj": ("attn_kv_b",),
    "in_proj_qkv": ("attn_qkv",),
    "in_proj_z": ("attn_gate",),
    # llama.cpp reorders the value heads that feed it.
    "out_proj": (),
}


class _Entry(NamedTuple):
    sums: Tensor  # flat: one run of columns for each expert
    counts: Tensor | None  # the older format holds means


def read_imatrix(path: Path, inventory: Inventory) -> Measurements:
    data = path.read_bytes()
    try:
        entries = _read_gguf(path) if data[:4] == b"GGUF" else _read_dat(data)
    except (IndexError, KeyError, ValueError, struct.error) as error:
        raise QuantizeError(f"{path} is not a whole importance matrix from llama-imatrix ({error})") from error
    matched: dict[str, list[Group]] = defaultdict(list)
    for group in inventory.groups:
        if name := next((name for name in _llama_names(group) if name in entries), None):
            matched[name].append(group)
    if not matched:
        raise QuantizeError(f"{path} has no entry for any matrix of this model; is it for another one?")
    measured = Measurements()
    for name, groups in matched.items():
        (sums, counts), width = entries[name], groups[0].members[0].matrix.columns
        if len(sums) != len(groups) * width or (counts is not None and len(counts) != len(groups)):
            raise QuantizeError(
                f"{path} is for another model: {name} has {len(sums)} values, not {len(groups) * width}"
            )
        if not bool((sums.isfinite() & (sums >= 0)).all()):
            raise QuantizeError(f"{path} holds values at {name} that are negative or not finite")
        if groups[0].target.expert is None:
            measured.add(groups[0].name, sums)
        else:
            powers = sums.view(-1, width)
            measured.add_experts(groups, powers, (powers.any(1) * 1024.0 if counts is None else counts).tolist())
    return measured


def unmeasured_note(inventory: Inventory, measured: Measurements) -> list[str]:
    absent = [group.name for group in inventory.groups if group.asked and group.name not in measured.importance]
    return [f"no importance was measured for {some(absent)}, so the default applies there"] if absent else []


def _llama_names(group: Group) -> list[str]:
    names: list[str] = []
    for matrix, target in group.members:
        part, leaf = target.rule.part, matrix.name.rpartition(".")[2]
        if target.rule.role in _ENDINGS:
            ending = _ENDINGS[target.rule.role]
            names += [f"ffn_{part}{ending}", *([f"ffn_gate_up{ending}"] if part != "down" else [])]
        else:
            names += _BY_NAME.get(
                leaf, ("attn_output",) if part == "o" else (f"attn_{part}", "attn_qkv") if part else ()
            )
    place = group.target.place
    return [f"blk.{place.layer}.{name}.weight" for name in names] if place.stack == "layers" else []


def _read_gguf(path: Path) -> dict[str, _Entry]:
    try:
        from gguf import GGUFReader
    except ImportError as error:
        raise QuantizeError("--imatrix needs the gguf package; install nibblewise with its `eval` extra") from error
    tensors = {t.name: t.data for t in GGUFReader(path).tensors if re.search(r"\.(in_sum2|counts)$", t.name)}
    if not tensors:
        raise ValueError("it is a GGUF file of another kind")
    names = {name.rpartition(".")[0] for name in tensors}
    return {name: _Entry(_flat(tensors[f"{name}.in_sum2"]), _flat(tensors[f"{name}.counts"])) for name in names}


def _read_dat(data: bytes) -> dict[str, _Entry]:
    entries, position = {}, 4
    for _ in range(struct.unpack_from("<I", data)[0]):
        (length,) = struct.unpack_from("<I", data, position)
        name, _calls, count = struct.unpack_from(f"<{length}sII", data, position + 4)
        entries[name.decode()] = _Entry(_flat(np.frombuffer(data, "<f4", count, position + 12 + length)), None)
        position += 12 + length + 4 * count
    return entries


def _flat(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32).ravel())
