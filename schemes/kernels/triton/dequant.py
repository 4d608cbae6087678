"""Dequantizes a tile of any format in registers, for the GEMM and by itself. `W` is always a `WeightLayout`."""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard, hadamard_signs
from schemes.kernels.repack import PANEL_ROWS

from .convert import BFLOAT16_SHRINK, float8, reciprocal, weights
from .lookup import entries, entries_on_nvidia
from .pdl import pdl_wait
from .tiles import interleave, repeat, transpose_runs
from .trellis import ring_starts, trellis_tile

PANEL_HEIGHT = tl.constexpr(PANEL_ROWS)


@triton.jit
def _starts(Base: tl.tensor, row: tl.tensor, LENGTH: tl.constexpr, PANELS: tl.constexpr) -> tl.tensor:
    """PANELS is how many lie side by side, or 0 if whole rows follow each other."""
    if PANELS == 0:
        offset = row * LENGTH
    else:
        offset = row // PANEL_HEIGHT * (PANEL_HEIGHT * LENGTH) + row % PANEL_HEIGHT * (LENGTH // PANELS)
    return Base + offset


@triton.jit
def tile_rows(n_tile: tl.tensor, N: tl.tensor, BLOCK_N: tl.constexpr, RAGGED: tl.constexpr) -> tl.tuple:
    """A panel's first row, and the tile's counted from there. A thread's then need only one pointer."""
    first, within = n_tile * BLOCK_N, tl.arange(0, BLOCK_N)
    if BLOCK_N < PANEL_HEIGHT:
        first, within = first - first % PANEL_HEIGHT, first % PANEL_HEIGHT + within
    if RAGGED:
        within = tl.minimum(within, N - 1 - first)
    return first, within


