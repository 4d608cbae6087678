"""Dequantizes a tile of any format in registers, for the GEMM and by itself. `W` is always a `WeightLayout`."""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard, hadamard64_matrix
from schemes.kernels.repack import PANEL_ROWS

from .lookup import BFLOAT16_SHRINK, interleave, nibbles, nibbles_on_nvidia, small_table
from .trellis import TRELLIS_SHRINK, ring_starts, trellis_tile

_PANEL_ROWS = tl.constexpr(PANEL_ROWS)


@triton.jit
def _starts(Base: tl.tensor, row: tl.tensor, LENGTH: tl.constexpr, PANELS: tl.constexpr) -> tl.tensor:
    """PANELS is how many lie side by side, or 0 if whole rows follow each other."""
    if PANELS == 0:
        offset = row * LENGTH
    else:
        offset = row // _PANEL_ROWS * (_PANEL_ROWS * LENGTH) + row % _PANEL_ROWS * (LENGTH // PANELS)
    return Base + offset


@triton.jit
def row_starts(Codes: tl.tensor, Scales: tl.tensor, row: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The two pointers for each row that `weight_tile` reads from."""
    if W.kind == "trellis":
        starts = ring_starts(Codes, row, W)
    else:
        starts = _starts(Codes, row, W.words, W.panels), _starts(Scales, row, W.groups, W.panels)
    return starts


@triton.jit
def _load(
    rows: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr, PANELS: tl.constexpr
) -> tl.tensor:
    """COUNT entries from `first` on of rows that hold LENGTH, and zeros beyond."""
    within = tl.arange(0, COUNT)[None, :]
    if PANELS == 0:
        offsets = first + within
    else:
        span: tl.constexpr = LENGTH // PANELS
        start = tl.multiple_of(first // span * (span * _PANEL_ROWS) + first % span, min(COUNT, span))
        offsets = start + (within if span >= COUNT else within // span * (span * _PANEL_ROWS) + within % span)
    if LENGTH % COUNT == 0:
        tile = tl.load(rows[:, None] + offsets)
    else:
        tile = tl.load(rows[:, None] + offsets, mask=first + within < LENGTH, other=0)
    return tile


@triton.jit
def _repeat(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    wide = tl.broadcast_to(tile[:, :, None], [tile.shape[0], tile.shape[1], TIMES])
    return tl.reshape(wide, [tile.shape[0], tile.shape[1] * TIMES])


@triton.jit
def _octets(rows: tl.tensor, step: tl.tensor, BITS: tl.constexpr, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """One integer for each eight codes of a plane."""
    kind: tl.constexpr = tl.int64 if BITS == 8 else tl.int32 if BITS == 4 else tl.int16 if BITS == 2 else tl.int8
    octets = _load(rows.to(tl.pointer_type(kind)), step * (BLOCK_K // 8), BLOCK_K // 8, (W.k + 7) // 8, W.panels)
    return octets if BITS == 8 else octets.to(tl.int32)


@triton.jit
def _float8(top_byte: tl.tensor) -> tl.tensor:
    """E4M3 by way of float32's bits, since not every card converts it."""
    return ((top_byte >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _value(low: tl.tensor, high: tl.tensor, AT: tl.constexpr, LOW: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """What the code at position AT of each octet stands for."""
    code = (low >> AT * LOW).to(tl.int32) & (2**LOW - 1)
    if W.bits > LOW:
        code |= ((high >> AT * (W.bits - LOW)) & (2 ** (W.bits - LOW) - 1)) << LOW
    if W.kind == "table":
        value = small_table(code, W)
    elif W.kind == "integers":
        # Added to the bits of 2^23, which is cheaper than a conversion.
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (W.bits - 1))
    else:
        value = _float8(code << 24)
    return value


@triton.jit
def _scales(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """One for each octet."""
    GROUP: tl.constexpr = W.group
    stored = _load(rows, step * BLOCK_K // GROUP, (BLOCK_K + GROUP - 1) // GROUP, (W.k + GROUP - 1) // GROUP, W.panels)
    if W.scales == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif W.scales == "e4m3":
        scales = _float8(stored.to(tl.int32) << 24)
    else:
        scales = stored.to(tl.float32)
    return _repeat(scales, BLOCK_K // 8 // scales.shape[1])


@triton.jit
def weight_tile(
    starts: tl.tuple, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] of the rows at `row_starts`, still to be multiplied by `load_row_scales`."""
    if W.kind == "plain":
        tile = _load(starts[0], step * BLOCK_K, BLOCK_K, W.k, W.panels)
    elif W.kind == "trellis":
        tile = trellis_tile(starts[0], starts[1], step, W, BLOCK_K, DTYPE)
    else:
        codes, scales = starts
        LOW: tl.constexpr = 8 if W.bits == 8 else 4 if W.bits >= 4 else 2
        low = _octets(codes, step, LOW, W, BLOCK_K)
        scale = 1.0 if W.scales == "none" else _scales(scales, step, W, BLOCK_K)
        if W.kind == "table" and W.bits == 4:
            if W.vendor == "nvidia" and tl.float32 != DTYPE and len(W.table) > 4:
                tile = nibbles_on_nvidia(low, scale * 2.0**111 if tl.bfloat16 == DTYPE else scale, W, DTYPE)
            else:
                tile = nibbles(low, scale, W)
        else:
            HIGH: tl.constexpr = W.bits - LOW
            high = low if HIGH == 0 else _octets(codes + (W.k * LOW + 63) // 64 * 2, step, HIGH, W, BLOCK_K)
            tile = interleave([_value(low, high, at, LOW, W) * scale for at in (0, 1, 2, 3, 4, 5, 6, 7)])
        if W.vendor == "amd" and tl.bfloat16 == DTYPE:
            # Most of these cards round in software. Ties away from zero need one addition, where even ones need four.
            tile = (tile.to(tl.int32, bitcast=True) + 0x8000 >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return tile.to(DTYPE)


@triton.jit
def load_row_scales(pointers: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    scales = tl.load(pointers)
    if len(W.table) > 4 and W.vendor == "nvidia" and tl.bfloat16 == DTYPE:
        scales *= BFLOAT16_SHRINK
    if W.kind == "trellis" and W.vendor == "nvidia" and tl.bfloat16 == DTYPE:
        scales *= TRELLIS_SHRINK
    return scales


@triton.jit
def rotate_outputs(tile: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Each run of 64 along the rows of a float32 tile."""
    runs = tl.reshape(tile, [tile.shape[0] * tile.shape[1] // 64, 64])
    if W.vendor == "none" or tl.float32 == DTYPE:
        runs = hadamard(runs)
    else:  # Two MMAs keep 16 bits, and cost less than butterflies across warps.
        matrix, high = hadamard64_matrix().to(tl.bfloat16, "rtz"), runs.to(tl.bfloat16)
        runs = tl.dot(high, matrix, tl.dot((runs - high.to(tl.float32)).to(tl.bfloat16), matrix))
    return tl.reshape(runs, tile.shape)


@triton.jit
def dequantize_kernel(
    Codes: tl.tensor,  # [B * N, words]
    Scales: tl.tensor,  # [B * N, groups]
    RowScales: tl.tensor,  # [B * N]
    OutputBalance: tl.tensor,  # [B * N], or None
    Out: tl.tensor,  # [B * N, K]
    rows: tl.tensor,  # B * N
    W: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    steps: tl.constexpr = (W.k + BLOCK_K - 1) // BLOCK_K
    dtype: tl.constexpr = Out.dtype.element_ty
    step = tl.program_id(0) % steps
    out_row = tl.program_id(0) // steps * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.minimum(out_row, rows - 1).to(tl.int64)
    tile = weight_tile(row_starts(Codes, Scales, row, W), step, W, BLOCK_K, dtype).to(tl.float32)
    tile *= load_row_scales(RowScales + row, W, dtype)[:, None]
    if OutputBalance is not None:
        # Butterflies: Triton 3.6 fails to compile an MMA whose second operand is decoded here.
        tile = tl.trans(rotate_outputs(tl.trans(tile), W, tl.float32))
        tile *= (1 / tl.load(OutputBalance + row).to(tl.float32))[:, None]
    column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tl.store(Out + row[:, None] * W.k + column, tile.to(dtype), mask=(out_row < rows)[:, None] & (column < W.k))
