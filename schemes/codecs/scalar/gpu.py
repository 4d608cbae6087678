"""The search in Triton. Each program holds a tile of groups in registers and reads it once. Shapes: reference.py."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import INTERPRETED, PROGRAM_ELEMENTS

from .reference import BINS, SMALLEST_SCALE
from .values import Integers, Table

_SMALLEST_SCALE, _BINS = tl.constexpr(SMALLEST_SCALE), tl.constexpr(BINS)


class Grid(NamedTuple):
    """The values as one constexpr. Integers have no borders, and their two ends for levels."""

    borders: tuple[float, ...]
    levels: tuple[float, ...]
    codes: tuple[float, ...] = ()


@triton.jit
def _reciprocal(scale: tl.tensor) -> tl.tensor:
    usable = tl.abs(scale) >= _SMALLEST_SCALE
    return tl.where(usable, 1.0 / tl.where(usable, scale, 1.0), 0.0)


@triton.jit
def _select_chain(v: tl.tensor, GRID: tl.constexpr, CODES: tl.constexpr) -> tl.tensor:
    """A table's nearest level, or its code."""
    RESULTS: tl.constexpr = GRID.codes if CODES else GRID.levels
    result = tl.full(v.shape, RESULTS[0], tl.float32)
    for i in tl.static_range(len(GRID.borders)):
        result = tl.where(v > GRID.borders[i], RESULTS[i + 1], result)
    return result


