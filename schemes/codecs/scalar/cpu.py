"""The search in numba. The kernels release the GIL and use one thread each; the caller brings the parallelism."""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from schemes import simd
from schemes.simd import interval_value, larger, smaller, store

from .reference import BINS, SMALLEST_SCALE, nearest
from .values import Integers, Table

RUN, TARGETS, TILE = 16, 8, 64
f32 = np.float32
_run, _targets = simd.loader(RUN), simd.loader(TARGETS)


_inline = numba.njit(error_model="numpy", forceinline=True)


@_inline
def _reciprocal(scale: Any) -> Any:
    return f32(1) / scale if abs(scale) >= f32(SMALLEST_SCALE) else f32(0)


@_inline
def _grid(spec: Any) -> Any:
    return _run(spec, 0), _run(spec, RUN), _run(spec, 2 * RUN), spec[3 * RUN], spec[3 * RUN + 1], spec[3 * RUN + 2]


@_inline
def _nearest_level(v: Any, grid: Any) -> Any:
    borders, levels, _, low, high, _ = grid
    return smaller(larger(simd.floor(v + 0.5), low), high) if low < high else interval_value(v, borders, levels)


@_inline
def _nearest(v: Any, grid: Any) -> Any:
    """The nearest values and their codes."""
    borders, _, both, low, high, unit = grid
    if low < high:
        level = _nearest_level(v, grid)
        return level, level - low
    found = interval_value(v, borders, both)
    entry = simd.floor(found / RUN)
    return entry * unit, found - entry * RUN


@simd.kernel
def _extremes(x: Any, size: int, out: Any) -> None:
    for group in range(len(out)):
        high = low = _run(x, group * size)
        for start in range(group * size + RUN, (group + 1) * size, RUN):
            high, low = larger(high, _run(x, start)), smaller(low, _run(x, start))
        top, bottom = simd.largest(high), simd.smallest(low)
        out[group] = top if top >= -bottom else bottom


