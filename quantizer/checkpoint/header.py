"""Parses and checks safetensors headers. docs/sources.md states the limits."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from quantizer.core import QuantizeError
from quantizer.formats import parse_json, refuse_lfs_pointer

MAX_HEADER_BYTES = 64_000_000  # Twice our own largest, of 200,000 tensors.
MAX_JSON_BYTES = 256 << 20
MAX_AXES = 8
MAX_NAME_LENGTH = 1024
MAX_AXIS_LENGTH = 1 << 40

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
SUB_BYTE = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # torch cannot hold these, so they are only copied, as bytes.
BITS = {name: dtype.itemsize * 8 for name, dtype in DTYPES.items()} | SUB_BYTE
DTYPES |= dict.fromkeys(SUB_BYTE, torch.uint8)
FLOATS = ("BF16", "F16", "F32")


class Stored(NamedTuple):
    """A tensor's bytes in a file of the checkpoint."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8

    def rows(self, start: int, stop: int) -> "Stored":
        if start == 0 and stop == self.shape[0]:
            return self
        stride = self.nbytes // self.shape[0]
        return Stored(self.name, self.dtype, (stop - start, *self.shape[1:]), self.file, self.offset + start * stride)

    def at(self, index: int) -> "Stored":
        offset = self.offset + index * (self.nbytes // self.shape[0])
        return Stored(self.name, self.dtype, self.shape[1:], self.file, offset)

    def viewed(self, dtype: str, *shape: int) -> "Stored":
        same = dtype == self.dtype and shape == self.shape
        return self if same else Stored(self.name, dtype, shape, self.file, self.offset)


def read_header(file: str, read: Callable[[int, int], tuple[bytes, int]]) -> list[Stored]:
    """The tensors of a shard, in file order. `read(offset, count)` gives those bytes and the file's size."""

    def damaged(cause: str) -> QuantizeError:
        return QuantizeError(f"{file} {cause}; download it again")

    start, size = read(0, 1 << 18)
    refuse_lfs_pointer(start, file)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(f"is not a safetensors file, or its header is above the limit of {MAX_HEADER_BYTES:,} bytes")
    if size < 8 + length:
        raise damaged("is truncated inside its header")
    text = start[8 : 8 + length] if 8 + length <= len(start) else read(8, length)[0]
    entries = parse_json(text, f"the header of {file}", unique_keys=True)
    entries.pop("__metadata__", None)
    tensors = []
    for name, entry in entries.items():
        try:
            tensors.append(_tensor(name, entry, file, 8 + length))
        except ValueError as error:
            raise damaged(f"describes {name[:200]} with {error}") from None
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            fault = "overlaps the tensor before it" if tensor.offset < end else "follows a gap"
            raise damaged(f"is damaged: {tensor.name} {fault}")
        end += tensor.nbytes
    if end > size:
        raise damaged(f"is truncated: it has {size:,} of the {end:,} bytes that its header describes")
    if end < size:
        raise damaged(f"has {size - end:,} bytes after its last tensor")
    return tensors


def _counts(value: Any, most: int) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n <= most for n in value)


def _tensor(name: str, entry: Any, file: str, base: int) -> Stored:
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a name that is unprintable or above {MAX_NAME_LENGTH} characters")
    if not isinstance(entry, dict):
        raise ValueError("no dtype, shape and offsets")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape", ""), entry.get("data_offsets", "")
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise ValueError(f"the unsupported dtype {str(dtype)[:40]}")
    if not _counts(shape, MAX_AXIS_LENGTH) or len(shape) > MAX_AXES:
        raise ValueError(f"a shape that is not up to {MAX_AXES} whole numbers up to 2^40")
    bits = math.prod(shape) * BITS[dtype]
    if not _counts(offsets, 1 << 63) or len(offsets) != 2 or (offsets[1] - offsets[0]) * 8 != bits:
        raise ValueError(f"offsets that do not fit {dtype} {shape}")
    return Stored(name, sys.intern(dtype), tuple(shape), file, base + offsets[0])
