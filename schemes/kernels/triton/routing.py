"""Around the experts' grouped GEMMs: what vLLM's `moe_align_block_size` does before, and its `moe_sum` after.

A pair is one token's choice of one expert: an index into the flattened `topk_ids` [tokens, top_k].
"""

import triton
import triton.language as tl

from .pdl import pdl_wait


@triton.jit
def _first_tile(pairs_before: tl.tensor, expert: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Either bound leaves each expert enough tiles, so no program needs another's result."""
    return tl.minimum(pairs_before, pairs_before // BLOCK_M + expert)


@triton.jit(do_not_specialize=["pairs", "tiles"])
def route_kernel(
    TopkIds: tl.tensor, TileExperts: tl.tensor, TilePairs: tl.tensor, Positions: tl.tensor, pairs: tl.tensor,
    tiles: tl.tensor, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts the pairs into M tiles, with one program for each expert. Unused tiles, rows and pairs get -1."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before, count = 0, 0
    for first in range(0, pairs, BLOCK):
        ids = tl.load(TopkIds + first + lanes, mask=first + lanes < pairs, other=-1)
        before += tl.sum(((ids >= 0) & (ids < expert)).to(tl.int32))
    start = _first_tile(before, expert, BLOCK_M)
    for first in range(0, pairs, BLOCK):
        ids = tl.load(TopkIds + first + lanes, mask=first + lanes < pairs, other=-1)
        mine = ids == expert
        place = count + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(TilePairs + start * BLOCK_M + place, first + lanes, mask=mine)
        if Positions is not None:
            padding = (ids < 0) & (first + lanes < pairs) & (expert == 0)
            tl.store(Positions + first + lanes, tl.where(mine, before + place, -1), mask=mine | padding)
        count += tl.sum(mine.to(tl.int32))
    used, rest = (count + BLOCK_M - 1) // BLOCK_M, count + tl.arange(0, triton.next_power_of_2(BLOCK_M))
    tl.store(TilePairs + start * BLOCK_M + rest, -1, mask=rest < used * BLOCK_M)
    end = tl.where(expert == tl.num_programs(0) - 1, tiles, _first_tile(before + count, expert + 1, BLOCK_M))
    for first in range(start, end, BLOCK):
        tile = first + lanes
        tl.store(TileExperts + tile, tl.where(tile < start + used, expert, -1), mask=tile < end)


@triton.jit
def combine_kernel(
    Results: tl.tensor, TopkWeights: tl.tensor, TopkIds: tl.tensor, Local: tl.tensor, Out: tl.tensor,
    N: tl.constexpr, TOP_K: tl.constexpr, PADDED_TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Results [pairs, N] to Out [tokens, N]. Experts that another rank holds count for nothing here."""
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_TOP_K)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair = token * TOP_K + choice
    expert = tl.load(TopkIds + pair, mask=choice < TOP_K, other=-1, cache_modifier=".cg")
    here = tl.load(Local + expert, mask=expert >= 0, other=-1) >= 0
    weights = tl.load(TopkWeights + pair, mask=here, other=0.0, cache_modifier=".cg").to(tl.float32)
    pdl_wait(PDL)
    results = tl.load(Results + pair[:, None] * N + column, mask=here[:, None] & (column < N)[None, :], other=0.0)
    total = tl.sum(results.to(tl.float32) * weights[:, None], 0)
    tl.store(Out + token * N + column, total.to(Out.dtype.element_ty), mask=column < N)
