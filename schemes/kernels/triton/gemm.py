"""One matrix-product kernel: for decoding and for prefill, for a linear layer and for routed experts."""

import triton
import triton.language as tl

from .pdl import await_inputs
from .tiles import row_factors, row_starts, weight_tile


@triton.jit
def _deal(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reorders a sum's terms so that each thread of a matrix instruction gets 32 neighbours.

    The instruction deals columns to four threads, RUN at a time. With whole words and groups in one thread,
    the weights are decoded where they are used, and never pass through shared memory.
    """
    if RUN > 0:
        rows: tl.constexpr = tile.shape[0]
        columns: tl.constexpr = tile.shape[1]
        dealt = tl.permute(tl.reshape(tile, [rows, columns // 128, 4, 32 // RUN, RUN]), [0, 1, 3, 2, 4])
        if RUN == 8:  # One instruction takes the first and third pair of a run: let those be neighbours.
            dealt = tl.permute(tl.reshape(dealt, [rows, columns // 8, 2, 2, 2]), [0, 1, 3, 2, 4])
        tile = tl.reshape(dealt, [rows, columns])
    return tile


@triton.jit
def _gather_splits(
    sums: tl.tensor, Partials: tl.tensor, Arrivals: tl.tensor, tile: tl.tensor, used: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    """The last program of a tile to arrive adds up all the parts, in a fixed order."""
    size: tl.constexpr = sums.shape[0] * sums.shape[1]
    cells = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    parts = Partials + tile * (SPLIT * size) + cells
    tl.store(parts + tl.program_id(2) * size, sums, mask=used[:, None])
    tl.debug_barrier()
    last = tl.atomic_add(Arrivals + tile, 1, sem="acq_rel") == SPLIT - 1
    if last:
        tl.store(Arrivals + tile, 0)
        sums = tl.zeros_like(sums)
        for part in tl.static_range(SPLIT):
            sums += tl.load(parts + part * size, mask=used[:, None], other=0.0, volatile=True)
    return sums, last


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    X: tl.tensor,
    Codes: tl.tensor,
    Scales: tl.tensor,
    Factors: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    Partials: tl.tensor,
    Arrivals: tl.tensor,
    TileExperts: tl.tensor,
    TilePairs: tl.tensor,
    Slots: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    K: tl.constexpr,
    PANELS: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    VALUES: tl.constexpr,
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    TABLE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLIT: tl.constexpr,
    RUN: tl.constexpr,
    VENDOR: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Out = X times the transposed weights. With `Slots`, each tile of rows has its own expert's weights."""
    blocks: tl.constexpr = (N + BN - 1) // BN
    tile = tl.program_id(0) // blocks
    dtype: tl.constexpr = X.dtype.element_ty
    out_row = tile * BM + tl.arange(0, BM)
    out_column = tl.program_id(0) % blocks * BN + tl.arange(0, BN)
    weight_row = (out_column if N % BN == 0 else tl.minimum(out_column, N - 1)).to(tl.int64)
    await_inputs(OVERLAP, N * K <= 1 << 22)
    if Slots is not None:
        expert = tl.load(TileExperts + tile)
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        if slot < 0:
            return
        out_row = tl.where(out_row % BM == 0, tile, -1) if TilePairs is None else tl.load(TilePairs + out_row)
        weight_row += slot.to(tl.int64) * N
    used = (out_row >= 0) & (out_row < rows)
    x_rows = X + (out_row // PAIRS_PER_INPUT).to(tl.int64)[:, None] * K
    code_rows, scale_rows = row_starts(Codes, weight_row, WORDS, PANELS), row_starts(Scales, weight_row, GROUPS, PANELS)

    steps: tl.constexpr = (K + BK - 1) // BK
    share: tl.constexpr = (steps + SPLIT - 1) // SPLIT
    sums = tl.zeros([BN, BM], tl.float32)
    for step in range(tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, steps)):
        column = step * BK + tl.arange(0, BK)[None, :]
        x = tl.load(x_rows + column, mask=used[:, None] if K % BK == 0 else used[:, None] & (column < K), other=0.0)
        w = weight_tile(code_rows, scale_rows, TABLE, step, VALUES, BITS, SCALES, GROUP, K, PANELS, BK, dtype, VENDOR)
        # Weights first: the instruction wants that operand's registers interleaved, which decoding does for free.
        sums = tl.dot(_deal(w, RUN), tl.trans(_deal(x, RUN)), sums, input_precision="ieee")
    sums = tl.trans(sums)

    if SPLIT > 1:
        sums, last = _gather_splits(sums, Partials, Arrivals, tl.program_id(0), used, SPLIT)
        if last == 0:
            return
    sums *= row_factors(Factors + weight_row, TABLE, dtype, VENDOR)[None, :]
    if Bias is not None:
        sums += tl.load(Bias + weight_row).to(tl.float32)[None, :]
    pointers = Out + out_row.to(tl.int64)[:, None] * N + out_column[None, :]
    tl.store(pointers, sums.to(Out.dtype.element_ty), mask=used[:, None] & (out_column < N)[None, :])
