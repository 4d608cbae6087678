"""Reads back what finished units have written."""

from pathlib import Path

import torch
from torch import Tensor

from quantizer.checkpoint import Reader, Stored

from .units import Unit


def written_weights(unit: Unit, folder: Path, device: torch.device) -> Tensor:
    """float32 [N, K]: the whole of the unit's matrix, as the output has it."""
    reader, file = Reader({unit.output_file: folder / unit.output_file}), unit.output_file
    stored = [
        Stored(name=slot.name, dtype=slot.dtype, shape=slot.shape, file=file, offset=unit.offsets[suffix])
        for suffix, slot in unit.task.slots.items()
    ]
    tensors = zip(unit.task.slots, reader.hosts(stored), strict=True)
    return unit.scheme.decode({suffix: tensor.to(device) for suffix, tensor in tensors})
