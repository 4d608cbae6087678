"""The kernel for one token of a linear layer, which needs no prologue.

An MMA has room for STEPS tokens, so it gets that many K steps of the one instead, and each step keeps only its own
products. A program then loads and rotates all its inputs at once, and holds them in registers.
"""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard

from .convert import reciprocal
from .dequant import load_row_scales, prefetch, row_starts, tile_rows, weight_tile
from .epilogue import arrives_last, store_outputs, sum_of_parts
from .pdl import pdl_trigger, pdl_wait
from .tiles import as_operand, mma_order
from .trellis import BFLOAT16_INPUT_GAIN, without_offset


@triton.jit
def gemv_kernel(
    X: tl.tensor,  # [K], in 16 bits
    Balance: tl.tensor,  # [K], or None
    Codes: tl.tensor,  # [N, words]
    Scales: tl.tensor,  # [N, groups]
    RowScales: tl.tensor,  # [N]
    OutputBalance: tl.tensor,  # [N], or None
    Bias: tl.tensor,  # [N]
    Out: tl.tensor,  # [N]
    Partials: tl.tensor,  # [tiles, SPLIT_K, BLOCK_N]
    Counters: tl.tensor,  # [tiles]
    N: tl.tensor,
    RAGGED: tl.constexpr,  # whether N ends inside a tile
    W: tl.constexpr,  # a WeightLayout
    STEPS: tl.constexpr,  # no fewer than a program has
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    RUN: tl.constexpr,  # of `mma_order`
    ROTATION: tl.constexpr,
    OFFSET: tl.constexpr,  # whether the products need `without_offset`
    PDL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = X.dtype.element_ty
    steps: tl.constexpr = (W.k + BLOCK_K - 1) // BLOCK_K
    share: tl.constexpr = (steps + SPLIT_K - 1) // SPLIT_K
    held: tl.constexpr = triton.next_power_of_2(share)
    start, runs = tl.program_id(2) * share, tl.arange(0, held * BLOCK_K // ROTATION)
    column = start * BLOCK_K + runs[:, None] * ROTATION + tl.arange(0, ROTATION)[None, :]
    inside = column < tl.minimum((start + share) * BLOCK_K, W.k)
    # Before the prefetch, or it would queue behind that.
    balance = None if Balance is None else tl.load(Balance + column, mask=inside, other=1.0)
    first, within = tile_rows(tl.program_id(0), N, BLOCK_N, RAGGED)
    first = first.to(tl.int64)
    starts = row_starts(Codes + first * W.words, Scales + first * W.groups, within, W)
    row_scales = load_row_scales(RowScales + first + within, W, dtype)
    output_balance = None if OutputBalance is None else tl.load(OutputBalance + first + within)
    prefetch(Codes + first * W.words, within, start * BLOCK_K, W)

    pdl_wait(PDL)
    x = tl.load(X + column, mask=inside, other=0.0)
    if Balance is not None:
        rotated = hadamard(x.to(tl.float32) * reciprocal(balance))
        x = (rotated * BFLOAT16_INPUT_GAIN if OFFSET and tl.bfloat16 == dtype else rotated).to(dtype)
    if OFFSET:
        total = tl.sum(x.to(tl.float32))
    by_step = tl.broadcast_to(tl.reshape(x, [1, held, BLOCK_K]), [STEPS // held, held, BLOCK_K])
    operand = tl.trans(mma_order(tl.reshape(by_step, [STEPS, BLOCK_K]), RUN))

    acc = tl.zeros([BLOCK_N, STEPS], tl.float32)
    for turn in range(tl.minimum(share, steps - start)):
        w = as_operand(weight_tile(starts, 1.0, start + turn, W, BLOCK_K, dtype), RUN)
        acc = tl.where(tl.arange(0, STEPS)[None, :] == turn, tl.dot(w, operand, acc), acc)
    pdl_trigger(PDL)
    products = tl.sum(acc, 1, keep_dims=True)
    if OFFSET:
        products = without_offset(products, total[None], dtype)
    result = tl.trans(products * row_scales[:, None])

    out_row, out_column = tl.arange(0, 1), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    if arrives_last(result, Partials, Counters, out_row == 0, SPLIT_K):
        result = sum_of_parts(result, Partials, Counters, out_row == 0, SPLIT_K)
        store_outputs(result, output_balance, Bias, Out, out_row, out_column, out_row == 0, N, 0)
