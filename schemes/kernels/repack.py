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
from schemes.int8 import int8_factors, takes_int8
from schemes.packing import pack, unpack
from schemes.scheme import INPUT_VECTOR, OUTPUT_VECTOR, Scheme
from schemes.transforms import BalancedHadamard, SignedHadamard

PLAIN, TRELLIS = "plain", "trellis"
# A panel's codes, and its scales, lie together in memory. It has the most columns that divide the matrix's.
PANEL_ROWS, _PANEL_COLUMNS = 32, (256, 128)
_REPACKED_BYTES = 16 << 20  # at a time


class Packed(NamedTuple):
    """One or more matrices of one shape and scheme: weight = value x group's scale x row's scale."""

    scheme: str  # its description, since a torch op takes no object
    in_features: int
    codes: Tensor  # int32 [B, N, words], or the floats themselves
    scales: Tensor  # [B, N, groups], as stored
    row_scales: Tensor  # float32 [B, N]
    balance: Tensor  # float16 [B, K], or [1, K] if shared; empty if not rotated
    output_balance: Tensor  # float16 [B, N]; empty but for a trellis, which is rotated on both sides
    int8_factors: Tensor  # float32 [B, N], which fit each row to int8; empty if the activations stay floats

    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales, self.row_scales, self.balance, self.output_balance, self.int8_factors]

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


def rotation_size(format: KernelFormat) -> int:
    """The columns of a run of the input's rotation, if it has one."""
    return (SignedHadamard if format.values == TRELLIS else BalancedHadamard).size


def plane_count(format: KernelFormat) -> int:
    """The fewest words that hold whole codes."""
    return format.bits // math.gcd(format.bits, 32)


def _planes(packed: Tensor, format: KernelFormat) -> Tensor:
    """Rows of words, from which a shift and a mask cut a code for each lane: a nibble for a table, else a byte.

    Neighbouring columns take turns on the lanes. A lane's bits run on through the same word of each plane.
    """
    bits, planes, lane = format.bits, plane_count(format), 4 if format.values == "table" else 8
    data = packed.view(torch.uint8)
    data = F.pad(data, (0, spare)) if (spare := -data.shape[-1] % (4 * planes)) else data.contiguous()
    if bits == lane:
        return data.view(torch.int32)

    def moved(rows: Tensor) -> Tensor:
        by_lane = unpack(rows, bits).view(len(rows), -1, planes * lane // bits, 32 // lane).transpose(2, 3)
        streams = unpack(pack(by_lane.reshape(len(rows), -1), bits), lane).view(len(rows), -1, planes)
        return pack(streams.transpose(1, 2).reshape(len(rows), -1), lane)

    at_once = max(1, _REPACKED_BYTES // data.shape[-1])
    return torch.cat([moved(rows) for rows in data.flatten(0, 1).split(at_once)]).view(data.shape).view(torch.int32)


def panel_count(format: KernelFormat, rows: int, columns: int) -> int:
    """Along K, or 0. With panels a GEMM reads long runs of memory, where rows would give it a few bytes of each."""
    if format.values == TRELLIS:
        return columns // math.gcd(columns, 128)
    counts = (columns // width for width in _PANEL_COLUMNS if columns % width == 0 and format.group <= width)
    return next(counts, 0) if rows % PANEL_ROWS == 0 and format.values != PLAIN else 0


def _trellis_planes(packed: Tensor, bits: int, panels: int) -> Tensor:
    """Panels of one tile's height, each [bits, 16 rows, words].

    A tile's row is `bits` half-words long. Plane p has the p-th of two neighbouring tiles in one word, so the bits
    that a row's last windows take from the next row are one more load from the first plane.
    """
    halves = packed.contiguous().view(torch.int16)
    cut = halves.view(-1, TILE, panels, halves.shape[2] // (panels * bits), bits)
    return cut.permute(0, 2, 4, 1, 3).reshape(halves.shape).view(torch.int32)


def _panels(tensor: Tensor, panels: int) -> Tensor:
    return tensor.reshape(-1, PANEL_ROWS, panels, tensor.shape[2] // panels).transpose(1, 2).reshape(tensor.shape)


def gathered(packed: Packed, ids: Tensor) -> Packed:
    """Those rows of one matrix, each in one piece and so not in panels. A trellis has no such rows."""
    format = packed.format
    panels = panel_count(format, packed.out_features, packed.in_features)

    def rows(tensor: Tensor, panels: int) -> Tensor:
        if not panels:
            return tensor[:, ids]
        cut = tensor.view(-1, panels, PANEL_ROWS, tensor.shape[2] // panels)
        return cut[ids // PANEL_ROWS, :, ids % PANEL_ROWS].reshape(1, len(ids), -1)

    codes, scales = rows(packed.codes, panels * plane_count(format)), rows(packed.scales, panels * bool(format.group))
    return packed._replace(codes=codes, scales=scales, row_scales=packed.row_scales[:, ids])


def prepare(scheme: Scheme | None, tensors: Mapping[str, Tensor], columns: int, int8: bool = False) -> Packed:
    """From a scheme's tensors by row, each with a leading axis of matrices. No scheme means plain floats.

    `int8` asks for int8 activations, where the scheme takes them.
    """
    codes = tensors[scheme.codes_suffix if scheme else "weight"]
    nothing = codes.new_empty(0, dtype=torch.float16)
    balances = tensors.get(INPUT_VECTOR, nothing), tensors.get(OUTPUT_VECTOR, nothing)
    if scheme is None:
        row_scales = codes.new_ones(codes.shape[:2], dtype=torch.float32)
        return Packed(PLAIN, columns, codes, row_scales[..., None], row_scales, *balances, nothing)
    scales, row_scales = scheme.codec.kernel_scales(tensors)
    factors = int8_factors(scheme, codes, scales) if int8 and takes_int8(scheme) else nothing
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e4m3fn else scales
    format = format_of(key := scheme_key(scheme))
    panels = panel_count(format, codes.shape[1], columns)
    if format.values == TRELLIS:
        codes = _trellis_planes(codes, format.bits, panels)
    else:
        codes = _planes(codes, format)
        if panels:
            codes = _panels(codes, panels * plane_count(format))
            scales = _panels(scales, panels) if format.group else scales
    return Packed(key, columns, codes.contiguous(), scales.contiguous(), row_scales, *balances, factors)
