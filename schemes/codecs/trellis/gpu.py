"""The Viterbi search in Triton. A program keeps every window's value in its registers, and takes rings in turn.

A step's windows are [rings, edges, own, groups, parts]. A group is the states that have the same predecessors, and a
thread owns one part of it. Triton spreads the last axes over the threads, so each finds its states' best edges alone.
Loading the values would make Triton spread the edges instead, which is why they are hashed here.

Floats multiply faster than integers. An integer n under 2^24 has the same bits as the float n x 2^-149, so costs
are added as floats, exactly, and compared and masked as integers. Only hopeless paths grow beyond that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import INTERPRETED

from .code import RING, Code

_RING, _FORBIDDEN = tl.constexpr(RING), tl.constexpr(1 << 30)
_RUN = tl.constexpr(16)  # After so many steps, the costs are lowered by the least of them.
_REGISTERS_PER_SM = 1 << 16


@triton.jit
def _in_floats(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A square's bits are x^2 / 8 or x^2 / 32, so a step's errors still differ by multiples of the number of edges."""
    return x.to(tl.float32) * (2.0**-76 if BITS == 2 else 2.0**-77)


@triton.jit
def _least(costs: tl.tensor) -> tl.tensor:
    return tl.min(tl.reshape(costs, [costs.shape[0], costs.numel // costs.shape[0]]), 1)[:, None, None, None]


@triton.jit
def _step(
    Best: tl.tensor, target: tl.tensor, table: tl.tensor, states: tl.tensor, costs: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """A word of `Best` gets the best edges into the states of a part."""
    rings: tl.constexpr = costs.shape[0]
    own: tl.constexpr = costs.shape[1]
    groups: tl.constexpr = costs.shape[2]
    parts: tl.constexpr = costs.shape[3]
    edges: tl.constexpr = 1 << BITS
    miss = table - _in_floats(target, BITS)[:, None, None, None, None]
    # The low bits get the edge's number, less what every squared error has there.
    shared = 0 if BITS == 2 else (target * target >> 5 & edges - 1)[:, None, None, None]
    before = tl.reshape(tl.permute(costs + (states // groups - shared), [0, 2, 3, 1]), [rings, edges, groups])
    totals = tl.fma(miss, miss, before.to(tl.float32, bitcast=True)[:, :, None, :, None])
    marked = tl.min(totals.to(tl.int32, bitcast=True), 1)
    word = tl.sum((marked & edges - 1) << tl.arange(0, own)[None, :, None, None] * BITS, 1)
    tl.store(Best[:, None, None] + (tl.arange(0, groups)[:, None] * parts + tl.arange(0, parts)[None, :])[None], word)
    return marked & -edges


@triton.jit
def _word(Best: tl.tensor, step: tl.tensor, state: tl.tensor, STATES: tl.constexpr, OWN: tl.constexpr) -> tl.tensor:
    return tl.load(Best + (step * (STATES // OWN) + state // OWN)).to(tl.uint32)


@triton.jit
def _predecessor(
    word: tl.tensor, state: tl.tensor, BITS: tl.constexpr, STATES: tl.constexpr, OWN: tl.constexpr
) -> tl.tensor:
    return ((word >> state % OWN * BITS & (1 << BITS) - 1) * STATES + state) >> BITS


@triton.jit
def _forward(
    Targets: tl.tensor, Best: tl.tensor, table: tl.tensor, states: tl.tensor, costs: tl.tensor,
    BITS: tl.constexpr, FIRST: tl.constexpr, STEPS: tl.constexpr, Old: tl.tensor, Symbols: tl.tensor, state: tl.tensor,
    TRACES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the weight FIRST backwards. It hides the latency of the ring before's traceback, if it TRACES that too."""
    own: tl.constexpr = costs.shape[1]
    count: tl.constexpr = states.numel
    target, word = tl.load(Targets + FIRST), state
    if TRACES:
        word = _word(Old, _RING - 1, state, count, own)
    run: tl.constexpr = min(_RUN, STEPS)
    for begin in range(0, STEPS, run):
        costs -= _least(costs) - (1 << BITS)
        for step in range(begin, begin + run):
            if TRACES:
                tl.store(Symbols + step, state & (1 << BITS) - 1)
                state = _predecessor(word, state, BITS, count, own)
                word = _word(Old, _RING - 1 & _RING - 2 - step, state, count, own)
            following = tl.load(Targets + (_RING - 1 & FIRST - 1 - step))
            costs = _step(Best + step * (count // own), target, table, states, costs, BITS)
            target = following
    tl.debug_barrier()
    return costs


# Were `Best` known to be aligned, Triton would move words between threads for wider stores.
@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["Best"])
def _viterbi_kernel(
    Targets: tl.tensor, Best: tl.tensor, Symbols: tl.tensor, total: tl.tensor, MULTIPLIER: tl.constexpr,
    BITS: tl.constexpr, STATES: tl.constexpr, SEAM: tl.constexpr, OWN: tl.constexpr, RINGS: tl.constexpr,
    SEVERAL: tl.constexpr,  # whether a program takes several turns
) -> None:  # fmt: skip
    edges: tl.constexpr = 1 << BITS
    states = (
        tl.arange(0, OWN)[None, :, None, None]
        + tl.arange(0, STATES // edges)[None, None, :, None] * edges
        + tl.arange(0, edges // OWN)[None, None, None, :] * OWN
    )
    hashed = (tl.arange(0, edges)[None, :, None, None, None] * STATES + states[:, None]).to(tl.uint32) * MULTIPLIER
    pairs = (hashed & 0xFF00FF) + (hashed >> 8 & 0xFF00FF)
    table = _in_floats(((((pairs & 0xFFFF) + (pairs >> 16) + 3) >> 2).to(tl.int32) - 128) * 2 * edges, BITS)
    slots = tl.program_id(0) * RINGS + tl.arange(0, RINGS)
    Old = Best + (slots + SEVERAL * tl.num_programs(0) * RINGS) * (_RING * STATES // OWN)
    Best += slots * (_RING * STATES // OWN)
    # The first turn has no ring before it. What it traces instead, the second writes over.
    was, last = tl.minimum(slots, total - 1).to(tl.int64) * _RING, tl.zeros([RINGS], tl.uint32)
    start = tl.zeros([RINGS, OWN, STATES // edges, edges // OWN], tl.int32)
    for first in range(tl.program_id(0) * RINGS, total, tl.num_programs(0) * RINGS):
        at = tl.minimum(first + tl.arange(0, RINGS), total - 1).to(tl.int64) * _RING
        costs = _forward(Targets + at, Best, table, states, start, BITS, SEAM - 1, 2 * SEAM, Old, Symbols, last, False)
        state = tl.reshape(_least(tl.where(costs == _least(costs), states, STATES)), [RINGS]).to(tl.uint32)
        for back in range(SEAM):
            state = _predecessor(_word(Best, 2 * SEAM - 1 - back, state, STATES, OWN), state, BITS, STATES, OWN)
        tl.debug_barrier()
        costs = tl.where(states == state.to(tl.int32)[:, None, None, None], start, _FORBIDDEN)
        _forward(Targets + at, Best, table, states, costs, BITS, _RING - 1, _RING, Old, Symbols + was, last, SEVERAL)
        was, last, Old, Best = at, state, Best, Old
    for weight in range(_RING):
        tl.store(Symbols + was + weight, last & edges - 1)
        last = _predecessor(_word(Old, _RING - 1 - weight, last, STATES, OWN), last, BITS, STATES, OWN)


def viterbi(code: Code, targets: Tensor) -> Tensor:
    card, nvidia = torch.cuda.get_device_properties(targets.device) if targets.is_cuda else None, not torch.version.hip
    # With two registers a window, an NVIDIA SM has room for two programs or more, which fill each other's waits.
    windows = 128 if nvidia and code.window > 12 and code.bits > 2 else 64
    threads, own = (1 << code.window) // windows, min(1 << code.bits, windows >> code.bits)
    word = torch.uint8 if own * code.bits <= 8 else torch.int16 if own * code.bits <= 16 else torch.int32
    # The interpreter's cost is per program, so it takes many rings at once.
    rings = min(triton.next_power_of_2(len(targets)), (1 << 20) >> code.window) if INTERPRETED else 1
    resident = _REGISTERS_PER_SM // (2 << code.window) * card.multi_processor_count if card else 1
    programs = min(triton.cdiv(len(targets), rings), resident)
    several = len(targets) > programs * rings
    best = targets.new_empty(programs * rings * (1 + several), RING, code.states // own, dtype=word)
    symbols = torch.empty_like(targets, dtype=torch.uint8)
    _viterbi_kernel[(programs,)](
        targets, best, symbols, len(targets), code.multiplier, code.bits, code.states, code.seam, own, rings, several,
        num_warps=threads // (card.warp_size if card else 32),
        enable_fp_fusion=False,  # It would scale the table in every step.
        **{"maxnreg": min(2 * windows, 255)} if nvidia else {},
    )  # fmt: skip
    return symbols
