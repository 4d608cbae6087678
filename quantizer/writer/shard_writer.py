"""Writes to one shard, with their checksums."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantizer.core.crc import crc32, join
from quantizer.core.files import OpenFiles, transfer
from quantizer.planning.tasks import Convert, Slot, Task


class Part(NamedTuple):
    slot: Slot
    position: int
    content: np.ndarray
    checksum: int | None = None  # of the content, if it is known


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().contiguous().view(torch.uint8).numpy()


def parts_of_rows(
    task: Convert, start: int, tensors: Mapping[str, np.ndarray], checksums: Mapping[str, int] | None = None
) -> Iterator[Part]:
    """A scheme's tensors for the rows from `start`. What serves the whole matrix goes with its first rows."""
    assert task.scheme is not None
    for suffix, spec in task.scheme._tensors(task.matrix.rows, task.matrix.columns).items():
        slot = task.slots[suffix]
        if spec.row_span or start == 0:
            position = start // (spec.row_span or 1) * (slot.nbytes // slot.shape[0])
            yield Part(slot, position, tensors[suffix], checksums.get(suffix) if checksums else None)


class Output:
    """The writes to one tensor must follow each other without a gap, so that one checksum covers them."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self._path, self._descriptor = path, files.get(path, os.O_WRONLY)
        self._spans: dict[Slot, tuple[int, int, int]] = {}

    def write(self, *parts: Part) -> None:
        buffers = [(part.slot.offset + part.position, part.content.data) for part in parts]
        for part, (offset, data) in zip(parts, buffers, strict=True):
            start, length, before = self._spans.get(part.slot, (offset, 0, 0))
            checksum = crc32(data, before) if part.checksum is None else join(before, part.checksum, len(data))
            self._spans[part.slot] = (start, length + len(data), checksum)
        try:
            transfer(os.pwritev, self._descriptor, buffers)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def spans(self, task: Task) -> list[tuple[int, int, int]]:
        return sorted(self._spans[slot] for slot in task.slots.values() if slot in self._spans)
