"""The Triton kernels' tile sizes: tuned ones where the model's folder has them, else a heuristic."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from schemes.codecs.base import KernelFormat

from .architectures import Architecture
from .device import architecture, sm_count, vendor
from .repack import TRELLIS

MAX_SPLIT_K_TILES = 1024
LARGEST_BUCKET = 4096
_LARGEST_TILE_BYTES = 128 << 10


class GemmConfig(NamedTuple):
    """A `block_m` of 0 means: dequantize, then call cuBLAS or hipBLAS. The tuning file has the fields in this order."""

    block_m: int
    block_n: int
    block_k: int
    split_k: int
    warps: int
    stages: int

    @property
    def is_valid(self) -> bool:
        limits = zip(self[:5], (8, 16, 64, 1, 1), (128, 256, 512, 16, 8), strict=True)
        powers = all(low <= field <= high and field.bit_count() == 1 for field, low, high in limits)
        return self == DEQUANTIZE or (powers and 1 <= self.stages <= 8)

    def fitted(self, format: KernelFormat) -> "GemmConfig":
        """The epilogue rotates a trellis's outputs in runs of 64, so a tile must hold whole runs."""
        return self._replace(block_n=64) if format.values == TRELLIS and 0 < self.block_n < 64 else self


DEQUANTIZE = GemmConfig(0, 0, 0, 1, 0, 0)


class Problem(NamedTuple):
    format: KernelFormat
    n: int
    k: int
    m: int  # tokens, rounded up by `m_bucket`
    experts: int = 0
    top_k: int = 0

    @property
    def key(self) -> str:
        return " ".join(map(str, (*self.format[:4], *self[1:])))

    @property
    def expert_tokens(self) -> float:
        """For the average expert."""
        return self.m * self.top_k / self.experts

    @property
    def expert_block_m(self) -> int:
        """For a tile of one expert's tokens."""
        typical = self.expert_tokens
        return 8 if typical <= 4 else 16 if typical <= 12 else 32 if typical <= 24 else 64


def m_bucket(m: int) -> int:
    return min(1 << (m - 1).bit_length(), LARGEST_BUCKET)


_tuned: dict[str, GemmConfig] = {}


def use_tuned(configs: Mapping[str, GemmConfig]) -> None:
    """For the whole process: a torch op cannot be handed an object."""
    _tuned.update(configs)
    config_for.cache_clear()


@cache
def config_for(problem: Problem, device: torch.device, dtype: torch.dtype) -> GemmConfig:
    tuned = _tuned.get(problem.key) if dtype.itemsize == 2 else None
    return tuned or _default(problem, device, dtype)


def _default(problem: Problem, device: torch.device, dtype: torch.dtype) -> GemmConfig:
    card, sms = architecture(device), sm_count(device)
    if card.name == "sm90" and dtype != torch.float32 and (tall := _tall(problem, sms, dtype == torch.int8)):
        return tall
    return _within(card, heuristic(problem, vendor(device), sms, dtype), problem.format)


def _tall(problem: Problem, sms: int, int8: bool) -> GemmConfig | None:
    """Hopper has the registers and the shared memory to dequantize once for 128 or 256 tokens."""

    def fills(block_m: int, block_n: int, places: int) -> bool:
        tiles = _tiles(problem, block_m, block_n)
        return tiles / (tiles + -tiles % places) >= 0.85

    if problem.experts:
        stages = 4 if problem.format.bits <= 4 else 3  # Two programs must fit an SM.
        return GemmConfig(128, 128, 128, 1, 4, stages) if int8 and problem.expert_tokens > 48 else None
    if int8 and problem.format.values != TRELLIS and problem.m == 256:
        return GemmConfig(256 if _tiles(problem, 256, 64) > 0.8 * sms else 128, 64, 128, 1, 4, 3)
    if int8:
        return GemmConfig(256, 64, 128, 1, 4, 3) if problem.m <= 512 and fills(256, 64, 2 * sms) else None
    if 256 <= problem.m <= 1024 and fills(256, 128, sms):
        return GemmConfig(256, 128, 128, 1, 8, 3 if problem.format.bits <= 6 else 2)
    suits = 128 <= problem.m <= 256 and _tiles(problem, 128, 64) >= 0.55 * sms
    return GemmConfig(128, 64, 128, 1, 4, 3) if suits or (problem.m == 512 and fills(128, 64, 2 * sms)) else None


def _within(card: Architecture, config: GemmConfig, format: KernelFormat) -> GemmConfig:
    """The heuristic's largest tiles take up to 120 KiB. The compilation tests check the rest."""
    if card.is_amd or card.shared_memory >= _LARGEST_TILE_BYTES or config.block_n < 128:
        return config
    return config._replace(block_k=128, block_n=64 if config.block_m > 16 and format.bits > 4 else 128)


@cache
def gemv_config(problem: Problem, rotated: bool, device: torch.device, dtype: torch.dtype) -> GemmConfig | None:
    """For one token, or None if that is left to the GEMM. A program has room for `block_m` K steps."""
    card, sms, config = architecture(device), sm_count(device), _default(problem, device, dtype)
    if card.is_amd or dtype.itemsize != 2:
        return None
    if config.block_m * config.block_k * config.split_k < problem.k and rotated and config.block_k == 256:
        # Twice the split pays where it saves a prologue, and where two programs on each SM make one wave.
        config = config._replace(block_n=256, split_k=2 * config.split_k, warps=8)
        one_wave = 1.5 * sms < _tiles(problem, config.block_m, config.block_n) * config.split_k <= 2 * sms
        if not one_wave or problem.format.bits > 6 or card.shared_memory < _LARGEST_TILE_BYTES:
            return None
    # In tensor memory, where a warpgroup's sums would lie, a step cannot cheaply keep only its own.
    cheap = config.warps < 4 or not card.has_tensor_memory
    return config if cheap and config.block_m * config.block_k * config.split_k >= problem.k else None


