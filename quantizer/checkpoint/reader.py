"""Reads rows of a checkpoint onto a device, through one reusable host buffer."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantizer.core import OpenFiles, Placed, QuantizeError, transfer

from .header import DTYPES, SUB_BYTE, Stored
from .tensors import Logical, Matrix

CPU = torch.device("cpu")
_RUN_WEIGHTS, _MOST_KEPT_BYTES = 1 << 22, 128 << 20


def aligned(count: int) -> int:
    """The room that so many bytes take in an arena."""
    return -(-count // 256) * 256


class Arena:
    """Hands out slices of one host buffer, pinned if a GPU will copy them."""

    def __init__(self, pinned: bool) -> None:
        self._pinned, self._used = pinned, 0
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._views: dict[object, tuple[Tensor, np.ndarray]] = {}

    def reserve(self, count: int) -> None:
        if self._used + count > len(self._buffer):
            # Earlier slices keep the old buffer alive for as long as they need it.
            size = 1 << max(self._used + count - 1, 1 << 20).bit_length()
            self._buffer, self._used, self._views = torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned), 0, {}

    def take(self, dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[Tensor, np.ndarray]:
        """A tensor, and its bytes."""
        self.reserve(count := math.prod(shape) * dtype.itemsize)
        # Cached, since each call into torch releases the GIL, and getting it back is slow.
        if (key := (self._used, dtype, shape)) not in self._views:
            raw = self._buffer[self._used : self._used + count]
            self._views[key] = raw.view(dtype).view(shape), raw.numpy()
        self._used += aligned(count)
        return self._views[key]

    def reset(self) -> None:
        self._used = 0
        if len(self._buffer) > _MOST_KEPT_BYTES:
            self._buffer, self._views = torch.empty(0, dtype=torch.uint8), {}


class Reader:
    """For one thread."""

    def __init__(self, paths: Mapping[str, Path], device: torch.device = CPU, files: OpenFiles | None = None) -> None:
        self.paths, self.device, self._files = paths, device, files
        self.arena, self._in_flight = Arena(pinned=device.type == "cuda"), False

    def release(self) -> None:
        """Lets the next read reuse the host buffer, once the device has copied from it."""
        if self._in_flight:
            self.wait()
        self.arena.reset()

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self._in_flight = False

    def host(self, stored: Stored) -> Tensor:
        """The stored tensor, valid until the buffer is released."""
        return self.hosts([stored])[0]

    def hosts(self, wanted: Sequence[Stored]) -> list[Tensor]:
        """Several at once, in as few reads as their places allow."""
        self.arena.reserve(sum(aligned(stored.nbytes) for stored in wanted))
        tensors, by_file = [], defaultdict[str, list[Placed]](list)
        for stored in wanted:
            tensor, raw = self.arena.take(DTYPES[stored.dtype], stored.shape)
            tensors.append(tensor)
            by_file[stored.file].append((stored.offset, raw.data))
        files = self._files or OpenFiles()
        try:
            for file, buffers in by_file.items():
                transfer(os.preadv, files.get(self.paths[file], os.O_RDONLY), buffers)
        except EOFError as end:
            name = next(s.name for s in wanted if s.file == file and 0 <= end.args[0] - s.offset < s.nbytes)
            raise QuantizeError(f"{file} ends inside {name}; it changed during the run") from None
        finally:
            if files is not self._files:
                files.close()
        return tensors

    def rows(self, matrix: Matrix, start: int, stop: int) -> Tensor:
        """Contiguous float32 rows on the device, which the caller may overwrite."""
        self.release()
        parts, early = matrix.stored_rows(start, stop)
        self._in_flight = True
        tensors = {suffix: self.host(part).to(self.device, non_blocking=True) for suffix, part in parts.items()}
        return matrix.decode(tensors, early, stop - start)

    def fill(self, out: Tensor, matrix: Matrix) -> Tensor:
        for start, stop in row_runs(matrix, _RUN_WEIGHTS):
            out[start:stop] = self.rows(matrix, start, stop)
        return out

    def whole(self, tensor: Logical, dtype: torch.dtype = torch.float32) -> Tensor:
        """Floats come as `dtype`; integer tables stay as they are."""
        if tensor.encoding.label in SUB_BYTE:
            raise QuantizeError(f"{tensor.name} is {tensor.encoding.label}, which cannot be decoded; use the original")
        if tensor.is_plain and (len(tensor.shape) != 2 or not DTYPES[tensor.encoding.label].is_floating_point):
            self.release()
            raw = self.host(tensor.parts["weight"])
            return raw.to(self.device, dtype if raw.is_floating_point() else raw.dtype, copy=True)
        out = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        for matrix in matrices_of(tensor):
            self.fill(out.view(-1, matrix.rows, matrix.columns)[matrix.expert or 0], matrix)
        return out


def matrices_of(tensor: Logical) -> list[Matrix]:
    """A tensor of one or two axes as one matrix, a 3-D one as a matrix per entry."""
    if len(tensor.shape) == 1:
        tensor = tensor.reshaped(1, *tensor.shape)
    *stack, rows, columns = tensor.shape
    return [Matrix(tensor.name, rows, columns, tensor, index) for index in (range(stack[0]) if stack else [None])]


def row_runs(
    matrix: Matrix, weights: int, start: int = 0, stop: int | None = None, align: int = 128
) -> list[tuple[int, int]]:
    """Even runs of about `weights` weights at most, each starting on a multiple of `align` rows."""
    stop = matrix.rows if stop is None else stop
    blocks = -(-(stop - start) // align)
    count = -(-blocks // max(1, weights // (align * max(1, matrix.columns))))
    step = -(-blocks // max(count, 1)) * align or 1
    return [(first, min(first + step, stop)) for first in range(start, stop, step)]
