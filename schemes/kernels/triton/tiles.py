"""Decodes a tile of any format in registers. Every product and the dequantizer go through here."""

import triton
import triton.language as tl

from schemes.kernels.repack import PANEL_ROWS

from .lookup import BFLOAT16_SHRINK, in_order, nibbles, nibbles_on_nvidia, small_table

_PANEL_ROWS = tl.constexpr(PANEL_ROWS)


@triton.jit
def row_starts(Base: tl.tensor, row: tl.tensor, LENGTH: tl.constexpr, PANELS: tl.constexpr) -> tl.tensor:
    """PANELS is how many lie side by side, or 0 if whole rows follow each other."""
    if PANELS == 0:
        offset = row * LENGTH
    else:
        offset = row // _PANEL_ROWS * (_PANEL_ROWS * LENGTH) + row % _PANEL_ROWS * (LENGTH // PANELS)
    return Base + offset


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
def _octets(
    rows: tl.tensor, step: tl.tensor, BITS: tl.constexpr, K: tl.constexpr, PANELS: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """One integer for each eight codes of a plane."""
    kind: tl.constexpr = tl.int64 if BITS == 8 else tl.int32 if BITS == 4 else tl.int16 if BITS == 2 else tl.int8
    octets = _load(rows.to(tl.pointer_type(kind)), step * (BK // 8), BK // 8, (K + 7) // 8, PANELS)
    return octets if BITS == 8 else octets.to(tl.int32)


@triton.jit
def _float8(top_byte: tl.tensor) -> tl.tensor:
    """E4M3 by way of float32's bits, since not every card converts it."""
    return ((top_byte >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _value(
    low: tl.tensor,
    high: tl.tensor,
    TABLE: tl.constexpr,
    AT: tl.constexpr,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    LOW: tl.constexpr,
) -> tl.tensor:
    """What the code at position AT of each octet stands for."""
    code = (low >> AT * LOW).to(tl.int32) & (2**LOW - 1)
    if LOW < BITS:
        code |= ((high >> AT * (BITS - LOW)) & (2 ** (BITS - LOW) - 1)) << LOW
    if VALUES == "table":
        value = small_table(code, TABLE)
    elif VALUES == "integers":
        # Added to the bits of 2^23, which is cheaper than a conversion.
        value = (code | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (BITS - 1))
    else:
        value = _float8(code << 24)
    return value


@triton.jit
def _scales(
    rows: tl.tensor,
    step: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    PANELS: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    stored = _load(rows, step * BK // GROUP, (BK + GROUP - 1) // GROUP, (K + GROUP - 1) // GROUP, PANELS)
    if KIND == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        scales = _float8(stored.to(tl.int32) << 24)
    else:
        scales = stored.to(tl.float32)
    return _repeat(scales, BK // 8 // scales.shape[1])


@triton.jit
def weight_tile(
    code_rows: tl.tensor,
    scale_rows: tl.tensor,
    TABLE: tl.constexpr,
    step: tl.tensor,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    PANELS: tl.constexpr,
    BK: tl.constexpr,
    DTYPE: tl.constexpr,
    VENDOR: tl.constexpr,
) -> tl.tensor:
    """Columns `step * BK` onwards, as DTYPE, still to be multiplied by `row_factors`."""
    if VALUES == "plain":
        tile = _load(code_rows, step * BK, BK, K, PANELS)
    else:
        LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
        low = _octets(code_rows, step, LOW, K, PANELS, BK)
        scale = 1.0 if SCALES == "none" else _scales(scale_rows, step, SCALES, GROUP, K, PANELS, BK)
        if VALUES == "table" and BITS == 4:
            if VENDOR == "nvidia" and tl.float32 != DTYPE and len(TABLE) > 4:
                tile = nibbles_on_nvidia(low, scale * 2.0**111 if tl.bfloat16 == DTYPE else scale, TABLE, DTYPE)
            else:
                tile = nibbles(low, scale, TABLE, VENDOR)
        else:
            high = (
                low if LOW == BITS else _octets(code_rows + (K * LOW + 63) // 64 * 2, step, BITS - LOW, K, PANELS, BK)
            )
            tile = in_order(
                _value(low, high, TABLE, 0, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 1, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 2, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 3, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 4, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 5, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 6, VALUES, BITS, LOW) * scale,
                _value(low, high, TABLE, 7, VALUES, BITS, LOW) * scale,
            )
    return tile.to(DTYPE)


@triton.jit
def row_factors(pointers: tl.tensor, TABLE: tl.constexpr, DTYPE: tl.constexpr, VENDOR: tl.constexpr) -> tl.tensor:
    factors = tl.load(pointers)
    if len(TABLE) > 4 and VENDOR == "nvidia" and tl.bfloat16 == DTYPE:
        factors *= BFLOAT16_SHRINK
    return factors


@triton.jit
def dequantize_kernel(
    Codes: tl.tensor,
    Scales: tl.tensor,
    Factors: tl.tensor,
    Out: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    PANELS: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    TABLE: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    VENDOR: tl.constexpr,
) -> None:
    steps: tl.constexpr = (K + BK - 1) // BK
    dtype: tl.constexpr = Out.dtype.element_ty
    step = tl.program_id(0) % steps
    row = tl.minimum(tl.program_id(0) // steps * BN + tl.arange(0, BN), rows - 1).to(tl.int64)
    code_rows, scale_rows = row_starts(Codes, row, WORDS, PANELS), row_starts(Scales, row, GROUPS, PANELS)
    tile = weight_tile(code_rows, scale_rows, TABLE, step, VALUES, BITS, SCALES, GROUP, K, PANELS, BK, dtype, VENDOR)
    tile = tile.to(tl.float32) * row_factors(Factors + row, TABLE, dtype, VENDOR)[:, None]
    column = step * BK + tl.arange(0, BK)[None, :]
    tl.store(Out + row[:, None] * K + column, tile.to(dtype), mask=column < K)