@triton.jit
def row_starts(Codes: tl.tensor, Scales: tl.tensor, row: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The two pointers for each row that `weight_tile` reads from."""
    if W.kind == "trellis":
        starts = ring_starts(Codes, row, W)
    else:
        starts = _starts(Codes, row, W.words, W.panels * W.planes), _starts(Scales, row, W.groups, W.panels)
    return starts


@triton.jit
def prefetch(Codes: tl.tensor, row: tl.tensor, column: tl.tensor, W: tl.constexpr) -> None:
    """Into L2, about those rows' next 256 columns. More would delay the inputs, which are needed first."""
    if W.vendor == "nvidia":
        height: tl.constexpr = 16 if W.kind == "trellis" else PANEL_HEIGHT if W.panels > 0 else 1
        planes: tl.constexpr = 1 if W.kind == "trellis" else W.planes
        count: tl.constexpr = min(256, W.k) // 32 * W.bits // planes
        first = tl.minimum(column, W.k - min(256, W.k)) // 32 * (W.bits // planes)
        starts = Codes + (row // height * (height * W.words) + first * height + row % height * count)
        for plane in tl.static_range(planes):
            for word in tl.static_range(0, count, 32):
                at = starts + plane * height * (W.words // planes) + word
                tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [at], tl.int32, False, 1)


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
        start = tl.multiple_of(first // span * (span * PANEL_HEIGHT) + first % span, min(COUNT, span))
        offsets = start + (within if span >= COUNT else within // span * (span * PANEL_HEIGHT) + within % span)
    if LENGTH % COUNT == 0:
        tile = tl.load(rows[:, None] + offsets)
    else:
        tile = tl.load(rows[:, None] + offsets, mask=first + within < LENGTH, other=0)
    return tile


@triton.jit
def _fields(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Words with one code in each nibble, for a table, or else in each byte. It undoes `repack._planes`."""
    LANE: tl.constexpr = 4 if W.kind == "table" else 8
    BITS: tl.constexpr = W.bits
    PLANES: tl.constexpr = W.planes
    ones: tl.constexpr = 0x11111111 if LANE == 4 else 0x01010101
    count: tl.constexpr = BLOCK_K * BITS // 32 // PLANES
    length: tl.constexpr = W.words // PLANES
    planes: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        first = rows + plane * length * (PANEL_HEIGHT if W.panels > 0 else 1)
        planes += (_load(first, step * count, count, length, W.panels),)
    fields: tl.tuple = ()
    for at in tl.static_range(0, PLANES * LANE, BITS):
        field = planes[at // LANE]
        if BITS < LANE:
            field = field >> at % LANE & (2 ** min(BITS, LANE - at % LANE) - 1) * ones
        if at % LANE + BITS > LANE:
            field |= planes[at // LANE + 1] << LANE - at % LANE & (2**BITS - 2 ** (LANE - at % LANE)) * ones
        fields += (field,)
    return interleave(fields)


@triton.jit
def _scales(rows: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    GROUP: tl.constexpr = W.group
    stored = _load(rows, step * BLOCK_K // GROUP, (BLOCK_K + GROUP - 1) // GROUP, (W.k + GROUP - 1) // GROUP, W.panels)
    if W.scales == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif W.scales == "e4m3":
        scales = float8(stored.to(tl.int32) << 24)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def weight_tile(
    starts: tl.tuple, factors: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K] of the rows at `row_starts`, still to be multiplied by `load_row_scales`.

    In int8, each row is first multiplied by its one of `factors`.
    """
    if W.kind == "plain":
        tile = _load(starts[0], step * BLOCK_K, BLOCK_K, W.k, W.panels)
    elif W.kind == "trellis":
        tile = trellis_tile(starts[0], starts[1], step, W, BLOCK_K, DTYPE)
    else:
        words = _fields(starts[0], step, W, BLOCK_K)
        by_nibbles: tl.constexpr = W.vendor == "nvidia" and (W.bits < 4 or len(W.table) > 4)
        if W.kind == "table":
            words = interleave(entries_on_nvidia(words, W) if by_nibbles else entries(words, W))
        if W.scales == "none":
            scales = tl.full([words.shape[0], 1], 1.0, tl.float32)
        else:
            scales = _scales(starts[1], step, W, BLOCK_K)
        if tl.int8 == DTYPE:
            scales *= factors[:, None]
        tile = weights(words, repeat(scales, BLOCK_K // 4 // scales.shape[1]), W, DTYPE)
        if W.kind == "table" and not by_nibbles:
            tile = transpose_runs(tile, 2, 4, 1)
    return tile.to(DTYPE)


@triton.jit
def load_row_scales(pointers: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    scales = tl.load(pointers)
    if W.kind != "plain" and W.kind != "trellis" and W.vendor == "nvidia" and tl.bfloat16 == DTYPE:
        scales *= BFLOAT16_SHRINK
    return scales


@triton.jit
def rotate_outputs(tile: tl.tensor, MMAS: tl.constexpr) -> tl.tensor:
    """Each run of 64 along the rows of a float32 tile. Stacked so, an MMA's results stay in their threads."""
    rows: tl.constexpr = tile.shape[0]
    runs: tl.constexpr = tile.shape[1] // 64
    stacked = tl.reshape(tl.permute(tl.reshape(tile, [rows, runs, 64]), [1, 0, 2]), [runs * rows, 64])
    return tl.reshape(tl.permute(tl.reshape(hadamard(stacked, MMAS), [runs, rows, 64]), [1, 0, 2]), tile.shape)


@triton.jit
def dequantize_kernel(
    Codes: tl.tensor,  # [B * N, words]
    Scales: tl.tensor,  # [B * N, groups]
    RowScales: tl.tensor,  # [B * N]
    OutputBalance: tl.tensor,  # [B * N], or None
    Factors: tl.tensor,  # [B * N], or None
    Balance: tl.tensor,  # [K], to undo the input side's rotation, or None
    Out: tl.tensor,  # [B * N, K]
    rows: tl.tensor,  # B * N
    W: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROTATION: tl.constexpr,
    MMAS: tl.constexpr,  # of `hadamard`
    PDL: tl.constexpr,
) -> None:
    """In int8, the rows' scales and the output's rotation are left to the GEMM."""
    steps: tl.constexpr = (W.k + BLOCK_K - 1) // BLOCK_K
    dtype: tl.constexpr = Out.dtype.element_ty
    step = tl.program_id(0) % steps
    out_row = tl.program_id(0) // steps * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.minimum(out_row, rows - 1).to(tl.int64)
    factors = tl.load(Factors + row) if tl.int8 == dtype else 1.0
    decoded: tl.constexpr = tl.int8 if W.kind == "trellis" else dtype
    tile = weight_tile(row_starts(Codes, Scales, row, W), factors, step, W, BLOCK_K, decoded)
    if tl.int8 != dtype:
        row_scales = load_row_scales(RowScales + row, W, dtype)
        if OutputBalance is None:
            tile = tile.to(tl.float32) * row_scales[:, None]
        else:
            if MMAS > 0:  # One is exact, since the values and the scales are bfloat16's.
                matrix = (hadamard_signs(BLOCK_N) * row_scales[None, :] / 8).to(tl.bfloat16, "rtz")
                tile = tl.dot(matrix, tile.to(tl.bfloat16))
            else:
                tile = tl.trans(rotate_outputs(tl.trans(tile.to(tl.float32) * row_scales[:, None]), 0))
            tile *= reciprocal(tl.load(OutputBalance + row))[:, None]
    column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    if Balance is not None:
        tile = tl.reshape(hadamard(tl.reshape(tile, [tile.numel // ROTATION, ROTATION]), MMAS), tile.shape)
        tile *= reciprocal(tl.load(Balance + column, mask=column < W.k, other=1.0))
    tl.store(Out + row[:, None] * W.k + column, tile.to(dtype), mask=(out_row < rows)[:, None] & (column < W.k))
    pdl_wait(PDL)  # Only now: it runs beside the inputs' prologue, but must not end before that.
