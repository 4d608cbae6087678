"""The Viterbi search in plain torch. It is in integers, so the fast versions give exactly its symbols.

It runs from a ring's last weight to its first, since each symbol then enters the window at the low end. The ring
must close (tail-biting): a short search across the seam fixes the state there, and the real one starts and ends in it.
"""

import torch
from torch import Tensor

from .code import RING, Code, values

# Costs start at the lowest int32, which with targets up to LARGEST_TARGET values leaves room for any ring's.
START, FORBIDDEN, LARGEST_TARGET = -(1 << 31), -(1 << 30), 120
# Targets are multiples of this, so that every squared error is one of the number of edges. It adds 0.1% to the MSE.
GRAIN = 8


def _forward(targets: Tensor, table: Tensor, costs: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The costs [tiles, states] after the last step, and each step's best edge into each state."""
    edges, best = len(table), []
    numbers = torch.arange(edges, dtype=torch.int32, device=table.device).view(-1, 1, 1)
    for target in targets.T:
        # Edge e into state s has the window e * states + s, and comes from that window without its newest symbol.
        miss = table - target.view(-1, 1, 1, 1)
        marked = (miss * miss + (costs.view(len(costs), edges, -1, 1) | numbers)).amin(1).flatten(1)
        costs = marked & -edges
        best.append((marked & edges - 1).to(torch.uint8))
    return costs, best


def _traceback(code: Code, state: Tensor, best: list[Tensor]) -> list[Tensor]:
    """The states [tiles, 1] from the last step backwards."""
    states = [state]
    for edges in reversed(best):
        states.append((edges.gather(1, states[-1]).long() * code.states + states[-1]) >> code.bits)
    return states


def viterbi(code: Code, targets: Tensor) -> Tensor:
    """The uint8 symbols [tiles, 256] whose values, times `code.level`, lie nearest to the int32 targets."""
    edges, targets = 1 << code.bits, targets.flip(1)
    table = (values(code, targets.device) * code.level).view(edges, -1, edges)
    start = targets.new_full((len(targets), code.states), START)
    costs, best = _forward(targets.roll(code.seam, 1)[:, : 2 * code.seam], table, start)
    seam = _traceback(code, costs.argmin(1, keepdim=True), best)[code.seam]
    _, best = _forward(targets, table, torch.full_like(start, FORBIDDEN).scatter_(1, seam, START))
    return (torch.cat(_traceback(code, seam, best)[:RING], 1) & edges - 1).to(torch.uint8)
