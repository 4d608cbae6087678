"""Rearranges tiles along K. Within a thread's registers, none of this costs an instruction."""

import triton
import triton.language as tl

# The RUN of an MMA that reads no operand from registers, as on sm100.
FROM_MEMORY = tl.constexpr(-1)


@triton.jit
def interleave(tiles: tl.tuple) -> tl.tensor:
    """Up to eight tiles [N, K] to one [N, count K], whose column count i + j is column i of `tiles[j]`."""
    for _ in tl.static_range(3):
        if len(tiles) > 1:
            joined: tl.tuple = ()
            for i in tl.static_range(len(tiles) // 2):
                pairs = tl.join(tiles[i], tiles[i + len(tiles) // 2])
                joined += (tl.reshape(pairs, [pairs.shape[0], pairs.shape[1] * 2]),)
            tiles = joined
    return tiles[0]


@triton.jit
def repeat(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    wide = tl.broadcast_to(tile[:, :, None], [tile.shape[0], tile.shape[1], TIMES])
    return tl.reshape(wide, [tile.shape[0], tile.shape[1] * TIMES])


@triton.jit
def transpose_runs(tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Takes each row as matrices [HEIGHT, WIDTH] of runs of columns, and transposes those."""
    cut = tl.reshape(tile, [tile.shape[0], tile.shape[1] // (HEIGHT * WIDTH * RUN), HEIGHT, WIDTH, RUN])
    return tl.reshape(tl.permute(cut, [0, 1, 3, 2, 4]), tile.shape)


@triton.jit
def mma_order(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Permutes a tile so that each thread of an MMA gets 32 neighbouring columns.

    The MMA deals columns to four threads, RUN at a time. With whole words and groups in one thread,
    the weights are dequantized where they are used, and never pass through shared memory.
    """
    if RUN > 0:
        if RUN > 2 and tile.dtype != tl.int8:  # One MMA takes the same pair of two runs: let those be neighbours.
            tile = transpose_runs(tile, RUN // 2, 2, 2)
        tile = transpose_runs(tile, 4, 32 // RUN, RUN)
    return tile


@triton.jit
def as_operand(weights: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Triton would move a last reshape into shared memory, where no layout fits it. A copy hides the reshape."""
    if RUN == FROM_MEMORY:
        pack: tl.constexpr = 32 // weights.dtype.primitive_bitwidth
        weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], weights.dtype, True, pack)
    return mma_order(weights, RUN)
