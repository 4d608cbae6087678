"""Around the experts' products: tiles of one expert's tokens before, each token's weighted sum after.

A pair is one token's choice of one expert.
"""

import triton
import triton.language as tl


@triton.jit
def _first_tile(pairs_before: tl.tensor, expert: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """Either bound leaves each expert enough tiles, so no program needs another's result."""
    return tl.minimum(pairs_before, pairs_before // BM + expert)


@triton.jit(do_not_specialize=["pairs", "tiles"])
def route_kernel(
    Experts: tl.tensor, TileExperts: tl.tensor, TilePairs: tl.tensor, pairs: tl.tensor, tiles: tl.tensor,
    BM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert. Unused tiles and rows get -1."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before, count = 0, 0
    for first in range(0, pairs, BLOCK):
        chosen = tl.load(Experts + first + lanes, mask=first + lanes < pairs, other=-1)
        before += tl.sum(((chosen >= 0) & (chosen < expert)).to(tl.int32))
    start = _first_tile(before, expert, BM)
    for first in range(0, pairs, BLOCK):
        mine = (tl.load(Experts + first + lanes, mask=first + lanes < pairs, other=-1) == expert).to(tl.int32)
        tl.store(TilePairs + start * BM + count + tl.cumsum(mine, 0) - 1, first + lanes, mask=mine > 0)
        count += tl.sum(mine)
    used, rest = (count + BM - 1) // BM, count + tl.arange(0, BM)
    tl.store(TilePairs + start * BM + rest, -1, mask=rest < used * BM)
    end = tl.where(expert == tl.num_programs(0) - 1, tiles, _first_tile(before + count, expert + 1, BM))
    for first in range(start, end, BLOCK):
        tile = first + lanes
        tl.store(TileExperts + tile, tl.where(tile < start + used, expert, -1), mask=tile < end)


@triton.jit
def combine_kernel(
    Results: tl.tensor, Weights: tl.tensor, Experts: tl.tensor, Local: tl.tensor, Out: tl.tensor,
    N: tl.constexpr, TOP: tl.constexpr, PADDED_TOP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Experts that another rank holds count for nothing here."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TOP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair = token * TOP + choice
    expert = tl.load(Experts + pair, mask=choice < TOP, other=-1)
    here = tl.load(Local + expert, mask=expert >= 0, other=-1) >= 0
    weights = tl.load(Weights + pair, mask=here, other=0.0).to(tl.float32)
    results = tl.load(Results + pair[:, None] * N + column, mask=here[:, None] & (column < N)[None, :], other=0.0)
    total = tl.sum(results.to(tl.float32) * weights[:, None], 0)
    tl.store(Out + token * N + column, total.to(Out.dtype.element_ty), mask=column < N)
