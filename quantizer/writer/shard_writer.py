"""Writes to one shard, and keeps the checksums."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantizer.core import OpenFiles, crc32, transfer

Span = tuple[int, int, int]  # offset, length and CRC-32


class Write(NamedTuple):
    tensor: int  # the offset at which the tensor starts
    position: int  # inside it
    content: np.ndarray


def as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()


class ShardWriter:
    """The writes to one tensor must follow each other without a gap, so that one checksum covers them."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self._path, self._descriptor = path, files.get(path, os.O_WRONLY)
        self._spans: dict[int, Span] = {}

    def write(self, *writes: Write) -> None:
        buffers = [(tensor + position, content.data) for tensor, position, content in writes]
        for (tensor, _, _), (offset, data) in zip(writes, buffers, strict=True):
            start, length, before = self._spans.get(tensor, (offset, 0, 0))
            self._spans[tensor] = start, length + len(data), crc32(data, before)
        try:
            transfer(os.pwritev, self._descriptor, buffers)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error

    def take_spans(self, tensors: Iterable[int]) -> list[Span]:
        return sorted(self._spans.pop(tensor) for tensor in tensors if tensor in self._spans)
