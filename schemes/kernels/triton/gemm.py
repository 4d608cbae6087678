"""One GEMM kernel: for decode and for prefill, for a linear layer and, as a grouped GEMM, for routed experts."""

import triton
import triton.language as tl

from .dequant import load_row_scales, rotate_outputs, row_starts, weight_tile
from .pdl import pdl_wait


@triton.jit
def _mma_order(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Permutes a tile along K so that each thread of an MMA gets 32 neighbouring columns.

    The MMA deals columns to four threads, RUN at a time. With whole words and groups in one thread,
    the weights are dequantized where they are used, and never pass through shared memory.
    """
    if RUN > 0:
        rows: tl.constexpr = tile.shape[0]
        columns: tl.constexpr = tile.shape[1]
        if RUN == 4:  # One MMA takes the same pair of two runs: let those be neighbours.
            tile = tl.permute(tl.reshape(tile, [rows, columns // 8, 2, 2, 2]), [0, 1, 3, 2, 4])
        dealt = tl.permute(tl.reshape(tile, [rows, columns // 128, 4, 32 // RUN, RUN]), [0, 1, 3, 2, 4])
        if RUN == 8:  # One MMA takes the first and third pair of a run: let those be neighbours.
            dealt = tl.permute(tl.reshape(dealt, [rows, columns // 8, 2, 2, 2]), [0, 1, 3, 2, 4])
        tile = tl.reshape(dealt, [rows, columns])
    return tile


@triton.jit
def _reduce_split_k(
    acc: tl.tensor, Partials: tl.tensor, Counters: tl.tensor, tile: tl.tensor, used: tl.tensor, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """The last program of a tile to arrive adds up the partial results, in a fixed order."""
    size: tl.constexpr = acc.shape[0] * acc.shape[1]
    cells = tl.arange(0, acc.shape[0])[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    parts = Partials + tile * (SPLIT_K * size) + cells
    tl.store(parts + tl.program_id(2) * size, acc, mask=used[:, None])
    tl.debug_barrier()
    last = tl.atomic_add(Counters + tile, 1, sem="acq_rel") == SPLIT_K - 1
    if last:
        tl.store(Counters + tile, 0)
        acc = tl.zeros_like(acc)
        for part in tl.static_range(SPLIT_K):
            acc += tl.load(parts + part * size, mask=used[:, None], other=0.0, volatile=True)
    return acc, last


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    X: tl.tensor,  # [M / PAIRS_PER_INPUT, K]
    Codes: tl.tensor,  # [B, N, words]
    Scales: tl.tensor,  # [B, N, groups]
    RowScales: tl.tensor,  # [B, N]
    OutputBalance: tl.tensor,  # [B, N], or None
    Bias: tl.tensor,  # [N]
    Out: tl.tensor,  # [M, N]
    Partials: tl.tensor,  # [tiles, SPLIT_K, BLOCK_M, BLOCK_N]
    Counters: tl.tensor,  # [tiles]
    TileExperts: tl.tensor,  # [M tiles]
    TilePairs: tl.tensor,  # [M tiles, BLOCK_M]
    Slots: tl.tensor,  # [experts]
    m: tl.tensor,
    N: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    W: tl.constexpr,  # a WeightLayout
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Out = X times the transposed weights. With `Slots`, each M tile has its own expert's weights."""
    K: tl.constexpr = W.k
    n_tiles: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // n_tiles
    dtype: tl.constexpr = X.dtype.element_ty
    out_row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    out_column = tl.program_id(0) % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_row = (out_column if N % BLOCK_N == 0 else tl.minimum(out_column, N - 1)).to(tl.int64)
    pdl_wait(PDL, N * K <= 1 << 22)
    if Slots is not None:
        expert = tl.load(TileExperts + tile)
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        if slot < 0:
            return
        out_row = tl.where(out_row % BLOCK_M == 0, tile, -1) if TilePairs is None else tl.load(TilePairs + out_row)
        weight_row += slot.to(tl.int64) * N
    used = (out_row >= 0) & (out_row < m)
    x_rows = X + (out_row // PAIRS_PER_INPUT).to(tl.int64)[:, None] * K
    starts = row_starts(Codes, Scales, weight_row, W)

    steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    share: tl.constexpr = (steps + SPLIT_K - 1) // SPLIT_K
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, steps)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x_tile = x_rows + column
        x = tl.load(x_tile, mask=used[:, None] if K % BLOCK_K == 0 else used[:, None] & (column < K), other=0.0)
        w = weight_tile(starts, step, W, BLOCK_K, dtype)
        # Weights first: the MMA wants that operand's registers interleaved, which dequantizing does for free.
        acc = tl.dot(_mma_order(w, RUN), tl.trans(_mma_order(x, RUN)), acc, input_precision="ieee")
    acc = tl.trans(acc)

    if SPLIT_K > 1:
        acc, last = _reduce_split_k(acc, Partials, Counters, tl.program_id(0), used, SPLIT_K)
        if last == 0:
            return
    acc *= load_row_scales(RowScales + weight_row, W, dtype)[None, :]
    if OutputBalance is not None:
        acc = rotate_outputs(acc, W, dtype) * (1 / tl.load(OutputBalance + weight_row).to(tl.float32))[None, :]
    if Bias is not None:
        acc += tl.load(Bias + weight_row).to(tl.float32)[None, :]
    pointers = Out + out_row.to(tl.int64)[:, None] * N + out_column[None, :]
    tl.store(pointers, acc.to(Out.dtype.element_ty), mask=used[:, None] & (out_column < N)[None, :])
