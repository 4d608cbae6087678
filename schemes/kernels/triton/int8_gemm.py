"""The GEMM for long prompts, on weights that were first dequantized to int8. Where a card has TMA, that loads them."""

import triton
import triton.language as tl

from .epilogue import store_outputs
from .pdl import pdl_wait


@triton.jit(do_not_specialize=["m"])
def int8_gemm_kernel(
    X: tl.tensor,  # a descriptor of int8 [M, K]
    TokenScales: tl.tensor,  # [M]
    Weights: tl.tensor,  # a descriptor of int8 [N, K]
    RowScales: tl.tensor,  # [N]
    OutputBalance: tl.tensor,  # [N], or None
    Factors: tl.tensor,  # [N]
    Bias: tl.tensor,  # [N], or None
    Out: tl.tensor,  # [M, N]
    m: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    MMAS: tl.constexpr,  # of `hadamard`
    PDL: tl.constexpr,
) -> None:
    n_tiles: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0)
    # Programs that run together share their operands in L2.
    tile, n_tile = tl.swizzle2d(tile // n_tiles, tile % n_tiles, tl.cdiv(m, BLOCK_M), n_tiles, 2048 // BLOCK_M)
    pdl_wait(PDL)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for first in range(0, K, BLOCK_K):
        x, w = X.load([tile * BLOCK_M, first]), Weights.load([n_tile * BLOCK_N, first])
        acc = tl.dot(x, tl.trans(w), acc, out_dtype=tl.int32)
    out_row, out_column = tile * BLOCK_M + tl.arange(0, BLOCK_M), n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    row = out_column if N % BLOCK_N == 0 else tl.minimum(out_column, N - 1)
    scales = tl.load(RowScales + row)
    if OutputBalance is None:  # A trellis's factors are ones.
        scales /= tl.load(Factors + row)
    token_scales = tl.load(TokenScales + out_row, mask=out_row < m, other=0.0)
    result = acc.to(tl.float32) * scales[None, :] * token_scales[:, None]
    balance = None if OutputBalance is None else tl.load(OutputBalance + row)
    store_outputs(result, balance, Bias, Out, out_row, out_column, out_row < m, N, MMAS)