@simd.kernel
def _refit(x: Any, importance: Any, size: int, table: Any, steps: int, scales: Any) -> None:
    """`scales` holds the extremes. `table[set, bin]` has the values that a weight takes under 8 targets."""
    bins, weighted = np.empty(TILE * size, np.int32), np.empty(TILE * size, f32)
    per_row, zero = len(importance) // size, _targets(np.zeros(TARGETS, f32), 0)
    for row in range(len(scales) // per_row):
        for column in range(0, per_row, TILE):
            first, count = row * per_row + column, min(TILE, per_row - column)
            weights = importance[column * size :]
            for group in range(count):
                inverse = _reciprocal(scales[first + group])
                for start in range(group * size, (group + 1) * size, RUN):
                    unit = _run(x, first * size + start) * inverse
                    store(weighted, start, unit * _run(weights, start))
                    # Clamped, so that a NaN cannot index outside the table.
                    store(
                        bins, start, (smaller(larger(simd.floor(unit * steps + 0.5), -steps), steps) + steps) * TARGETS
                    )
            for group in range(count):
                best, best_score = f32(1), f32(-1)
                for offset in range(0, len(table), (2 * steps + 1) * TARGETS):
                    cross = energy = zero
                    for start in range(group * size, (group + 1) * size, RUN):
                        for j in range(RUN):
                            i = np.uint64(start + j)  # Unsigned, so numba emits no check for negative indices.
                            level = _targets(table, offset + bins[i])
                            cross, energy = cross + level * weighted[i], energy + level * level * weights[i]
                    scale = cross / larger(energy, 1e-30)
                    scores = scale * cross
                    score = simd.largest(scores)
                    winner = simd.where_equal(scores, score, scale)
                    best = winner if score > best_score else best
                    best_score = max(score, best_score)
                scales[first + group] *= best


@simd.kernel
def _pick(x: Any, importance: Any, size: int, spec: Any, candidates: Any, choice: Any, codes: Any) -> None:
    grid = _grid(spec)
    per_row, zero = len(importance) // size, _run(np.zeros(RUN, f32), 0)
    errors, inverses = np.empty(per_row, f32), np.empty(per_row, f32)
    for first in range(0, len(choice), per_row):
        row, chosen = x[first * size :], choice[first:]
        errors[:] = np.inf
        for index in range(len(candidates) if len(candidates) > 1 else 0):
            scales = candidates[index, first:]
            for group in range(per_row):
                inverses[group] = _reciprocal(scales[group])
            for group in range(per_row):
                sums = zero
                for start in range(group * size, (group + 1) * size, RUN):
                    run = _run(row, start)
                    miss = run - _nearest_level(run * inverses[group], grid) * scales[group]
                    sums = sums + miss * miss * _run(importance, start)
                error, old = simd.total(sums), chosen[group]
                chosen[group] = np.uint8(index) if error < errors[group] else old
                errors[group] = min(error, errors[group])
        for group in range(per_row):
            scale = candidates[chosen[group], first + group]
            for start in range(group * size, (group + 1) * size, RUN):
                run = _run(row, start)
                level, code = _nearest(run * _reciprocal(scale), grid)
                store(codes, first * size + start, code)
                store(row, start, run - level * scale)


@simd.kernel
def _pick_with_ldlq(x: Any, within: Any, cost: Any, spec: Any, candidates: Any, choice: Any, codes: Any) -> None:
    """Lanes run across rows. The last round repeats each row's best candidate, and keeps its results."""
    grid = _grid(spec)
    rows, count, zero = len(choice), len(candidates), _run(np.zeros(RUN, f32), 0)
    residuals, scales, inverses = np.empty(len(cost) * RUN, f32), np.empty(RUN, f32), np.empty(RUN, f32)
    errors, best = np.empty(RUN, f32), np.empty(RUN, f32)
    for first in range(0, rows, RUN):
        best[:] = np.inf
        for index in range(count + 1):
            for lane in range(RUN):
                scales[lane] = candidates[index if index < count else choice[first + lane], first + lane]
                inverses[lane] = _reciprocal(scales[lane])
            sums = zero
            for j in range(len(cost)):
                wanted = own = _run(x, j * rows + first)
                for i in range(j):
                    wanted = wanted + _run(residuals, i * RUN) * within[i, j]
                level, code = _nearest(wanted * _run(inverses, 0), grid)
                rounded = level * _run(scales, 0)
                sums = sums + (wanted - rounded) * (wanted - rounded) * cost[j]
                store(residuals, j * RUN, own - rounded)
                if index == count:
                    store(codes, j * rows + first, code)
                    store(x, j * rows + first, own - rounded)
            store(errors, 0, sums)
            for lane in range(RUN if index < count else 0):
                if errors[lane] < best[lane]:
                    best[lane], choice[first + lane] = errors[lane], index


@cache
def _spec(values: Table | Integers) -> np.ndarray:
    """A table's borders, levels, and entries with codes, each padded to a run; then integers' ends, and the unit."""
    if isinstance(values, Integers):
        return np.array([*[0.0] * 3 * RUN, *values.range, 1], f32)
    both = [values.entries[code] * RUN + code for code in values.codes]  # so that one lookup finds the two
    padded = [[*part, *[math.inf] * (RUN - len(part))] for part in (values.borders, values.levels, both)]
    return np.array([*padded[0], *padded[1], *padded[2], 0, 0, values.unit], f32)


@cache
def _target_table(values: Table | Integers, targets: tuple[float, ...]) -> np.ndarray:
    sets = torch.tensor([*targets, *targets[-1:] * (-len(targets) % TARGETS)]).view(-1, 1, TARGETS)
    units = torch.arange(-BINS, BINS + 1).view(1, -1, 1) / BINS
    return nearest(units * sets, values)[0].flatten().numpy()


def fit(x: Tensor, importance: Tensor, values: Table | Integers, group: int, targets: tuple[float, ...]) -> Tensor:
    flat = x.numpy().ravel()
    scales = np.empty(len(flat) // group, f32)
    _extremes(flat, group, scales)
    if targets:
        _refit(flat, importance.numpy(), group, _target_table(values, targets), BINS, scales)
    return torch.from_numpy(scales.reshape(len(x), -1))


def pick(x: Tensor, importance: Tensor, values: Table | Integers, candidates: Tensor) -> tuple[Tensor, Tensor]:
    choice, codes = np.zeros(candidates.shape[1:], np.uint8), np.empty(x.shape, np.uint8)
    group, scales = x.shape[1] // candidates.shape[2], candidates.numpy().reshape(len(candidates), -1)
    _pick(x.numpy().ravel(), importance.numpy(), group, _spec(values), scales, choice.ravel(), codes.ravel())
    return torch.from_numpy(choice), torch.from_numpy(codes)


def pick_with_ldlq(
    x: Tensor, within: Tensor, cost: Tensor, values: Table | Integers, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    choice, codes = np.zeros(x.shape[1], np.uint8), np.empty(x.shape, np.uint8)
    _pick_with_ldlq(
        x.numpy().ravel(), within.numpy(), cost.numpy(), _spec(values), candidates.numpy(), choice, codes.ravel()
    )
    return torch.from_numpy(choice), torch.from_numpy(codes)
