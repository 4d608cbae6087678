"""One unit's writes to its shard."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._crc import crc32
from .._files import OpenFiles
from .._plan.tasks import Convert, Slot


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().contiguous().view(torch.uint8).numpy()


class Output:
    """The writes to one tensor must follow each other without a gap, so that one checksum covers them."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self._path, self._descriptor = path, files.get(path, os.O_WRONLY)
        self._spans: dict[Slot, tuple[int, int, int]] = {}

    def write(self, slot: Slot, position: int, content: np.ndarray) -> None:
        offset, data = slot.offset + position, content.data
        start, length, checksum = self._spans.get(slot, (offset, 0, 0))
        self._spans[slot] = (start, length + len(data), crc32(data, checksum))
        try:
            while data:
                count = os.pwrite(self._descriptor, data, offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def write_rows(self, task: Convert, start: int, tensors: Mapping[str, np.ndarray]) -> None:
        """A scheme's tensors for the rows from `start`. What serves the whole matrix goes with its first rows."""
        assert task.scheme is not None
        for suffix, spec in task.scheme._tensors(task.matrix.rows, task.matrix.columns).items():
            slot = task.slots[suffix]
            if spec.row_span or start == 0:
                position = start // (spec.row_span or 1) * (slot.nbytes // slot.shape[0])
                self.write(slot, position, tensors[suffix])

    def spans(self) -> list[tuple[int, int, int]]:
        return sorted(self._spans.values())
