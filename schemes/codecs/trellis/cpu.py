"""The Viterbi search in numba, with a tile in each SIMD lane."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from schemes import simd

from .code import RING, Code, values
from .reference import FORBIDDEN, START

LANES = 16
_load = simd.loader(LANES)


@simd.inline
def _keep(marked: Any, edges: int, best: Any, best_at: int, costs: Any, costs_at: int, number: int) -> None:
    simd.store(best, best_at * LANES, marked & edges - 1)
    simd.store(costs, (costs_at * edges + number) * LANES, (marked & -edges) + number)


@simd.kernel
def _step(errors: Any, offsets: Any, bits: int, costs: Any, following: Any, best: Any, row: int) -> None:
    """Costs are [states / edges, edges, lanes], so that a state's predecessors lie together in the cache.

    The second axis is the number of the edges that leave a state, which its cost also carries in its low bits.
    """
    edges, upper, at = 1 << bits, len(costs) // LANES >> bits, np.uint64(0)
    worst = (_load(errors, 0) & 0) + (2**31 - 1)
    for number in range(edges):
        for low in range(0, upper, 4):  # Four states, which have the same predecessors.
            state = number * upper + low
            a = b = c = d = worst
            for source in range(state & -edges, (state & -edges) + edges):
                before = _load(costs, source * LANES)
                a = simd.smaller(a, before + _load(errors, offsets[at]))
                b = simd.smaller(b, before + _load(errors, offsets[at + np.uint64(1)]))
                c = simd.smaller(c, before + _load(errors, offsets[at + np.uint64(2)]))
                d = simd.smaller(d, before + _load(errors, offsets[at + np.uint64(3)]))
                at += np.uint64(4)
            _keep(a, edges, best, row + state, following, low, number)
            _keep(b, edges, best, row + state + 1, following, low + 1, number)
            _keep(c, edges, best, row + state + 2, following, low + 2, number)
            _keep(d, edges, best, row + state + 3, following, low + 3, number)


@simd.kernel
def _aligned(count: int) -> Any:
    """A vector that straddles two cache lines takes twice as long to load."""
    room = np.empty(count + LANES, np.int32)
    return room[LANES - np.int64(room.ctypes.data) // 4 % LANES :][:count]


@simd.kernel
def _forward(targets: Any, first: int, steps: int, bits: int, offsets: Any, start: Any, best: Any) -> Any:
    """From the weight `first` backwards. `offsets` has each window's place in `errors`. Returns the last costs."""
    errors, costs, following = _aligned(256 * LANES), _aligned(len(start)), _aligned(len(start))
    costs[:] = start
    for step in range(steps):
        target = _load(targets, (first - step) % RING * LANES)
        for value in range(256):
            miss = target - (value - 128) * (2 << bits)
            simd.store(errors, value * LANES, miss * miss)
        _step(errors, offsets, bits, costs, following, best, step * len(costs) // LANES)
        costs, following = following, costs
    return costs


@simd.kernel
def _search(targets: Any, bits: int, seam: int, offsets: Any, symbols: Any) -> None:
    """`targets` and `symbols` are [groups, 256 x lanes]."""
    edges, states = 1 << bits, len(offsets) >> bits
    best, seams = np.empty(RING * states * LANES, np.uint8), np.empty(LANES, np.int64)
    numbers, places = (
        np.arange(states * LANES) // LANES % edges,
        np.arange(states).reshape(-1, edges).T.flatten() * LANES,
    )
    for group in range(len(targets)):
        costs = _forward(targets[group], seam - 1, 2 * seam, bits, offsets, numbers + START, best)
        start = numbers + FORBIDDEN
        for lane in range(LANES):
            state = np.argmin(costs[places + lane] & -edges)
            for step in range(2 * seam - 1, seam - 1, -1):
                state = (best[(step * states + state) * LANES + lane] * states + state) >> bits
            seams[lane] = state
            start[places[state] + lane] += START - FORBIDDEN
        _forward(targets[group], RING - 1, RING, bits, offsets, start, best)
        for weight in range(RING):
            for lane in range(LANES):
                state, step = seams[lane], RING - 1 - weight
                symbols[group, weight * LANES + lane] = state & edges - 1
                seams[lane] = (best[(step * states + state) * LANES + lane] * states + state) >> bits


@cache
def _offsets(code: Code) -> np.ndarray:
    """In the order in which the search reads them: [states / 4, edges, 4]."""
    table = (values(code, torch.device("cpu")) + 128) * LANES
    return table.view(1 << code.bits, -1, 4).transpose(0, 1).flatten().numpy().astype(np.uint16)


def viterbi(code: Code, targets: Tensor) -> Tensor:
    groups = F.pad(targets, (0, 0, 0, -len(targets) % LANES)).view(-1, LANES, RING).transpose(1, 2).contiguous()
    symbols = torch.empty_like(groups, dtype=torch.uint8)
    _search(groups.flatten(1).numpy(), code.bits, code.seam, _offsets(code), symbols.flatten(1).numpy())
    return symbols.transpose(1, 2).reshape(-1, RING)[: len(targets)]
