"""The Viterbi search in Triton. A program searches one ring at a time, with every window's value in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .code import RING, Code, values
from .reference import FORBIDDEN, START

_RING = tl.constexpr(RING)
_START, _FORBIDDEN = tl.constexpr(START), tl.constexpr(FORBIDDEN)
_PROGRAMS_PER_SM = 3  # Each needs a byte for every state of every step.


@triton.jit
def _forward(
    Targets: tl.tensor, Best: tl.tensor, table: tl.tensor, costs: tl.tensor, FIRST: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """From the weight FIRST backwards. `costs` is [states / edges, edges], and `table` has that for each edge."""
    edges: tl.constexpr = table.shape[0]
    upper: tl.constexpr = table.shape[1]
    state = tl.arange(0, upper)[:, None] * edges + tl.arange(0, edges)[None, :]
    target = tl.load(Targets + FIRST)
    for step in range(STEPS):
        miss = table - target
        target = tl.load(Targets + ((FIRST - 1 - step) & _RING - 1))
        marked = tl.min(miss * miss + tl.reshape(costs | state // upper, [edges, upper])[:, :, None], 0)
        tl.store(Best + step * (upper * edges) + state, (marked & edges - 1).to(tl.uint8))
        costs = marked & -edges
    tl.debug_barrier()
    return costs


@triton.jit(do_not_specialize=["rings"])
def _viterbi_kernel(
    Targets: tl.tensor, Table: tl.tensor, Best: tl.tensor, Symbols: tl.tensor, rings: tl.tensor,
    BITS: tl.constexpr, STATES: tl.constexpr, SEAM: tl.constexpr,
) -> None:  # fmt: skip
    edges: tl.constexpr = 1 << BITS
    states = tl.arange(0, STATES // edges)[:, None] * edges + tl.arange(0, edges)[None, :]
    table = tl.load(Table + tl.arange(0, edges)[:, None, None] * STATES + states[None, :, :]) << BITS + 1
    Best += tl.program_id(0) * (_RING * STATES)
    for ring in range(tl.program_id(0), rings, tl.num_programs(0)):
        own = Targets + ring * _RING
        costs = _forward(own, Best, table, tl.zeros_like(states) + _START, SEAM - 1, 2 * SEAM)
        state = tl.min(tl.where(costs == tl.min(costs), states, STATES))
        for back in range(SEAM):
            state = (tl.load(Best + (2 * SEAM - 1 - back) * STATES + state).to(tl.int32) * STATES + state) >> BITS
        tl.debug_barrier()
        _forward(own, Best, table, tl.where(states == state, _START, _FORBIDDEN), _RING - 1, _RING)
        for weight in range(_RING):
            tl.store(Symbols + ring * _RING + weight, (state & edges - 1).to(tl.uint8))
            state = (tl.load(Best + (_RING - 1 - weight) * STATES + state).to(tl.int32) * STATES + state) >> BITS
        tl.debug_barrier()


def viterbi(code: Code, targets: Tensor) -> Tensor:
    card = torch.cuda.get_device_properties(targets.device) if targets.is_cuda else None
    programs = min(len(targets), _PROGRAMS_PER_SM * (card.multi_processor_count if card else 1))
    best = targets.new_empty(programs, RING, code.states, dtype=torch.uint8)
    symbols = torch.empty_like(targets, dtype=torch.uint8)
    # No more threads than fours of states, or a state's edges would be spread over several.
    threads = min(code.states // 4, 16 << code.bits)
    _viterbi_kernel[(programs,)](
        targets, values(code, targets.device), best, symbols, len(targets), code.bits, code.states, code.seam,
        num_warps=threads // (card.warp_size if card else 32),
    )  # fmt: skip
    return symbols
