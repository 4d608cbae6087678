"""The Viterbi search in Triton. A program keeps every window's value in its registers, and takes rings in turn.

A step's windows are [rings, edges, own, groups, parts]. A group is the states that have the same predecessors, and a
thread owns one part of it. Triton spreads the last axes over the threads, so each finds its states' best edges alone.
Loading the values would make Triton spread the edges instead, which is why they are hashed here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import INTERPRETED

from .code import RING, Code
from .reference import FORBIDDEN, START

_RING, _BIAS = tl.constexpr(RING), tl.constexpr(1 << 14)
_START, _FORBIDDEN = tl.constexpr(START), tl.constexpr(FORBIDDEN)
# So two programs or more share an SM, and one searches while another waits for its traceback's loads.
_WINDOWS_PER_THREAD, _REGISTERS_PER_THREAD, _THREADS_PER_SM = 64, 128, 512


@triton.jit
def _distance(a: tl.tensor, b: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """An int32 with the same square as a - b. Both are smaller than _BIAS."""
    if NVIDIA:
        # Subtracting integers would compete with multiplying them for one pipe. Small positive ones read as subnormal
        # floats, whose difference is exact, and its sign bit drops out of the square.
        a, b = (a + _BIAS).to(tl.float32, bitcast=True), (b + _BIAS).to(tl.float32, bitcast=True)
        return (a - b).to(tl.int32, bitcast=True)
    else:
        return a - b.to(tl.int16)  # Known to be short, it gets AMD's faster 24-bit multiplication.


@triton.jit
def _forward(
    Targets: tl.tensor, Best: tl.tensor, table: tl.tensor, states: tl.tensor, costs: tl.tensor,
    BITS: tl.constexpr, FIRST: tl.constexpr, STEPS: tl.constexpr, NVIDIA: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """From the weight FIRST backwards. A word of `Best` gets the best edges into the states of a part."""
    rings: tl.constexpr = costs.shape[0]
    own: tl.constexpr = costs.shape[1]
    groups: tl.constexpr = costs.shape[2]
    parts: tl.constexpr = costs.shape[3]
    edges: tl.constexpr = 1 << BITS
    Best = Best[:, None, None] + (tl.arange(0, groups)[:, None] * parts + tl.arange(0, parts)[None, :])[None, :, :]
    target = tl.load(Targets + FIRST)
    for step in range(STEPS):
        miss = _distance(table, target[:, None, None, None, None], NVIDIA)
        target = tl.load(Targets + (_RING - 1 & FIRST - 1 - step))
        before = tl.reshape(tl.permute(costs | states // groups, [0, 2, 3, 1]), [rings, edges, groups])
        marked = tl.min(miss * miss + before[:, :, None, :, None], 1)
        word = tl.sum((marked & edges - 1) << tl.arange(0, own)[None, :, None, None] * BITS, 1)
        tl.store(Best + step * (groups * parts), word)
        costs = marked & -edges
    tl.debug_barrier()
    return costs


@triton.jit
def _predecessor(
    Best: tl.tensor, step: tl.tensor, state: tl.tensor, BITS: tl.constexpr, STATES: tl.constexpr, OWN: tl.constexpr
) -> tl.tensor:
    word = tl.load(Best + step * (STATES // OWN) + state // OWN).to(tl.uint32)
    return ((word >> state % OWN * BITS & (1 << BITS) - 1) * STATES + state) >> BITS


# Were `Best` known to be aligned, Triton would move words between threads for wider stores.
@triton.jit(do_not_specialize=["total"], do_not_specialize_on_alignment=["Best"])
def _viterbi_kernel(
    Targets: tl.tensor, Best: tl.tensor, Symbols: tl.tensor, total: tl.tensor, MULTIPLIER: tl.constexpr,
    BITS: tl.constexpr, STATES: tl.constexpr, SEAM: tl.constexpr, OWN: tl.constexpr, RINGS: tl.constexpr,
    NVIDIA: tl.constexpr,
) -> None:  # fmt: skip
    edges: tl.constexpr = 1 << BITS
    states = (
        tl.arange(0, OWN)[None, :, None, None]
        + tl.arange(0, STATES // edges)[None, None, :, None] * edges
        + tl.arange(0, edges // OWN)[None, None, None, :] * OWN
    )
    hashed = (tl.arange(0, edges)[None, :, None, None, None] * STATES + states[:, None]).to(tl.uint32) * MULTIPLIER
    pairs = (hashed & 0xFF00FF) + (hashed >> 8 & 0xFF00FF)
    table = ((((pairs & 0xFFFF) + (pairs >> 16) + 3) >> 2).to(tl.int32) - 128) << BITS + 1
    slots = tl.program_id(0) * RINGS + tl.arange(0, RINGS)
    Best += slots * (_RING * STATES // OWN)
    start = tl.full([RINGS, OWN, STATES // edges, edges // OWN], _START, tl.int32)
    for first in range(tl.program_id(0) * RINGS, total, tl.num_programs(0) * RINGS):
        at = tl.minimum(first + tl.arange(0, RINGS), total - 1).to(tl.int64) * _RING
        costs = _forward(Targets + at, Best, table, states, start, BITS, SEAM - 1, 2 * SEAM, NVIDIA)
        least = tl.min(tl.min(tl.min(costs, 1), 2), 1)[:, None, None, None]
        state = tl.min(tl.min(tl.min(tl.where(costs == least, states, STATES), 1), 2), 1).to(tl.uint32)
        for back in range(SEAM):
            state = _predecessor(Best, 2 * SEAM - 1 - back, state, BITS, STATES, OWN)
        tl.debug_barrier()
        costs = tl.where(states == state.to(tl.int32)[:, None, None, None], start, _FORBIDDEN)
        _forward(Targets + at, Best, table, states, costs, BITS, _RING - 1, _RING, NVIDIA)
        for weight in range(_RING):
            tl.store(Symbols + at + weight, state & edges - 1)
            state = _predecessor(Best, _RING - 1 - weight, state, BITS, STATES, OWN)
        tl.debug_barrier()


def viterbi(code: Code, targets: Tensor) -> Tensor:
    card = torch.cuda.get_device_properties(targets.device) if targets.is_cuda else None
    nvidia, threads = not torch.version.hip, (1 << code.window) // _WINDOWS_PER_THREAD
    own = min(1 << code.bits, _WINDOWS_PER_THREAD >> code.bits)
    word = torch.uint8 if own * code.bits <= 8 else torch.int16 if own * code.bits <= 16 else torch.int32
    # The interpreter's cost is per program, so it takes many rings at once.
    rings = min(triton.next_power_of_2(len(targets)), (1 << 20) >> code.window) if INTERPRETED else 1
    resident = _THREADS_PER_SM // threads * card.multi_processor_count if card else 1
    programs = min(triton.cdiv(len(targets), rings), resident)
    best = targets.new_empty(programs * rings, RING, code.states // own, dtype=word)
    symbols = torch.empty_like(targets, dtype=torch.uint8)
    _viterbi_kernel[(programs,)](
        targets, best, symbols, len(targets), code.multiplier, code.bits, code.states, code.seam, own, rings, nvidia,
        num_warps=threads // (card.warp_size if card else 32),
        **{"maxnreg": _REGISTERS_PER_THREAD} if nvidia else {},
    )  # fmt: skip
    return symbols
