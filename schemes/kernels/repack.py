"""Matrices as the kernels hold them. They are reordered after loading, never on disk."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from schemes.codecs.base import KernelFormat
from schemes.codecs.trellis.code import TILE
from schemes.description import describe, from_description
from schemes.packing import pack, unpack
from schemes.scheme import INPUT_VECTOR, OUTPUT_VECTOR, Scheme

PLAIN, TRELLIS = "plain", "trellis"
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
    output_balance: Tensor  # float16 [B, N]; empty but for a trellis, which is rotated on both sides

    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales, self.row_scales, self.balance, self.output_balance]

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
    if own.values == TRELLIS:  # The window and the multiplier; then `_factors`.
        return own._replace(table=own.table + _factors(*own.table))
    # The entries plus 128, four to a word; then `_halves`.
    return own._replace(table=_in_words([entry + 128 for entry in own.table]) + _halves(own.table))


def _factors(window: int, multiplier: int) -> tuple[int, ...]:
    """Two whose product is the multiplier, modulo 2^32, and that need only 24-bit multiplies; else nothing."""
    pairs = ((first, multiplier * pow(first, -1, 2**32) % 2**32) for first in range(1, 1 << 24 - window, 2))
    return next((pair for pair in pairs if pair[1] < 1 << 24), ())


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


def panel_count(format: KernelFormat, rows: int, columns: int) -> int:
    """Along K, or 0. With panels a GEMM reads long runs of memory, where rows would give it a few bytes of each."""
    if format.values == TRELLIS:
        return columns // math.gcd(columns, 128)
    return columns // PANEL_COLUMNS if format.bits == 4 and rows % PANEL_ROWS == columns % PANEL_COLUMNS == 0 else 0


def _trellis_planes(packed: Tensor, bits: int, panels: int) -> Tensor:
    """Panels of one tile's height, each [bits, 16 rows, words].

    A tile's row is `bits` half-words long. Plane p has the p-th of two neighbouring tiles in one word, so the bits
    that a row's last windows take from the next row are one more load from the first plane.
    """
    halves = packed.contiguous().view(torch.int16)
    cut = halves.view(-1, TILE, panels, halves.shape[2] // (panels * bits), bits)
    return cut.permute(0, 2, 4, 1, 3).reshape(halves.shape).view(torch.int32)


def _panels(tensor: Tensor, columns: int) -> Tensor:
    cut = tensor.reshape(-1, PANEL_ROWS, columns // PANEL_COLUMNS, tensor.shape[2] * PANEL_COLUMNS // columns)
    return cut.transpose(1, 2).reshape(tensor.shape)


def gathered(packed: Packed, ids: Tensor) -> Packed:
    """Those rows of one matrix, each in one piece and so not in panels. A trellis has no such rows."""
    panels = panel_count(packed.format, packed.out_features, packed.in_features)

    def rows(tensor: Tensor) -> Tensor:
        if not panels:
            return tensor[:, ids]
        cut = tensor.view(-1, panels, PANEL_ROWS, tensor.shape[2] // panels)
        return cut[ids // PANEL_ROWS, :, ids % PANEL_ROWS].reshape(1, len(ids), -1)

    return packed._replace(codes=rows(packed.codes), scales=rows(packed.scales), row_scales=packed.row_scales[:, ids])


def prepare(scheme: Scheme | None, tensors: Mapping[str, Tensor], columns: int) -> Packed:
    """From a scheme's tensors by row, each with a leading axis of matrices. No scheme means plain floats."""
    codes = tensors[scheme.codes_suffix if scheme else "weight"]
    balances = [tensors.get(name, codes.new_empty(0, dtype=torch.float16)) for name in (INPUT_VECTOR, OUTPUT_VECTOR)]
    if scheme is None:
        row_scales = codes.new_ones(codes.shape[:2], dtype=torch.float32)
        return Packed(PLAIN, columns, codes, row_scales[..., None], row_scales, *balances)
    scales, row_scales = scheme.codec.kernel_scales(tensors)
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e4m3fn else scales
    format = format_of(key := scheme_key(scheme))
    panels = panel_count(format, codes.shape[1], columns)
    if format.values == TRELLIS:
        codes = _trellis_planes(codes, format.bits, panels)
    else:
        codes = _planes(codes, format.bits)
        codes, scales = (_panels(codes, columns), _panels(scales, columns)) if panels else (codes, scales)
    return Packed(key, columns, codes.contiguous(), scales.contiguous(), row_scales, *balances)
