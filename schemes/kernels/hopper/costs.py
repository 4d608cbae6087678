"""A cost model that picks the CUDA kernels' configs. Its constants are microseconds, from scripts/hopper_costs.py."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from schemes.kernels.configs import m_bucket

from .configs import (
    CLUSTER_SHARES,
    Config,
    DecodeConfig,
    Plan,
    PrefillConfig,
    Tail,
    fits,
    grid,
    has_prologue,
    load,
    resident,
)
from .formats import BLOCK_K, Weights

MOST_DECODE_M = 128
_MOST_PREFILL_M = 4096  # Beyond that, dequantizing the matrix once costs less than a tenth.
_LEAST_TAIL_GAIN = 1.03  # Idle SMs leave their power to the others, so a tail gains less than estimated.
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
    weight_step: float  # for a kilobyte from L2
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
    kilobytes: float  # of a tile's weights in a step
    split: bool
    trellis: bool
    prologue: bool
    inputs: float  # in millions
    megabytes: float


COSTS: dict[Config, Cost] = {
    DecodeConfig(1, 1, 4, 4, True): Cost(1.414, 0.101, 0.37),
    DecodeConfig(1, 1, 8, 2, True): Cost(1.467, 0.106, 0.359),
    DecodeConfig(1, 2, 2, 4, True): Cost(1.39, 0.125, 0.371),
    DecodeConfig(1, 2, 4, 2, True): Cost(1.278, 0.129, 0.377),
    DecodeConfig(1, 4, 4, 1, True): Cost(1.446, 0.129, 0.372),
    DecodeConfig(8, 1, 4, 4): Cost(1.354, 0.155, 0.389),
    DecodeConfig(8, 2, 2, 4): Cost(1.46, 0.124, 0.373),
    DecodeConfig(8, 2, 4, 2): Cost(1.3, 0.149, 0.372),
    DecodeConfig(8, 2, 4, 2, True): Cost(1.397, 0.071, 0.46),
    DecodeConfig(8, 4, 2, 2, True): Cost(1.54, 0.098, 0.424),
    DecodeConfig(16, 1, 4, 4): Cost(1.53, 0.25, 0.434),
    DecodeConfig(16, 2, 2, 4): Cost(1.575, 0.178, 0.403),
    DecodeConfig(16, 2, 4, 2): Cost(1.355, 0.203, 0.406),
    DecodeConfig(16, 4, 2, 2, True): Cost(1.694, 0.069, 0.467),
    DecodeConfig(32, 4, 3, 1): Cost(2.413, 0.16, 0.417),
    PrefillConfig(32, 4, 2, 2): Cost(1.924, 0.091, 0.393),
    PrefillConfig(32, 4, 4, 1): Cost(2.246, 0.084, 0.377),
    PrefillConfig(64, 4, 2, 1): Cost(2.296, 0.069, 0.363),
    PrefillConfig(64, 4, 2, 2): Cost(2.321, 0.078, 0.473),
    PrefillConfig(64, 4, 4, 1): Cost(2.686, 0.07, 0.472),
    PrefillConfig(64, 8, 2, 1): Cost(3.063, 0.07, 0.392),
    PrefillConfig(96, 4, 2, 1): Cost(2.473, 0.063, 0.345),
    PrefillConfig(96, 8, 1, 1): Cost(2.888, 0.07, 0.34),
    PrefillConfig(128, 4, 2, 1): Cost(2.876, 0.054, 0.474),
    PrefillConfig(128, 8, 1, 1): Cost(3.329, 0.078, 0.378),
    PrefillConfig(128, 12, 1, 1): Cost(4.273, 0.066, 0.439),
    PrefillConfig(160, 8, 1, 1): Cost(3.395, 0.07, 0.355),
    PrefillConfig(176, 8, 1, 1): Cost(3.513, 0.075, 0.332),
    PrefillConfig(192, 4, 2, 1): Cost(3.306, 0.045, 0.322),
    PrefillConfig(192, 8, 1, 1): Cost(3.606, 0.08, 0.384),
    PrefillConfig(208, 8, 1, 1): Cost(3.699, 0.083, 0.198),
    PrefillConfig(256, 4, 2, 1): Cost(4.156, 0.018, 0.594),
    PrefillConfig(256, 8, 1, 1): Cost(4.347, 0.091, 0.681),
}
RATES = Rates(0.017, 0.069, 0.063, 0.308, 0.166, 0.022, 0.433, 0.466, 0.332, 1.49, 1.105)
# For each of `dequantized_work`, in 16 bits and in int8.
DEQUANTIZED_RATES: tuple[tuple[float, ...], ...] = (
    (3.322, 0.767, 0.446, 1.926, 1.272, 0.542, 0.045, 1.411),
    (2.256, 0.473, 0.06, 0.303, 2.373, 0.863, 1.112, 2.256),
)


def rounded_up(m: int) -> int:
    """So that a warm-up with few numbers of tokens meets every config."""
    return m_bucket(m) if m <= 64 else m + -m % 32


def candidates(weights: Weights) -> Iterator[Config]:
    """Without split-K."""
    for config in COSTS:
        if isinstance(config, PrefillConfig):
            usable = resident(config, weights) == config.blocks_per_sm
        else:
            usable = not weights.int8 and (weights.rotated or not config.rotates or config.block_m == 1)
        if usable and fits(config, weights):
            yield config


def _instructions(weights: Weights, config: Config) -> float:
    """To dequantize a weight."""
    values, bits = weights.format[:2]
    if weights.trellis:
        return 4.1 + 0.4 * (bits % 2) + (0.25 if weights.int8 else 0.5 * config.wgmma)
    count = {"table": 2.9 if bits == 4 else 2.0, "float8_e4m3": 2.2, "integers": 1.6}[values]
    return count + 0.8 * weights.int8 + 0.4 * (isinstance(config, PrefillConfig) and not weights.needs_order)


def work(weights: Weights, config: Config, m: int, n: int, k: int, sms: int) -> Work:
    blocks, prologue = load(config, m, n, sms), has_prologue(config, weights)
    row_bytes = 16 * weights.format.bits + weights.scale_bytes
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
        kilobytes=config.block_n * row_bytes / 1e3,
        split=config.split_k > 1,
        trellis=weights.trellis,
        prologue=prologue,
        inputs=m * k / 1e6,
        megabytes=n * k * row_bytes / BLOCK_K / 1e6,
    )


def microseconds(cost: Cost, rates: Rates, work: Work) -> float:
    row = rates.instruction * work.instructions + rates.mma * work.tokens
    step = cost.step + work.lane_rows * row + rates.rotating * work.rotated_tokens
    bounds = (
        work.steps * step * (work.blocks * work.warps / 4 + rates.latency * work.waves),  # An SM has four schedulers.
        work.megabytes * cost.megabyte,
        work.blocks * work.steps * work.slices * (work.tokens * rates.x_step + work.kilobytes * rates.weight_step),
    )
    mainloop: float = sum(bound**4 for bound in bounds) ** 0.25  # A soft maximum: they overlap, but not fully.
    epilogue = work.blocks * work.outputs * (work.split * rates.cluster_tile + work.trellis * rates.rotated_tile)
    prologue = work.prologue * (rates.prologue + rates.prologue_inputs * work.inputs)
    return prologue + work.waves * cost.block + mainloop + work.split * rates.cluster + epilogue


def dequantized_work(weights: Weights, m: int, n: int, k: int, sms: int) -> tuple[float, ...]:
    """Of dequantizing the whole matrix, and of a plain GEMM in tiles of 128 x 128."""
    size, waves = n * k / 1e6, math.ceil(math.ceil(m / 128) * math.ceil(n / 128) / sms)
    return 1, size, size * weights.trellis, size * m / 1e3, waves * k / 1e3, m * n / 1e6, m * k / 1e6, weights.rotated


def suitable(weights: Weights, m: int) -> Iterator[Config]:
    """The candidates for so many tokens, with each split of K."""
    for base in candidates(weights):
        block_m = min(m, 4) if base.block_m == 1 else base.block_m
        suits = m <= 4 if base.block_m == 1 else min(m // 8, 128) <= block_m < 2 * m
        if suits and (m <= MOST_DECODE_M or isinstance(base, PrefillConfig)):
            splits = (base._replace(block_m=block_m, split_k=split_k) for split_k in CLUSTER_SHARES)
            yield from (config for config in splits if fits(config, weights))


def listed(config: Config) -> Config:
    """The config under which its cost is listed."""
    return config._replace(block_m=config.block_m if config.block_m >= 8 else 1, split_k=1)


def estimate(weights: Weights, m: int, n: int, k: int, sms: int, config: Config | None) -> float:
    """In microseconds. Without a config, the whole matrix is dequantized first."""
    if config:
        return microseconds(COSTS[listed(config)], RATES, work(weights, config, m, n, k, sms))
    terms = zip(DEQUANTIZED_RATES[weights.int8], dequantized_work(weights, m, n, k, sms), strict=True)
    return sum(rate * amount for rate, amount in terms)


def _least_fused_gain(weights: Weights, size: int) -> float:
    """Over dequantizing first. It corrects for sustained load, which the sweep's replays are too short for."""
    if not weights.int8:
        return 0.95
    return 1.12 if size >= 48 << 20 else 1.03


