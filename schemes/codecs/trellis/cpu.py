"""The Viterbi search in numba, with a ring in each SIMD lane.

It first tries costs of 16 bits, which are capped and so can only be too low. If the path found really costs what the
search says, it is the reference's. The few other rings are searched again in 32 bits.
"""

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
# A step's squared errors differ by multiples of 2 x GRAIN x level. This makes them ones of the number of edges.
_SHIFT = (4 * GRAIN).bit_length() - 1


@simd.inline
def _relax(marked: Any, before: Any, errors: Any, offset: Any) -> Any:
    return simd.smaller(marked, before + _load(errors, offset))


@simd.inline
def _keep(marked: Any, edges: int, mark: Any, best: Any, best_at: int, costs: Any, costs_at: int) -> None:
    simd.store(best, best_at * LANES, marked)
    simd.store(costs, costs_at * LANES, (marked & -edges) + mark)


@simd.kernel
def _step(errors: Any, offsets: Any, numbers: Any, costs: Any, following: Any, least: Any, best: Any) -> None:
    """Costs are [states / edges, edges, lanes], so that a state's predecessors lie together in the cache.

    The second axis is the number of the edges that leave a state, which its cost also carries in its low bits.
    `least` [2, lanes] has the lowest of `costs`, by which the `following` are lowered, and gets the lowest of those.
    """
    edges, at = len(numbers), np.uint64(0)
    upper, zero = len(costs) // LANES // edges, _load(least, 0) & 0
    lowest = worst = zero - 1 >> 1  # Costs and errors stay in half of the range, so their sum cannot overflow.
    for number in range(edges):
        mark = zero + number - _load(least, 0)
        for low in range(0, upper, 4):  # Four states, which have the same predecessors.
            state, to = number * upper + low, low * edges + number
            a = b = c = d = worst
            for edge in range(edges):
                before = _load(costs, ((state & -edges) + edge) * LANES)
                a = _relax(a, before, errors, offsets[at])
                b = _relax(b, before, errors, offsets[at + np.uint64(1)])
                c = _relax(c, before, errors, offsets[at + np.uint64(2)])
                d = _relax(d, before, errors, offsets[at + np.uint64(3)])
                at += np.uint64(4)
            _keep(a, edges, mark, best, state, following, to)
            _keep(b, edges, mark, best, state + 1, following, to + edges)
            _keep(c, edges, mark, best, state + 2, following, to + 2 * edges)
            _keep(d, edges, mark, best, state + 3, following, to + 3 * edges)
            lowest = simd.smaller(lowest, simd.smaller(simd.smaller(a, b), simd.smaller(c, d)))
    simd.store(least, LANES, (lowest & -edges) - _load(least, 0))


@simd.kernel
def _aligned(count: int, like: Any) -> Any:
    """A vector that straddles two cache lines takes twice as long to load."""
    room = np.empty(count + 64, like.dtype)
    return room[-np.int64(room.ctypes.data) % 64 // like.itemsize :][:count]


@simd.kernel
def _forward(targets: Any, numbers: Any, offsets: Any, costs: Any, best: Any) -> Any:
    """Takes an even number of steps in place. Returns by how much it has lowered each lane's costs."""
    edges, states = len(numbers), len(costs) // LANES
    errors, following = _aligned(256 * LANES, costs), _aligned(len(costs), costs)
    least, lowered = np.zeros(2 * LANES, costs.dtype), np.zeros(LANES, np.int64)
    for step in range(len(targets)):
        for value in range(256):
            miss = _load(targets, step * LANES) - (value - 128) * 2 * edges
            simd.store(
                errors, value * LANES, simd.smaller(miss * miss >> _SHIFT & -edges, np.iinfo(costs.dtype).max // 2 + 1)
            )
        _step(errors, offsets, numbers, costs, following, least, best[step * states * LANES :])
        for lane in range(LANES):
            lowered[lane] += least[lane]
            least[lane] = least[LANES + lane]
        costs, following = following, costs
    return lowered


@simd.kernel
def _traceback(targets: Any, bits: int, table: Any, best: Any, path: Any) -> Any:
    """Fills `path` [steps + 1, lanes] from its last states backwards, and returns what it really costs."""
    states, total = len(table) >> bits, np.zeros(LANES, np.int64)
    for step in range(len(targets) - 1, -1, -1):
        for lane in range(LANES):  # In a loop of their own, these cache misses overlap.
            path[step, lane] = best[np.uint64((step * states + path[step + 1, lane]) * LANES + lane)]
        for lane in range(LANES):
            window = (path[step, lane] & (1 << bits) - 1) * states + path[step + 1, lane]
            path[step, lane] = window >> bits
            total[lane] += (targets[step, lane] - table[np.uint64(window)]) ** 2 >> _SHIFT & -1 << bits
    return total


@cache
def _tables(code: Code) -> tuple[np.ndarray, np.ndarray]:
    """Each window's value, and its place among a step's errors in the order of use: [states / 4, edges, 4]."""
    table = values(code, torch.device("cpu"))
    offsets = ((table + 128) * LANES).view(1 << code.bits, -1, 4).transpose(0, 1).flatten()
    return (table * code.level).numpy(), offsets.numpy().astype(np.uint16)


def _searched(code: Code, targets: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    """The symbols, and for which rings they are right."""
    edges, (table, offsets), lanes = 1 << code.bits, _tables(code), np.arange(LANES)
    numbers = tuple(range(edges))  # A tuple's length is a constant to numba, so it unrolls the loop over the edges.
    costs = _aligned(code.states * LANES, np.empty(0, dtype))
    marks, best = np.arange(len(costs), dtype=dtype) // LANES % edges, np.empty(RING * len(costs), np.uint8)
    rows, places = costs.reshape(-1, LANES), np.arange(code.states).reshape(-1, edges).T.flatten()

    def search(steps: np.ndarray, seams: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        np.add(marks, 0 if seams is None else np.iinfo(dtype).max // 2 & -edges, out=costs)
        if seams is not None:
            rows[places[seams], lanes] &= edges - 1
        lowered, path = _forward(steps, numbers, offsets, costs, best), np.empty((len(steps) + 1, LANES), np.int64)
        np.subtract(costs, marks, out=costs)
        path[-1] = rows[places].argmin(0) if seams is None else seams
        return path, _traceback(steps, code.bits, table, best, path) == lowered + rows[places[path[-1]], lanes]

    groups = F.pad(targets.flip(1), (0, 0, 0, -len(targets) % LANES)).view(-1, LANES, RING).mT.contiguous().numpy()
    symbols, right = np.empty((len(groups), LANES, RING), np.uint8), np.empty((len(groups), LANES), bool)
    for group, steps in enumerate(groups):
        across, seam_right = search(np.concatenate([steps[-code.seam :], steps[: code.seam]]), None)
        path, path_right = search(steps, across[code.seam])
        symbols[group], right[group] = path[:0:-1].T & edges - 1, seam_right & path_right & (path[0] == path[-1])
    return torch.from_numpy(symbols).view(-1, RING)[: len(targets)], torch.from_numpy(right).view(-1)[: len(targets)]


def viterbi(code: Code, targets: Tensor) -> Tensor:
    symbols, right = _searched(code, targets, np.uint16)
    if not right.all():
        symbols[~right] = _searched(code, targets[~right], np.uint32)[0]
    return symbols
