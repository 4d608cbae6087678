"""A cost model that picks the CUDA kernels' configs. Its constants are microseconds, fitted to a sweep on one card."""

import math
from collections.abc import Iterator
from functools import cache

from schemes.kernels.configs import m_bucket

from .configs import Config, DecodeConfig, PrefillConfig, fits, grid, shared_limit
from .formats import BLOCK_K, Weights

_MOST_DECODE_M = 128
_MOST_PREFILL_M = 4096  # Beyond that, dequantizing the matrix once costs next to nothing.
# By the size of a cluster: the share of the SMs that such clusters can fill.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 8: 0.91}
_HEIGHTS = 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256  # of a grouped GEMM's tiles
_INSTRUCTIONS = {"trellis": 4.6, "table": 2.9, "float8_e4m3": 2.2, "integers": 1.6}  # to dequantize a weight

# For a block to start and end, and what a warp's K step costs beside dequantizing and the MMAs.
DECODE_COSTS = {
    DecodeConfig(1, 1, 4, 4, True): (1.48, 0.154),
    DecodeConfig(1, 1, 8, 2, True): (1.49, 0.152),
    DecodeConfig(1, 2, 2, 4, True): (1.38, 0.186),
    DecodeConfig(1, 2, 4, 2, True): (1.41, 0.181),
    DecodeConfig(1, 4, 4, 1, True): (1.45, 0.195),
    DecodeConfig(8, 1, 4, 4): (1.39, 0.221),
    DecodeConfig(8, 2, 2, 4): (1.27, 0.184),
    DecodeConfig(8, 2, 4, 2): (1.37, 0.197),
    DecodeConfig(8, 2, 4, 2, True): (1.52, 0.114),
    DecodeConfig(8, 4, 2, 2, True): (1.22, 0.186),
    DecodeConfig(16, 1, 4, 4): (1.45, 0.329),
    DecodeConfig(16, 2, 2, 4): (1.31, 0.247),
    DecodeConfig(16, 2, 4, 1, True): (1.52, 0.052),
    DecodeConfig(16, 2, 4, 2): (1.36, 0.262),
    DecodeConfig(16, 4, 2, 2, True): (1.37, 0.113),
    DecodeConfig(32, 4, 3, 1): (2.45, 0.204),
}
PREFILL_COSTS = {
    PrefillConfig(32, 4, 2, 2): (1.74, 0.16),
    PrefillConfig(32, 4, 4, 1): (1.95, 0.155),
    PrefillConfig(64, 4, 2, 2): (2.08, 0.149),
    PrefillConfig(64, 4, 4, 1): (2.32, 0.147),
    PrefillConfig(64, 8, 2, 1): (2.74, 0.119),
    PrefillConfig(128, 4, 2, 1): (2.74, 0.105),
    PrefillConfig(128, 8, 1, 1): (3.32, 0.1),
    PrefillConfig(128, 8, 1, 1, 4): (5.79, 0.111),
    PrefillConfig(128, 12, 1, 1): (4.23, 0.087),
    PrefillConfig(192, 8, 1, 1): (3.71, 0.098),
    PrefillConfig(256, 4, 2, 1): (4.24, 0.065),
    PrefillConfig(256, 8, 1, 1): (5.06, 0.089),
}
G = [0.013, 0.078, 0.068, 0.364, 0.367, 0.2, 0.928, 0.573, 0.0, 0.535, 1.841, 1.039]
Q = [[3.255, 0.934, 0.288, 1.829, 1.084, 0.517, 0.215, 1.894], [6.846, 0.518, 0.0, 0.0, 2.893, 0.681, 1.753, 0.0]]
GATE_UP, DOWN = DecodeConfig(1, 2, 4, 2, True), DecodeConfig(1, 2, 2, 4, True)


def rounded_up(m: int) -> int:
    """So that a warm-up with few numbers of tokens meets every config."""
    return m_bucket(m) if m <= 128 else m + -m % 64


def candidates(weights: Weights) -> Iterator[Config]:
    """Without split-K."""
    for config in () if weights.int8 else DECODE_COSTS:
        if fits(config, weights) and (weights.rotated or not config.rotates or config.block_m == 1):
            yield config
    for prefill in PREFILL_COSTS:
        if prefill.memory(weights).needed <= shared_limit(prefill.blocks_per_sm):
            yield prefill