def _estimates(weights: Weights, m: int, n: int, k: int, sms: int) -> Iterator[tuple[float, Plan | None]]:
    def without_prologue(config: Config, outputs: int) -> float:
        own = work(weights, config, m, outputs, k, sms)._replace(prologue=False)
        return microseconds(COSTS[listed(config)], RATES, own)

    configs = list(suitable(weights, m))
    yield from ((estimate(weights, m, n, k, sms, config), Plan(weights, config)) for config in configs)
    if m > MOST_DECODE_M:
        yield estimate(weights, m, n, k, sms, None) / _least_fused_gain(weights, n * k), None
    # Whole waves in a config that takes the least time for each output, and a tail in any.
    tiles = [config for config in configs if isinstance(config, PrefillConfig)]
    starts = {tile: _in_waves(weights, tile, m, n, sms) for tile in tiles if tile.split_k == 1}
    rates = {tile: without_prologue(tile, start) / start for tile, start in starts.items() if 0 < start < n}
    for main in sorted(rates, key=rates.__getitem__)[:2]:
        rest, tail = min((without_prologue(tile, n - starts[main]), tile) for tile in tiles)
        total = estimate(weights, m, starts[main], k, sms, main) + rest
        yield total * _LEAST_TAIL_GAIN, Plan(weights, main, Tail(starts[main], tail))


def _in_waves(weights: Weights, config: Config, m: int, n: int, sms: int) -> int:
    """The most outputs that take no more than the GEMM's full waves."""
    (across, _, down), wave = grid(config, m, n), sms * resident(config, weights)
    return across * down // wave * wave // down * config.block_n


@cache
def _cheapest(weights: Weights, m: int, n: int, k: int, sms: int) -> Plan | None:
    return min(_estimates(weights, m, n, k, sms), key=lambda pair: pair[0])[1]


def best_plan(weights: Weights, m: int, n: int, k: int, sms: int) -> Plan | None:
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
    tiles = (PrefillConfig(block_m, 4, 1, blocks, 4) for blocks, tallest in ((3, 48), (2, 128)) if block_m <= tallest)
    return next((tile for tile in tiles if resident(tile, weights) == tile.blocks_per_sm), PrefillConfig(block_m, 8, 1))
