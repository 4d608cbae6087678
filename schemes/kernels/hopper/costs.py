"""A cost model that picks the CUDA kernels' configs. Its constants are microseconds, fitted to a sweep on an H100."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from schemes.kernels.configs import m_bucket

from .configs import CLUSTER_SHARES, Config, DecodeConfig, PrefillConfig, fits, has_prologue, load, resident
from .formats import BLOCK_K, Weights

_MOST_DECODE_M = 128
_MOST_PREFILL_M = 4096  # Beyond that, dequantizing the matrix once costs less than a tenth.
_HEIGHTS = 16, 32, 48, 64, 80, 96, 128, 160, 192, 256  # of a grouped GEMM's tiles
_LEAST_GROUPED_TOKENS = 4  # Up to so many for the average expert, Triton's mma.sync is faster than wgmma.
GATE_UP, DOWN = DecodeConfig(1, 2, 4, 2, True), DecodeConfig(1, 2, 2, 4, True)


class Cost(NamedTuple):
    """What differs by config."""

    block: float  # to start and end
    step: float  # a warp's K step, beside dequantizing and the MMAs
    megabyte: float  # of weights


class Rates(NamedTuple):
    """What all configs share."""

    instruction: float  # for each weight of a lane's row in a step
    mma: float  # for that row and 100 tokens in 16 bits
    rotating: float  # a warp's step, for each token that it rotates
    latency: float  # the share of a step that no other warp hides
    x_step: float  # for 100 tokens from L2
    cluster: float
    cluster_tile: float  # for 10,000 outputs
    rotated_tile: float  # the same
    prologue: float
    prologue_inputs: float  # for a million


class Work(NamedTuple):
    """A GEMM in one config, on the busiest SM."""

    blocks: int
    waves: int
    steps: int  # of each warp
    warps: int
    slices: int
    lane_rows: int
    instructions: float
    tokens: float  # in hundreds; those in int8 count half
    rotated_tokens: float
    outputs: float  # of a tile, in ten thousands
    split: bool
    trellis: bool
    prologue: bool
    inputs: float  # in millions
    megabytes: float


DECODE_COSTS = {
    DecodeConfig(1, 1, 4, 4, True): Cost(1.50, 0.132, 0.38),
    DecodeConfig(1, 1, 8, 2, True): Cost(1.51, 0.149, 0.354),
    DecodeConfig(1, 2, 2, 4, True): Cost(1.48, 0.16, 0.364),
    DecodeConfig(1, 2, 4, 2, True): Cost(1.28, 0.177, 0.366),
    DecodeConfig(1, 4, 4, 1, True): Cost(1.50, 0.172, 0.359),
    DecodeConfig(8, 1, 4, 4): Cost(1.42, 0.207, 0.377),
    DecodeConfig(8, 2, 2, 4): Cost(1.46, 0.169, 0.365),
    DecodeConfig(8, 2, 4, 2): Cost(1.33, 0.197, 0.364),
    DecodeConfig(8, 2, 4, 2, True): Cost(1.29, 0.141, 0.421),
    DecodeConfig(8, 4, 2, 2, True): Cost(1.47, 0.161, 0.4),
    DecodeConfig(16, 1, 4, 4): Cost(1.50, 0.31, 0.418),
    DecodeConfig(16, 2, 2, 4): Cost(1.55, 0.218, 0.394),
    DecodeConfig(16, 2, 4, 2): Cost(1.33, 0.253, 0.394),
    DecodeConfig(16, 4, 2, 2, True): Cost(1.60, 0.127, 0.424),
    DecodeConfig(32, 4, 3, 1): Cost(2.39, 0.209, 0.4),
}
PREFILL_COSTS = {
    PrefillConfig(16, 8, 2, 1): Cost(2.47, 0.126, 0.356),
    PrefillConfig(32, 4, 2, 2): Cost(1.99, 0.147, 0.396),
    PrefillConfig(32, 4, 4, 1): Cost(2.03, 0.143, 0.403),
    PrefillConfig(64, 4, 2, 2): Cost(2.40, 0.13, 0.448),
    PrefillConfig(64, 4, 4, 1): Cost(2.43, 0.131, 0.484),
    PrefillConfig(64, 8, 2, 1): Cost(3.10, 0.106, 0.383),
    PrefillConfig(128, 4, 2, 1): Cost(3.06, 0.115, 0.5),
    PrefillConfig(128, 8, 1, 1): Cost(3.40, 0.105, 0.428),
    PrefillConfig(128, 8, 1, 1, 4): Cost(5.40, 0.143, 0.5),
    PrefillConfig(128, 12, 1, 1): Cost(4.17, 0.094, 0.5),
    PrefillConfig(192, 8, 1, 1): Cost(3.78, 0.109, 0.5),
    PrefillConfig(256, 4, 2, 1): Cost(4.68, 0.089, 0.451),
    PrefillConfig(256, 8, 1, 1): Cost(5.27, 0.1, 0.5),
}
RATES = Rates(0.014, 0.075, 0.058, 0.353, 0.024, 0.928, 0.672, 0.393, 1.516, 0.891)
# For each of `_dequantized_work`, in 16 bits and in int8.
DEQUANTIZED_RATES = (
    (3.071, 0.947, 0.289, 1.785, 1.131, 0.547, 0.158, 1.637),
    (4.705, 0.595, 0.018, 0.0, 2.795, 0.673, 1.16, 0.0),
)


def rounded_up(m: int) -> int:
    """So that a warm-up with few numbers of tokens meets every config."""
    return m_bucket(m) if m <= 128 else m + -m % 64


def candidates(weights: Weights) -> Iterator[Config]:
    """Without split-K."""
    for config in () if weights.int8 else DECODE_COSTS:
        if fits(config, weights) and (weights.rotated or not config.rotates or config.block_m == 1):
            yield config
    yield from (config for config in PREFILL_COSTS if resident(config, weights) == config.blocks_per_sm)


def _instructions(weights: Weights, config: Config) -> float:
    """To dequantize a weight."""
    values, bits = weights.format[:2]
    if weights.trellis:
        return 4.1 + 0.4 * (bits % 2) + (0.25 if weights.int8 else 0.5 * config.wgmma)
    count = {"table": 2.9 if bits == 4 else 2.0, "float8_e4m3": 2.2, "integers": 1.6}[values]
    return count + 0.8 * weights.int8 + 0.4 * (isinstance(config, PrefillConfig) and not weights.needs_order)


def _work(weights: Weights, config: Config, m: int, n: int, k: int, sms: int) -> Work:
    blocks, prologue = load(config, m, n, sms), has_prologue(config, weights)
    return Work(
        blocks=blocks,
        waves=-(-blocks // resident(config, weights)),
        steps=-(-k // (BLOCK_K * config.split_k * config.slices_k)),
        warps=config.warps_n * config.slices_k,
        slices=config.slices_k,
        lane_rows=config.lane_rows,
        instructions=_instructions(weights, config),
        tokens=config.block_m / (200 if weights.int8 else 100),
        rotated_tokens=config.block_m / config.warps_n * (weights.rotated and not prologue),
        outputs=config.block_m * config.block_n / 1e4,
        split=config.split_k > 1,
        trellis=weights.trellis,
        prologue=prologue,
        inputs=m * k / 1e6,
        megabytes=n * k * (16 * weights.format.bits + weights.scale_bytes) / BLOCK_K / 1e6,
    )


def _microseconds(cost: Cost, rates: Rates, work: Work) -> float:
    row = rates.instruction * work.instructions + rates.mma * work.tokens
    step = cost.step + work.lane_rows * row + rates.rotating * work.rotated_tokens
    bounds = (
        work.steps * step * (work.blocks * work.warps / 4 + rates.latency * work.waves),  # An SM has four schedulers.
        work.megabytes * cost.megabyte,
        work.blocks * work.steps * work.slices * work.tokens * rates.x_step,
    )
    mainloop: float = sum(bound**4 for bound in bounds) ** 0.25  # A soft maximum: they overlap, but not fully.
    epilogue = work.blocks * work.outputs * (work.split * rates.cluster_tile + work.trellis * rates.rotated_tile)
    prologue = work.prologue * (rates.prologue + rates.prologue_inputs * work.inputs)
    return prologue + work.waves * cost.block + mainloop + work.split * rates.cluster + epilogue


def _dequantized_work(weights: Weights, m: int, n: int, k: int, sms: int) -> tuple[float, ...]:
    """Of dequantizing the whole matrix, and of a plain GEMM in tiles of 128 x 128."""
    size, waves = n * k / 1e6, math.ceil(math.ceil(m / 128) * math.ceil(n / 128) / sms)
    return 1, size, size * weights.trellis, size * m / 1e3, waves * k / 1e3, m * n / 1e6, m * k / 1e6, weights.rotated


def _estimates(weights: Weights, m: int, n: int, k: int, sms: int) -> Iterator[tuple[float, Config | None]]:
    for base in candidates(weights):
        if isinstance(base, DecodeConfig) and m > _MOST_DECODE_M:
            continue
        cost = DECODE_COSTS[base] if isinstance(base, DecodeConfig) else PREFILL_COSTS[base]
        block_m = min(m, 4) if base.block_m == 1 else base.block_m
        suits = m <= 4 if base.block_m == 1 else min(m // 8, 128) <= block_m < 2 * m
        for config in (base._replace(block_m=block_m, split_k=split_k) for split_k in CLUSTER_SHARES if suits):
            if fits(config, weights):
                yield _microseconds(cost, RATES, _work(weights, config, m, n, k, sms)), config
    if m > _MOST_DECODE_M:
        terms = zip(DEQUANTIZED_RATES[weights.int8], _dequantized_work(weights, m, n, k, sms), strict=True)
        yield sum(rate * amount for rate, amount in terms), None


@cache
def _cheapest(weights: Weights, m: int, n: int, k: int, sms: int) -> Config | None:
    return min(_estimates(weights, m, n, k, sms), key=lambda estimate: estimate[0])[1]


def best_config(weights: Weights, m: int, n: int, k: int, sms: int) -> Config | None:
    """None if dequantizing the whole matrix first is cheaper."""
    return None if m > _MOST_PREFILL_M else _cheapest(weights, rounded_up(m), n, k, sms)


@cache
def grouped_config(weights: Weights, tokens: float) -> PrefillConfig | None:
    """For so many tokens of the average expert. Nearly every expert should fit one tile, to be dequantized once."""
    if tokens <= _LEAST_GROUPED_TOKENS:
        return None
    most = tokens + 2 * math.sqrt(tokens)
    block_m = next(height for height in _HEIGHTS if height * math.ceil(most / _HEIGHTS[-1]) >= most)
    # Blocks that share an SM hide each other's start and end.
    tiles = (PrefillConfig(block_m, 4, 1, blocks, 4) for blocks, tallest in ((3, 80), (2, 128)) if block_m <= tallest)
    return next((tile for tile in tiles if resident(tile, weights) == tile.blocks_per_sm), PrefillConfig(block_m, 8, 1))