def int8_config(m: int, n: int, device: torch.device) -> GemmConfig:
    """For the GEMM on dequantized weights."""
    card = architecture(device)
    if card.name == "sm90" and m * n >= 4 * 128 * 256 * sm_count(device):
        return GemmConfig(128, 256, 128, 1, 8, 4)
    return GemmConfig(128, 128, 128, 1, *(8, 2) if card.is_amd or card.shared_memory < 99 << 10 else (4, 3))


def _tiles(problem: Problem, block_m: int, block_n: int) -> int:
    m_tiles = min(problem.m * problem.top_k, problem.experts) if problem.experts else -(-problem.m // block_m)
    return m_tiles * -(-problem.n // block_n)


def heuristic(problem: Problem, vendor: str, sms: int, dtype: torch.dtype) -> GemmConfig:
    if not problem.experts and problem.m > 128:
        return DEQUANTIZE
    block_m = problem.expert_block_m if problem.experts else min(max(problem.m, 8), 64)
    wide = problem.k % 256 == 0
    trellis = problem.format.values == TRELLIS
    if vendor != "nvidia" or dtype == torch.float32:
        config = GemmConfig(max(block_m, 16), *((32, 64) if vendor == "nvidia" else (64, 128)), 1, 4, 2)
    elif trellis and block_m <= 16:
        # Too few tiles to fill the SMs with warps, even with split-K.
        few = _tiles(problem, block_m, 64) < 4 * sms if problem.experts else problem.n * problem.k < sms << 16
        large = not problem.experts and block_m == 8 and problem.n >= 96 * sms
        config = GemmConfig(block_m, 128 if large else 64, 128, 1, 4 if few or large else 2, 3)
        # A warp with 64 rows reads x half as often. That pays if split-K gives every SM eight, with long loops.
        if block_m == 16 and not problem.experts and problem.k >= 8192 and 1.9 < _tiles(problem, 16, 64) / sms <= 2:
            return config._replace(split_k=4, warps=1)
    elif block_m == 16 and not problem.experts:
        config = GemmConfig(block_m, 128 if problem.n >= 96 * sms else 64, 256 if wide else 128, 1, 4, 3)
    elif block_m <= 16:
        tall = _tiles(problem, block_m, 64) >= (8 * sms if problem.experts else sms // 3)
        config = GemmConfig(block_m, 64 if tall else 32, 256 if wide else 128, 1, 2, 3)
    elif not problem.experts and _tiles(problem, block_m, 64) < sms:
        config = GemmConfig(32 if problem.m <= 64 else 64, 64, 128, 1, 4, 3)
    else:
        config = GemmConfig(block_m, 128 if _tiles(problem, block_m, 128) >= sms * 2 // 3 else 64, 128, 1, 4, 3)
    config = config.fitted(problem.format)
    if problem.experts or problem.k <= (1024 if config.block_m <= 16 else 1536):
        return config
    tiles, split = _tiles(problem, config.block_m, config.block_n), 1
    # Enough programs to fill the SMs; the taller a tile, the more its partial sums cost.
    wanted = (
        sms
        * {8: 3, 16: 1.4 if config.block_k == 256 else 3, 32: 1.5, 64: 1 if config.block_n > 64 else 1.4}[
            config.block_m
        ]
    )
    wanted *= 2 if trellis and config.warps == 2 else 1  # Bound by arithmetic, it needs more warps to take turns.
    while tiles * split < wanted and problem.k >= 2 * split * config.block_k and split < 8:
        split *= 2
    return config._replace(split_k=split if tiles <= MAX_SPLIT_K_TILES else 1)


def candidates(problem: Problem, device: torch.device) -> list[GemmConfig]:
    """What the tuner tries first; `neighbours` refines the best."""
    guess = partial(_default, device=device, dtype=torch.bfloat16)
    if problem.experts or problem.m < 64:
        return [guess(problem)]
    return [guess(problem), DEQUANTIZE, guess(problem._replace(m=min(problem.m, 128)))]


def neighbours(problem: Problem, config: GemmConfig) -> Iterator[GemmConfig]:
    split_k = (1, 1 if problem.experts else 16)
    limits = {"block_n": (32, 256), "block_k": (128, 512), "warps": (1, 8), "split_k": split_k}
    changed = [config._replace(stages=config.stages + step) for step in (-1, 1) if 2 <= config.stages + step <= 5]
    for field, (low, high) in limits.items():
        values = (getattr(config, field) // 2, getattr(config, field) * 2)
        changed += [config._replace(**{field: value}) for value in values if low <= value <= high]
    for other in changed if config.block_m else ():
        fits = other.split_k == 1 or _tiles(problem, other.block_m, other.block_n) <= MAX_SPLIT_K_TILES
        if fits and other == other.fitted(problem.format) and other.block_n * other.block_k <= 16384 * other.warps:
            yield other
