"""Reads llama.cpp's importance matrices: GGUF, and the older .dat."""

import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_registry import llama_cpp_names
from quantizer.core import QuantizeError
from quantizer.formats import Measurements
from quantizer.model import Group, Model

from .importance import expert_importance, normalized


class _Entry(NamedTuple):
    sums: Tensor  # flat: one run of columns for each expert
    counts: Tensor | None  # the older format holds means


def read_imatrix(path: Path, model: Model) -> Measurements:
    data = path.read_bytes()
    try:
        entries = _read_gguf(path) if data[:4] == b"GGUF" else _read_dat(data)
    except (IndexError, KeyError, ValueError, struct.error) as error:
        raise QuantizeError(f"{path} is not a whole importance matrix from llama-imatrix ({error})") from error
    matched: dict[str, list[Group]] = defaultdict(list)
    for group in model.groups:
        names = (name for _, target in group.members for name in llama_cpp_names(target))
        if name := next((name for name in names if name in entries), None):
            matched[name].append(group)
    if not matched:
        raise QuantizeError(f"{path} has no entry for any matrix of this model; is it for another one?")
    importance: dict[str, Tensor] = {}
    for name, groups in matched.items():
        (sums, counts), width = entries[name], groups[0].columns
        if len(sums) != len(groups) * width or (counts is not None and len(counts) != len(groups)):
            raise QuantizeError(
                f"{path} is for another model: {name} has {len(sums)} values, not {len(groups) * width}"
            )
        if not bool((sums.isfinite() & (sums >= 0)).all()):
            raise QuantizeError(f"{path} holds values at {name} that are negative or not finite")
        if groups[0].target.expert is None:
            importance |= normalized(groups[0].name, sums)
        else:
            powers = sums.view(-1, width)
            importance |= expert_importance(
                groups, powers, (powers.any(1) * 1024.0 if counts is None else counts).tolist()
            )
    return Measurements(importance)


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
