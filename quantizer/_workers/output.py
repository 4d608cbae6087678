"""Writes to one shard, with their checksums."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._crc import crc32
from .._files import OpenFiles, transfer
from .._plan.tasks import Convert, Slot, Task

Part = tuple[Slot, int, np.ndarray]  # Bytes, and where in a slot they go.


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().contiguous().view(torch.uint8).numpy()


def parts_of_rows(task: Convert, start: int, tensors: Mapping[str, np.ndarray]) -> Iterator[Part]:
    """A scheme's tensors for the rows from `start`. What serves the whole matrix goes with its first rows."""
    assert task.scheme is not None
    for suffix, spec in task.scheme._tensors(task.matrix.rows, task.matrix.columns).items():
        slot = task.slots[suffix]
        if start == 0:
            yield slot, 0, tensors[suffix]
        elif spec.row_span:
            yield slot, start // spec.row_span * (slot.nbytes // slot.shape[0]), tensors[suffix]


class Output:
    """The writes to one tensor must follow each other without a gap, so that one checksum covers them."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self._path, self._descriptor = path, files.get(path, os.O_WRONLY)
        self._spans: dict[Slot, tuple[int, int, int]] = {}

    def write(self, *parts: Part) -> None:
        buffers = [(slot.offset + position, content.data) for slot, position, content in parts]
        for (slot, _, _), (offset, data) in zip(parts, buffers, strict=True):
            start, length, checksum = self._spans.get(slot, (offset, 0, 0))
            self._spans[slot] = (start, length + len(data), crc32(data, checksum))
        try:
            transfer(os.pwritev, self._descriptor, buffers)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def spans(self, task: Task) -> list[tuple[int, int, int]]:
        return sorted(self._spans[slot] for slot in task.slots.values() if slot in self._spans)
