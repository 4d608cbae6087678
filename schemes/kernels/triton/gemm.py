"""One GEMM kernel: for decode and for prefill, for a linear layer and, as a grouped GEMM, for routed experts."""

import triton
import triton.language as tl

from .dequant import load_row_scales, row_starts, tile_rows, weight_tile
from .epilogue import arrives_last, store_outputs, sum_of_parts
from .inputs import PROLOGUE_COLUMNS
from .pdl import pdl_trigger, pdl_wait
from .tiles import as_operand, mma_order
from .trellis import without_offset


@triton.jit
def _load_sums(Sums: tl.tensor, row: tl.tensor, used: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """With split-K, the first program takes them all."""
    count: tl.constexpr = (K + PROLOGUE_COLUMNS - 1) // PROLOGUE_COLUMNS
    part = tl.arange(0, triton.next_power_of_2(count))[None, :]
    return tl.load(Sums + row[:, None] * count + part, used[:, None] & (part < count) & (tl.program_id(2) == 0), 0.0)


@triton.jit
def _tile(
    tensors: tl.tuple, rows: tl.tuple, out_row: tl.tensor, out_column: tl.tensor, m: tl.tensor,
    N: tl.tensor, PAIRS_PER_INPUT: tl.constexpr, W: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr,
    RUN: tl.constexpr, ORDERED: tl.constexpr, MMAS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    X, TokenScales, Sums, Codes, Scales, RowScales, OutputBalance, Factors, Bias, Out, Partials, Counters = tensors
    K: tl.constexpr = W.k
    dtype: tl.constexpr = X.dtype.element_ty
    used = (out_row >= 0) & (out_row < m)
    # Loaded before the main loop, which hides their latency. A tall tile has no registers to spare.
    early: tl.constexpr = out_row.shape[0] <= 32
    x_row = out_row // PAIRS_PER_INPUT
    if not early:  # Masks would cost more than reading other rows. If those were all one, L2 would serialize the reads.
        x_row = tl.where(used, x_row, tl.arange(0, out_row.shape[0]) % (m // PAIRS_PER_INPUT))
    x_rows = X + x_row.to(tl.int64)[:, None] * K
    first, within = rows
    starts, weight_row = row_starts(Codes + first * W.words, Scales + first * W.groups, within, W), first + within
    factors = tl.load(Factors + weight_row) if tl.int8 == dtype else 1.0
    row_scales = load_row_scales(RowScales + weight_row, W, dtype)
    if OutputBalance is not None and early:
        balance = tl.load(OutputBalance + weight_row)
    if Sums is not None and early:
        sums = _load_sums(Sums, out_row // PAIRS_PER_INPUT, used, K)

    steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    share: tl.constexpr = (steps + SPLIT_K - 1) // SPLIT_K
    acc = tl.zeros([weight_row.shape[0], out_row.shape[0]], tl.int32 if tl.int8 == dtype else tl.float32)
    for step in range(tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, steps)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        if early or K % BLOCK_K > 0:
            x = tl.load(x_rows + column, used[:, None] if K % BLOCK_K == 0 else used[:, None] & (column < K), 0)
        else:
            x = tl.load(x_rows + column)
        w = as_operand(weight_tile(starts, factors, step, W, BLOCK_K, dtype), RUN)
        # Weights first: the MMA wants that operand's registers interleaved, which dequantizing does for free.
        acc = tl.dot(w, tl.trans(mma_order(x, 0 if ORDERED else RUN)), acc, "ieee", out_dtype=acc.dtype)
    pdl_trigger(PDL)
    if Sums is not None:
        if not early:
            sums = _load_sums(Sums, out_row // PAIRS_PER_INPUT, used, K)
        acc = without_offset(acc, tl.sum(sums, 1), dtype)
    result = tl.trans(acc.to(tl.float32) * (row_scales / factors)[:, None])

    if arrives_last(result, Partials, Counters, used, SPLIT_K):
        result = sum_of_parts(result, Partials, Counters, used, SPLIT_K)
        if TokenScales is not None:
            result *= tl.load(TokenScales + out_row // PAIRS_PER_INPUT, mask=used, other=0.0)[:, None]
        if OutputBalance is None:
            store_outputs(result, None, Bias, Out, out_row, out_column, used, N, MMAS)
        else:
            own = balance if early else tl.load(OutputBalance + weight_row)
            store_outputs(result, own, Bias, Out, out_row, out_column, used, N, MMAS)


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(
    X: tl.tensor,  # [M / PAIRS_PER_INPUT, K]
    TokenScales: tl.tensor,  # [M / PAIRS_PER_INPUT] if X is int8, else None
    Sums: tl.tensor,  # [M / PAIRS_PER_INPUT, K / PROLOGUE_COLUMNS] for `without_offset`, or None
    Codes: tl.tensor,  # [B, N, words]
    Scales: tl.tensor,  # [B, N, groups]
    RowScales: tl.tensor,  # [B, N]
    OutputBalance: tl.tensor,  # [B, N], or None
    Factors: tl.tensor,  # [B, N], or None
    Bias: tl.tensor,  # [N]
    Out: tl.tensor,  # [M, N]
    Partials: tl.tensor,  # [tiles, SPLIT_K, BLOCK_M, BLOCK_N]
    Counters: tl.tensor,  # [tiles]
    TileExperts: tl.tensor,  # [M tiles]
    TilePairs: tl.tensor,  # [M tiles, BLOCK_M]
    Slots: tl.tensor,  # [experts]
    m: tl.tensor,
    N: tl.tensor,
    RAGGED: tl.constexpr,  # whether N ends inside a tile
    PAIRS_PER_INPUT: tl.constexpr,
    W: tl.constexpr,  # a WeightLayout
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    RUN: tl.constexpr,  # of `mma_order`
    ORDERED: tl.constexpr,  # whether X is in that order already
    MMAS: tl.constexpr,  # of `hadamard`
    PROLOGUE: tl.constexpr,  # whether one ran just before, so that the routes are older
    PDL: tl.constexpr,
) -> None:
    """Out = X times the transposed weights. With `Slots`, each M tile has its own expert's weights."""
    n_tiles = tl.cdiv(N, BLOCK_N)
    tile, n_tile = tl.program_id(0) // n_tiles, tl.program_id(0) % n_tiles
    if Slots is None and BLOCK_M >= 128:  # Programs that run together share their weights in L2.
        tile, n_tile = tl.swizzle2d(tile, n_tile, tl.num_programs(0) // n_tiles, n_tiles, 2048 // BLOCK_M)
    out_row = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    out_column = n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    first, within = tile_rows(n_tile, N, BLOCK_N, RAGGED)
    rows = first.to(tl.int64), within
    early: tl.constexpr = Slots is None or PROLOGUE
    pdl_wait(0 if early else PDL)
    if Slots is not None:
        expert = tl.load(TileExperts + tile, cache_modifier=".cg")
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        rows = first + tl.maximum(slot, 0).to(tl.int64) * N, within
    pdl_wait(PDL if early else 0)
    tensors = X, TokenScales, Sums, Codes, Scales, RowScales, OutputBalance, Factors, Bias, Out, Partials, Counters
    if Slots is not None:
        if slot < 0:
            return
        if TilePairs is None:
            out_row = tl.where(out_row % BLOCK_M == 0, tile, -1)
        else:
            pairs = TilePairs + tile * BLOCK_M
            # An expert's last tile is often less than half full.
            if BLOCK_M >= 64 and tl.load(pairs + BLOCK_M // 2) < 0:
                few = tl.load(pairs + tl.arange(0, BLOCK_M // 2))
                _tile(tensors, rows, few, out_column, m, N, PAIRS_PER_INPUT, W, BLOCK_K, 1, RUN, ORDERED, MMAS, PDL)
                return
            out_row = tl.load(TilePairs + out_row)
    _tile(tensors, rows, out_row, out_column, m, N, PAIRS_PER_INPUT, W, BLOCK_K, SPLIT_K, RUN, ORDERED, MMAS, PDL)
