"""Matrices as the kernels hold them. They are reordered after loading, never on disk."""

import itertools
import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from schemes.codecs.base import KernelFormat
from schemes.description import describe, from_description
from schemes.packing import pack, unpack
from schemes.scheme import INPUT_VECTOR, Scheme

PLAIN = "plain"
# Rows and columns of a panel, whose codes, and whose scales, lie together in memory.
PANEL_ROWS, PANEL_COLUMNS = 32, 256


class Packed(NamedTuple):
    """One or more matrices of one shape and scheme: weight = value x group's scale x row's scale."""

    scheme: str  # its description, since a torch op takes no object
    in_features: int
    codes: Tensor  # int32 [B, N, words], or the floats themselves
    scales: Tensor  # [B, N, groups], as stored
    row_scales: Tensor  # float32 [B, N]
    balance: Tensor  # float16 [B, K], or [1, K] if shared; empty if not rotated

    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales, self.row_scales, self.balance]

    @property
    def out_features(self) -> int:
        return self.codes.shape[1]

    @property
    def format(self) -> KernelFormat:
        return format_of(self.scheme)

    @property
    def rotated(self) -> bool:
        return self.balance.numel() > 0


def scheme_key(scheme: Scheme | None) -> str:
    return PLAIN if scheme is None else json.dumps(describe(scheme), separators=(",", ":"))


@cache
def scheme_of(key: str) -> Scheme:
    return from_description("served", json.loads(key))


@cache
def format_of(key: str) -> KernelFormat:
    if key == PLAIN:
        return KernelFormat(PLAIN, 16, "none", 0, (0,))
    own = scheme_of(key).codec.kernel_format
    assert own is not None
    # The entries plus 128, four to a word; then `_halves`.
    return own._replace(table=_in_words([entry + 128 for entry in own.table]) + _halves(own.table))


def _in_words(entries: Sequence[int]) -> tuple[int, ...]:
    return tuple(int.from_bytes(bytes(entries[i : i + 4]), "little", signed=True) for i in range(0, 16, 4))


def _halves(entries: Sequence[int]) -> tuple[int, ...]:
    """For 16 entries whose halves lie on either side of a middle, at most 127 from it; else nothing.

    Four words of distances, a word that repeats the middle plus 128, and the first half's side as 1 or -1.
    """
    for middle, side in itertools.product(range(-128, 128), (-1, 1)) if len(entries) == 16 else ():
        distances = [(entry - middle) * (side if code < 8 else -side) for code, entry in enumerate(entries)]
        if min(distances) >= 0 and max(distances) < 128:
            return (*_in_words(distances), _in_words([middle + 128] * 4)[0], side)
    return ()


def _words(data: Tensor) -> Tensor:
    data = data.view(torch.uint8)
    return (F.pad(data, (0, -data.shape[-1] % 8)) if data.shape[-1] % 8 else data.contiguous()).view(torch.int32)


def _planes(packed: Tensor, bits: int) -> Tensor:
    """Codes of 3, 5 or 6 bits become two planes, each of a width that divides a word."""
    low = 1 << bits.bit_length() - 1
    if low == bits:
        return _words(packed)
    matrices = (unpack(matrix, bits) for matrix in packed)
    return torch.stack(
        [torch.cat([_words(pack(c & 2**low - 1, low)), _words(pack(c >> low, bits - low))], -1) for c in matrices]
    )


def in_panels(bits: int, rows: int, columns: int) -> bool:
    """A GEMM then reads long runs of memory, where rows would give it a few bytes of each."""
    return bits == 4 and rows % PANEL_ROWS == columns % PANEL_COLUMNS == 0


def _panels(tensor: Tensor, columns: int) -> Tensor:
    cut = tensor.reshape(-1, PANEL_ROWS, columns // PANEL_COLUMNS, tensor.shape[2] * PANEL_COLUMNS // columns)
    return cut.transpose(1, 2).reshape(tensor.shape)


def prepare(scheme: Scheme | None, tensors: Mapping[str, Tensor], columns: int) -> Packed:
    """From a scheme's tensors by row, each with a leading axis of matrices. No scheme means plain floats."""
    codes = tensors[scheme.codes_suffix if scheme else "weight"]
    balance = tensors.get(INPUT_VECTOR, codes.new_empty(0, dtype=torch.float16))
    if scheme is None:
        row_scales = codes.new_ones(codes.shape[:2], dtype=torch.float32)
        return Packed(PLAIN, columns, codes, row_scales[..., None], row_scales, balance)
    scales, row_scales = scheme.codec.kernel_scales(tensors)
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e4m3fn else scales
    codes = _planes(codes, scheme.codec.bits)
    if in_panels(scheme.codec.bits, codes.shape[1], columns):
        codes, scales = _panels(codes, columns), _panels(scales, columns)
    return Packed(scheme_key(scheme), columns, codes.contiguous(), scales.contiguous(), row_scales, balance)
