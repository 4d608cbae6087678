"""A GEMM's epilogue: the sum over a split K, a trellis's rotation of the outputs, and the bias."""

import triton
import triton.language as tl

from .convert import reciprocal
from .dequant import rotate_outputs


@triton.jit
def _parts(Partials: tl.tensor, tile: tl.tensor, SPLIT_K: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, tile.shape[0])[:, None] * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    return Partials + tl.program_id(0) * (SPLIT_K * tile.numel) + cells


@triton.jit
def arrives_last(
    part: tl.tensor, Partials: tl.tensor, Counters: tl.tensor, used: tl.tensor, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """Leaves this program's part of a split-K tile for the last one to arrive."""
    last = True
    if SPLIT_K > 1:
        tl.store(_parts(Partials, part, SPLIT_K) + tl.program_id(2) * part.numel, part, mask=used[:, None])
        tl.debug_barrier()
        last = tl.atomic_add(Counters + tl.program_id(0), 1, sem="acq_rel") == SPLIT_K - 1
    return last


@triton.jit
def sum_of_parts(
    own: tl.tensor, Partials: tl.tensor, Counters: tl.tensor, used: tl.tensor, SPLIT_K: tl.constexpr
) -> tl.tensor:
    """In a fixed order. Started from zeros in the MMA's layout, it would wait for each load in turn."""
    total = own
    if SPLIT_K > 1:
        tl.store(Counters + tl.program_id(0), 0)
        parts = _parts(Partials, own, SPLIT_K)
        total = tl.load(parts, mask=used[:, None], other=0.0, volatile=True)
        for part in tl.static_range(1, SPLIT_K):
            total += tl.load(parts + part * own.numel, mask=used[:, None], other=0.0, volatile=True)
    return total


@triton.jit
def store_outputs(
    tile: tl.tensor, balance: tl.tensor, Bias: tl.tensor, Out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    used: tl.tensor, N: tl.tensor, MMAS: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue, for a float32 tile [BLOCK_M, BLOCK_N] that has its scales. Without a `balance` none is rotated."""
    if balance is not None:
        tile = rotate_outputs(tile, MMAS) * reciprocal(balance)[None, :]
    if Bias is not None:
        tile += tl.load(Bias + tl.minimum(out_column, N - 1)).to(tl.float32)[None, :]
    pointers = Out + out_row.to(tl.int64)[:, None] * N + out_column[None, :]
    tl.store(pointers, tile.to(Out.dtype.element_ty), mask=used[:, None] & (out_column < N)[None, :])