@triton.jit
def _level(v: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    if len(GRID.borders) == 0:
        level = tl.minimum(tl.maximum(tl.floor(v + 0.5), GRID.levels[0]), GRID.levels[1])
    else:
        level = _select_chain(v, GRID, CODES=False)
    return level


@triton.jit
def _load_tile(
    X: tl.tensor, Importance: tl.tensor, total: tl.tensor, per_row: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, column = index < total, tl.arange(0, GROUP)[None, :]
    offsets = index[:, None].to(tl.int64) * GROUP + column
    x = tl.load(X + offsets, mask=inside[:, None], other=0.0)
    return index, inside, offsets, x, tl.load(Importance + (index % per_row)[:, None] * GROUP + column)


@triton.jit(do_not_specialize=["total", "per_row"])
def _fit_kernel(
    X: tl.tensor,
    Importance: tl.tensor,
    Scales: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    GRID: tl.constexpr,
    TARGETS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, inside, _, x, weight = _load_tile(X, Importance, total, per_row, GROUP, BLOCK)
    high, low = tl.max(x, 1), tl.min(x, 1)
    extreme = tl.where(high >= -low, high, low)
    unit = x * _reciprocal(extreme)[:, None]
    best, best_score = tl.full([BLOCK], 1.0, tl.float32), tl.full([BLOCK], -1.0, tl.float32)
    binned = tl.floor(unit * _BINS + 0.5) * (1.0 / _BINS)
    for i in tl.static_range(len(TARGETS)):
        level = _level(binned * TARGETS[i], GRID)
        weighted = weight * level
        cross = tl.sum(weighted * unit, 1)
        scale = cross / tl.maximum(tl.sum(weighted * level, 1), 1e-30)
        best = tl.where(scale * cross > best_score, scale, best)
        best_score = tl.maximum(scale * cross, best_score)
    tl.store(Scales + index, best * extreme, mask=inside)


@triton.jit(do_not_specialize=["total", "per_row"])
def _pick_kernel(
    X: tl.tensor,
    Importance: tl.tensor,
    Candidates: tl.tensor,
    Choice: tl.tensor,
    Codes: tl.tensor,
    total: tl.tensor,
    per_row: tl.tensor,
    GRID: tl.constexpr,
    COUNT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, inside, offsets, x, weight = _load_tile(X, Importance, total, per_row, GROUP, BLOCK)
    best = tl.load(Candidates + index, mask=inside, other=0.0)
    choice = tl.zeros([BLOCK], tl.int32)
    if COUNT > 1:
        best_error = tl.full([BLOCK], float("inf"), tl.float32)
        for i in tl.static_range(COUNT):
            scale = tl.load(Candidates + total.to(tl.int64) * i + index, mask=inside, other=0.0)
            miss = x - _level(x * _reciprocal(scale)[:, None], GRID) * scale[:, None]
            error = tl.sum(weight * miss * miss, 1)
            best, choice = tl.where(error < best_error, scale, best), tl.where(error < best_error, i, choice)
            best_error = tl.minimum(error, best_error)
    v = x * _reciprocal(best)[:, None]
    level = _level(v, GRID)
    code = level - GRID.levels[0] if len(GRID.borders) == 0 else _select_chain(v, GRID, CODES=True)
    tl.store(Choice + index, choice.to(tl.uint8), mask=inside)
    tl.store(Codes + offsets, code.to(tl.int32).to(tl.uint8), mask=inside[:, None])
    tl.store(X + offsets, x - level * best[:, None], mask=inside[:, None])


@triton.jit
def _round_with_ldlq(
    x: tl.tensor, scale: tl.tensor, Within: tl.tensor, Cost: tl.tensor, GRID: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """The level of each weight of a [rows, GROUP] tile, and each row's cost."""
    columns, inverse = tl.arange(0, GROUP)[None, :], _reciprocal(scale)
    wanted, levels, error = x, tl.zeros_like(x), tl.zeros_like(scale)
    for j in range(GROUP):
        own, target = tl.sum(tl.where(columns == j, x, 0.0), 1), tl.sum(tl.where(columns == j, wanted, 0.0), 1)
        level = _level(target * inverse, GRID)
        error += tl.load(Cost + j) * (target - level * scale) * (target - level * scale)
        wanted += (own - level * scale)[:, None] * tl.load(Within + j * GROUP + columns)
        levels = tl.where(columns == j, level[:, None], levels)
    return levels, error


@triton.jit(do_not_specialize=["rows", "count"])
def _pick_with_ldlq_kernel(
    X: tl.tensor,
    Within: tl.tensor,
    Cost: tl.tensor,
    Candidates: tl.tensor,
    Choice: tl.tensor,
    Codes: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    GRID: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, offsets = row < rows, tl.arange(0, GROUP)[None, :] * rows + row[:, None]
    x = tl.load(X + offsets, mask=inside[:, None], other=0.0)
    best_levels, choice = tl.zeros_like(x), tl.zeros([BLOCK], tl.int32)
    best, best_error = tl.zeros([BLOCK], tl.float32), tl.full([BLOCK], float("inf"), tl.float32)
    for i in range(count):
        scale = tl.load(Candidates + i * rows + row, mask=inside, other=0.0)
        levels, error = _round_with_ldlq(x, scale, Within, Cost, GRID, GROUP)
        better = (error < best_error) | (i == 0)
        best_levels = tl.where(better[:, None], levels, best_levels)
        best, choice = tl.where(better, scale, best), tl.where(better, i, choice)
        best_error = tl.minimum(error, best_error)
    code = best_levels - GRID.levels[0] if len(GRID.borders) == 0 else _select_chain(best_levels, GRID, CODES=True)
    tl.store(Choice + row, choice.to(tl.uint8), mask=inside)
    tl.store(Codes + offsets, code.to(tl.int32).to(tl.uint8), mask=inside[:, None])
    tl.store(X + offsets, x - best_levels * best[:, None], mask=inside[:, None])


def _grid(values: Table | Integers) -> Grid:
    if isinstance(values, Integers):
        return Grid((), values.range)
    return Grid(values.borders, values.levels, tuple(map(float, values.codes)))


def fit(x: Tensor, importance: Tensor, values: Table | Integers, group: int, targets: tuple[float, ...]) -> Tensor:
    scales = x.new_empty(len(x), x.shape[1] // group)
    total, block = scales.numel(), PROGRAM_ELEMENTS // group
    launch = _fit_kernel[(triton.cdiv(total, block),)]
    launch(x, importance, scales, total, scales.shape[1], _grid(values), targets, group, block)
    return scales


def pick(x: Tensor, importance: Tensor, values: Table | Integers, candidates: Tensor) -> tuple[Tensor, Tensor]:
    count, rows, per_row = candidates.shape
    choice, codes = x.new_empty(rows, per_row, dtype=torch.uint8), torch.empty_like(x, dtype=torch.uint8)
    total, group = rows * per_row, x.shape[1] // per_row
    block = PROGRAM_ELEMENTS // group
    launch = _pick_kernel[(triton.cdiv(total, block),)]
    launch(x, importance, candidates, choice, codes, total, per_row, _grid(values), count, group, block)
    return choice, codes


def pick_with_ldlq(
    x: Tensor, within: Tensor, cost: Tensor, values: Table | Integers, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    (group, rows), block = x.shape, 1024 if INTERPRETED else 32
    choice, codes = x.new_empty(rows, dtype=torch.uint8), torch.empty_like(x, dtype=torch.uint8)
    launch = _pick_with_ldlq_kernel[(triton.cdiv(rows, block),)]
    launch(x, within, cost, candidates, choice, codes, rows, len(candidates), _grid(values), group, block, num_warps=1)
    return choice, codes