def _instructions(weights: Weights, config: Config) -> float:
    values, bits = weights.format[:2]
    count = 2.0 if values == "table" and bits < 4 else _INSTRUCTIONS[values]
    dealt = isinstance(config, PrefillConfig) and not weights.needs_order
    return count + 0.6 * dealt + (-0.3 if weights.trellis else 0.8) * weights.int8


def _features(weights, config, m, n, k, sms):
    load = -(-math.prod(grid(config, m, n)) // int(sms * _USABLE[config.split_k]))
    waves = -(-load // min(config.blocks_per_sm, (228 << 10) // (config.memory(weights).needed + 1024)))
    turns = -(-k // (BLOCK_K * config.split_k * config.slices_k))
    prologue = weights.needs_order if isinstance(config, PrefillConfig) else weights.rotated and not config.rotates
    return (
        load,
        waves,
        turns,
        config.warps_n * config.slices_k,
        config.lane_rows,
        _instructions(weights, config),
        config.block_m / (1 + weights.int8),
        n * k * weights.row_bytes / 128e6,
        config.slices_k,
        config.block_m * config.block_n / 1e4,
        config.split_k > 1,
        weights.trellis,
        prologue,
        m * k / 1e6,
        isinstance(config, DecodeConfig) and config.rotates and weights.rotated and config.block_m / config.warps_n,
    )


def _total(
    fixed,
    step,
    G,
    load,
    waves,
    turns,
    warps,
    lane_rows,
    instructions,
    height,
    megabytes,
    slices,
    tile,
    split,
    trellis,
    prologue,
    inputs,
    rotating,
):
    turn = step + lane_rows * (G[0] * instructions + G[1] * height / 100) + G[2] * rotating
    compute = turns * turn * (load * warps / 4 + G[3] * waves)
    mainloop = (compute**4 + (G[4] * megabytes) ** 4 + (G[5] * load * turns * slices * height / 100) ** 4) ** 0.25
    return (
        waves * fixed
        + mainloop
        + split * (G[6] + G[7] * load * tile)
        + trellis * (G[8] * waves + G[9] * load * tile)
        + prologue * (G[10] + G[11] * inputs)
    )


def _dq_features(weights, m, n, k, sms):
    tiles = -(-m // 128) * -(-n // 128)
    return (
        1,
        n * k / 1e6,
        n * k / 1e6 * weights.trellis,
        m * n * k / 1e9,
        -(-tiles // sms) * k / 1e3,
        m * n / 1e6,
        m * k / 1e6,
        weights.rotated,
    )


@cache
def _cheapest(weights: Weights, m: int, n: int, k: int, sms: int) -> Config | None:
    rivals: list[tuple[float, Config | None]] = []
    for base in candidates(weights):
        decode = isinstance(base, DecodeConfig)
        suits = m <= 4 if base.block_m == 1 else min(m // 8, 128) <= base.block_m < 2 * m
        for split_k in _USABLE if suits and (m <= _MOST_DECODE_M or not decode) else ():
            config = base._replace(block_m=m if base.block_m == 1 else base.block_m, split_k=split_k)
            if fits(config, weights):
                rivals.append(
                    (
                        _total(
                            *(DECODE_COSTS if decode else PREFILL_COSTS)[base],
                            G,
                            *_features(weights, config, m, n, k, sms),
                        ),
                        config,
                    )
                )
    if m > _MOST_DECODE_M:
        rivals.append((sum(a * b for a, b in zip(Q[weights.int8], _dq_features(weights, m, n, k, sms))), None))
    return min(rivals, key=lambda rival: rival[0])[1]


def best_config(weights: Weights, m: int, n: int, k: int, sms: int) -> Config | None:
    """None if dequantizing the whole matrix first is cheaper."""
    return None if m > _MOST_PREFILL_M else _cheapest(weights, rounded_up(m), n, k, sms)


@cache
def grouped_config(weights: Weights, tokens: float) -> PrefillConfig:
    """For so many tokens of the average expert. Nearly every expert should fit one tile, to be dequantized once."""
    most = tokens + 2 * math.sqrt(tokens)
    block_m = next(height for height in _HEIGHTS if height * math.ceil(most / _HEIGHTS[-1]) >= most)
    # Blocks that share an SM hide each other's start and end.
    tiles = (PrefillConfig(block_m, 4, 1, blocks, 4) for blocks, tallest in ((3, 80), (2, 128)) if block_m <= tallest)
    fitting = (tile for tile in tiles if tile.memory(weights).needed <= shared_limit(tile.blocks_per_sm))
    return next(fitting, PrefillConfig(block_m, 8, 1))
