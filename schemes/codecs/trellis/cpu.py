"""The Viterbi search in numba, with a ring in each SIMD lane.

It first tries costs of 16 bits, which are capped and so can only be too low. If the path found really costs what the
search says, it is the reference's. The few other rings are searched again in 32 bits.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from schemes import simd

from .code import RING, Code, values
from .reference import GRAIN

LANES = 32
_load = simd.loader(LANES)
# Room for the states of one edge number: 17 pages and a line, so that predecessors share no set of the TLB or cache.
_PITCH = 1089


@simd.inline
def _relax(marked: Any, before: Any, errors: Any, offset: Any) -> Any:
    return simd.smaller(marked, before + _load(errors, offset))


@simd.inline
def _states_per_word(edges: int) -> int:
    """Their best edges share 16 bits, since writing those out takes much of the time."""
    return 4 if edges <= 16 else 2


@simd.kernel
def _step(errors: Any, offsets: Any, numbers: Any, costs: Any, following: Any, least: Any, best: Any) -> None:
    """Costs are [edges, _PITCH, lanes], of which states / edges are in use along the second axis.

    The first axis is the number of the edges that leave a state, which its cost also carries in its low bits.
    `least` [2, lanes] has the lowest of `costs`, by which the `following` are lowered, and gets the lowest of those.
    """
    edges, at = len(numbers), np.uint64(0)
    upper, zero = len(offsets) // edges**2, _load(least, 0) & 0
    lowest = worst = zero - 1 >> 1  # Costs and errors stay in half of the range, so their sum cannot overflow.
    for number in range(edges):
        mark, padding = zero + number - _load(least, 0), number * (_PITCH - upper)
        for state in range(number * upper, (number + 1) * upper, 4):  # Four, which have the same predecessors.
            a = b = c = d = worst
            for edge in range(edges):
                before = _load(costs, (edge * _PITCH + state // edges) * LANES)
                a = _relax(a, before, errors, offsets[at])
                b = _relax(b, before, errors, offsets[at + np.uint64(1)])
                c = _relax(c, before, errors, offsets[at + np.uint64(2)])
                d = _relax(d, before, errors, offsets[at + np.uint64(3)])
                at += np.uint64(4)
            for own, marked in enumerate((a, b, c, d)):
                simd.store(following, (padding + state + own) * LANES, (marked & -edges) + mark)
            first, second = (a & edges - 1) + (b & edges - 1) * edges, (c & edges - 1) + (d & edges - 1) * edges
            if _states_per_word(edges) == 4:
                simd.store(best, state // 4 * LANES, first + second * edges**2)
            else:
                simd.store(best, state // 2 * LANES, first)
                simd.store(best, (state // 2 + 1) * LANES, second)
            lowest = simd.smaller(lowest, simd.smaller(simd.smaller(a, b), simd.smaller(c, d)))
    simd.store(least, LANES, (lowest & -edges) - _load(least, 0))


@simd.kernel
def _aligned(count: int, like: Any) -> Any:
    """A vector that straddles two cache lines takes twice as long to load."""
    room = np.empty(count + 64, like.dtype)
    return room[-np.int64(room.ctypes.data) % 64 // like.itemsize :][:count]


@simd.kernel
def _forward(targets: Any, gain: int, numbers: Any, offsets: Any, costs: Any, following: Any, best: Any) -> Any:
    """Takes an even number of steps in place. Returns by how much it has lowered each lane's costs."""
    edges, reach = len(numbers), int(math.sqrt((np.iinfo(costs.dtype).max + 1) // 2 // gain))
    errors, least, lowered = _aligned(256 * LANES, costs), np.zeros(2 * LANES, costs.dtype), np.zeros(LANES, np.int64)
    for step in range(len(targets)):
        target = _load(targets, step * LANES) + reach
        for value in range(256):
            # The lanes are unsigned, so one comparison caps a miss on either side.
            miss = simd.smaller(target - (value - 128) * (2 * edges // GRAIN), 2 * reach) - reach
            simd.store(errors, value * LANES, miss * miss * gain & -edges)
        _step(errors, offsets, numbers, costs, following, least, best[step])
        for lane in range(LANES):
            lowered[lane] += least[lane]
            least[lane] = least[LANES + lane]
        costs, following = following, costs
    return lowered


@simd.kernel
def _traceback(targets: Any, gain: int, numbers: Any, table: Any, best: Any, path: Any) -> Any:
    """Fills `path` [steps + 1, lanes] from its last states backwards, and returns what it really costs."""
    edges, total = len(numbers), np.zeros(LANES, np.int64)
    states, per_word, bits = len(table) // edges, _states_per_word(edges), int(math.log2(edges))
    for step in range(len(targets) - 1, -1, -1):
        for lane in range(LANES):  # In a loop of their own, these cache misses overlap.
            path[step, lane] = best[step, np.uint64(path[step + 1, lane] // per_word * LANES + lane)]
        for lane in range(LANES):
            state = path[step + 1, lane]
            window = (path[step, lane] >> state % per_word * bits & edges - 1) * states + state
            path[step, lane] = window // edges
            total[lane] += (targets[step, lane] - table[np.uint64(window)]) ** 2 * gain & -edges
    return total


@simd.kernel
def _search(targets: Any, seams: Any, gain: int, numbers: Any, table: Any, offsets: Any, room: Any, best: Any) -> Any:
    """The cheapest path, which starts and ends in the `seams` if there are any, and for which lanes it is right."""
    edges, costs, path = len(numbers), room[0], np.empty((len(targets) + 1, LANES), np.int64)
    upper, forbidden = len(table) // edges**2, np.iinfo(room.dtype).max // 2 & -edges if len(seams) else 0
    by_state = costs.reshape(edges, _PITCH, LANES)
    for number in range(edges):
        by_state[number, :upper] = forbidden + number
    for lane, seam in enumerate(seams):
        by_state[seam // upper, seam % upper, lane] = seam // upper
    found = _forward(targets.astype(room.dtype), gain, numbers, offsets, costs, room[1], best)
    path[-1] = seams if len(seams) else _cheapest(by_state, upper)
    for lane, end in enumerate(path[-1]):
        found[lane] += by_state[end // upper, end % upper, lane] & -edges
    return path, _traceback(targets, gain, numbers, table, best, path) == found


@simd.kernel
def _cheapest(costs: Any, upper: int) -> Any:
    """Each lane's first state of the least cost."""
    least = np.full(LANES, np.iinfo(np.int64).max)
    for number in range(len(costs)):
        for low in range(upper):
            for lane in range(LANES):
                least[lane] = min(least[lane], np.int64(costs[number, low, lane]) << 16 | number * upper + low)
    return least & 0xFFFF


@cache
def _tables(code: Code) -> tuple[np.ndarray, np.ndarray]:
    """Each window's value in grains, and its place among a step's errors, in the order [states / 4, edges, 4]."""
    table = values(code, torch.device("cpu"))
    offsets = ((table + 128) * LANES).view(1 << code.bits, -1, 4).transpose(0, 1).flatten()
    return (table * (code.level // GRAIN)).numpy(), offsets.numpy().astype(np.uint16)


def _searched(code: Code, targets: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    """The symbols, and for which rings they are right."""
    edges, (table, offsets) = 1 << code.bits, _tables(code)
    numbers = tuple(range(edges))  # A tuple's length is a constant to numba, so it unrolls the loop over the edges.
    room = _aligned(2 * edges * _PITCH * LANES, np.empty(0, dtype)).reshape(2, -1)
    best = _aligned(RING * code.states // _states_per_word(edges) * LANES, offsets).reshape(RING, -1)
    gain = 4 if edges == 4 else 2  # Times so much, a step's squared errors differ by multiples of the number of edges.
    shared = gain, numbers, table, offsets, room, best
    grains = F.pad(targets.flip(1) // GRAIN, (0, 0, 0, -len(targets) % LANES))
    groups = grains.view(-1, LANES, RING).mT.contiguous().numpy()
    symbols, right = np.empty((len(groups), LANES, RING), np.uint8), np.empty((len(groups), LANES), bool)
    for group, steps in enumerate(groups):
        around_seam = np.concatenate([steps[-code.seam :], steps[: code.seam]])
        across, seam_right = _search(around_seam, np.empty(0, np.int64), *shared)
        path, path_right = _search(steps, across[code.seam], *shared)
        symbols[group], right[group] = path[:0:-1].T & edges - 1, seam_right & path_right & (path[0] == path[-1])
    return torch.from_numpy(symbols).view(-1, RING)[: len(targets)], torch.from_numpy(right).view(-1)[: len(targets)]


def viterbi(code: Code, targets: Tensor) -> Tensor:
    symbols, right = _searched(code, targets, np.uint16)
    if not right.all():
        symbols[~right] = _searched(code, targets[~right], np.uint32)[0]
    return symbols
