"""Reads back what finished units have written."""

from pathlib import Path

import torch
from torch import Tensor

from quantizer.checkpoint import DTYPE_NAMES, Reader, Stored

from .units import Unit


def written_weights(unit: Unit, folder: Path, device: torch.device) -> Tensor:
    """float32 [N, K]: the whole of the unit's matrix, as the output has it."""
    reader, file = Reader({unit.output_file: folder / unit.output_file}), unit.output_file
    specs = unit.scheme.tensors(unit.matrix.rows, unit.matrix.columns)
    stored = [
        Stored(name=suffix, dtype=DTYPE_NAMES[spec.dtype], shape=spec.shape, file=file, offset=unit.offsets[suffix])
        for suffix, spec in specs.items()
    ]
    tensors = zip(specs, reader.hosts(stored), strict=True)
    return unit.scheme.decode({suffix: tensor.to(device) for suffix, tensor in tensors})
