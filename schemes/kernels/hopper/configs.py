"""How the two CUDA kernels tile a GEMM, and a cost model that picks between their configs."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from schemes.codecs.base import KernelFormat
from schemes.kernels.configs import m_bucket
from schemes.kernels.repack import PANEL_ROWS

BLOCK_K = 128
DECODE_STAGES, PREFILL_STAGES, _MAX_TMA_STAGES = 2, 3, 4
MAX_CLUSTER, MAX_SHARED_BYTES = 8, 227 << 10
MAX_FUSED_ROTATION_M = 4  # Every block rotates x for itself, which only pays for a few tokens.
_MAX_DECODE_M = 256
_MAX_PREFILL_M = 4096  # Beyond that, dequantizing the matrix once costs next to nothing.


def scale_bytes(format: KernelFormat, k: int = BLOCK_K) -> int:
    return k // format.group * (2 if format.scales == "float16" else 1)


class DecodeConfig(NamedTuple):
    """gemm_decode.cu says what the first three mean."""

    block_m: int
    tiles_n: int
    slices_k: int
    blocks_per_sm: int  # which sets the registers that a thread may use
    split_k: int = 1  # the blocks of a cluster

    @property
    def wgmma(self) -> bool:
        return self.block_m >= 32 and self.tiles_n % 4 == 0

    @property
    def rounds(self) -> int:
        """As many K steps as give each thread one piece of x to rotate, or four to copy."""
        pieces = 1 if self.block_m <= MAX_FUSED_ROTATION_M else 4
        return 1 if self.wgmma else max(1, 2 * pieces * self.tiles_n // self.block_m)

    def shared_bytes(self, format: KernelFormat) -> int:
        block_n, step = self.tiles_n * PANEL_ROWS, BLOCK_K // 2 + scale_bytes(format)
        loading = DECODE_STAGES * block_n * step + 4 * self.block_m * self.rounds * BLOCK_K
        return self.slices_k * max(loading, 4 * self.block_m * (block_n + 4)) + 4 * block_n

    @property
    def inbox_bytes(self) -> int:
        """For the partial results that the cluster's blocks send each other."""
        rows = -(-self.block_m // self.split_k) * self.split_k
        return 0 if self.split_k == 1 else 4 * self.tiles_n * PANEL_ROWS * rows

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return -(-n // (self.tiles_n * PANEL_ROWS)), self.split_k, -(-m // self.block_m)


class PrefillConfig(NamedTuple):
    """gemm_prefill.cu says what these mean."""

    block_m: int
    tiles_n: int
    slices_k: int

    @property
    def warps(self) -> int:
        return 4 * self.tiles_n * self.slices_k

    def shared_memory(self, format: KernelFormat) -> tuple[int, int]:
        """How many TMA stages of x fit beside the weights, and the bytes of it all."""
        weights = self.warps * PREFILL_STAGES * 16 * (BLOCK_K // 2 + scale_bytes(format))
        stage = self.slices_k * (2 * self.block_m * BLOCK_K + 16)
        stages = min((MAX_SHARED_BYTES - weights) // stage, _MAX_TMA_STAGES)
        return stages, weights + stages * stage

    def grid(self, m: int, n: int) -> tuple[int, int, int]:
        return -(-n // (64 * self.tiles_n)), 1, -(-m // self.block_m)


Config = DecodeConfig | PrefillConfig
GATE_UP, DOWN = DecodeConfig(1, 2, 4, 2), DecodeConfig(1, 2, 2, 4)

# By the size of a cluster: the share of the SMs that such clusters can fill.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 8: 0.91}
# Microseconds for a block to start and end, and for a K step of one warp, or of one K slice. Fitted on an H100.
DECODE_COSTS = {
    DecodeConfig(1, 1, 4, 4): (1.37, 0.40),
    DecodeConfig(1, 1, 8, 2): (1.78, 0.31),
    DecodeConfig(1, 2, 4, 2): (1.70, 0.31),
    DecodeConfig(8, 1, 4, 4): (1.49, 0.38),
    DecodeConfig(8, 1, 8, 2): (1.52, 0.40),
    DecodeConfig(8, 2, 2, 4): (1.24, 0.42),
    DecodeConfig(16, 1, 4, 4): (1.82, 0.46),
    DecodeConfig(16, 2, 2, 4): (1.52, 0.42),
    DecodeConfig(16, 2, 4, 2): (1.77, 0.38),
    DecodeConfig(32, 2, 4, 1): (1.76, 0.59),
    DecodeConfig(32, 4, 1, 3): (1.65, 0.49),
    DecodeConfig(32, 4, 2, 2): (1.50, 0.55),
    DecodeConfig(32, 4, 3, 1): (2.37, 0.43),
    DecodeConfig(64, 4, 1, 2): (1.63, 0.71),
    DecodeConfig(64, 4, 2, 1): (2.36, 0.66),
}
PREFILL_COSTS = {
    PrefillConfig(32, 1, 4): (1.25, 0.315),
    PrefillConfig(64, 1, 4): (1.65, 0.356),
    PrefillConfig(64, 2, 2): (2.2, 0.635),
    PrefillConfig(128, 1, 2): (2.05, 0.5),
    PrefillConfig(128, 2, 1): (1.7, 0.9),
    PrefillConfig(128, 3, 1): (2.2, 1.23),
    PrefillConfig(192, 2, 1): (2.1, 1.12),
    PrefillConfig(256, 2, 1): (2.6, 1.36),
}


def _decode_estimates(format: KernelFormat, m: int, n: int, k: int, sms: int) -> Iterator[tuple[float, Config]]:
    """`m` is a power of two."""
    heights = (1,) if m <= MAX_FUSED_ROTATION_M else (m,) if m <= 16 else range(max(16, m // 4), m + 1)
    for base, (fixed, step) in DECODE_COSTS.items():
        for split_k in _USABLE if base.block_m in heights else ():
            config = base._replace(block_m=m if base.block_m == 1 else base.block_m, split_k=split_k)
            load = -(-math.prod(config.grid(m, n)) // int(sms * _USABLE[split_k]))
            waves, steps = -(-load // config.blocks_per_sm), -(-k // (BLOCK_K * split_k))
            mainloop = load * steps * config.tiles_n / 4 + 0.19 * waves * -(-steps // config.slices_k)
            reduction = 1.05 + load * config.block_m * config.tiles_n / 200 if split_k > 1 else 0
            if config.shared_bytes(format) + config.inbox_bytes <= MAX_SHARED_BYTES:
                yield waves * fixed + mainloop * step + reduction, config


@cache
def _cheapest(format: KernelFormat, m: int, n: int, k: int, sms: int) -> Config | None:
    rivals: list[tuple[float, Config | None]] = []
    for config, (fixed, step) in PREFILL_COSTS.items():
        if config.block_m < 2 * m:
            waves = -(-math.prod(config.grid(m, n)) // sms)
            rivals.append((waves * (fixed + -(-k // (BLOCK_K * config.slices_k)) * config.slices_k * step), config))
    if m <= _MAX_DECODE_M:
        rivals += _decode_estimates(format, m_bucket(m), n, k, sms)
    else:  # Microseconds to dequantize it all, and for cuBLAS, on an H100.
        rivals.append((5.3 + n * k / 1e6 * (0.91 + m / 3 / sms), None))
    return min(rivals, key=lambda rival: rival[0])[1]


def best_config(format: KernelFormat, m: int, n: int, k: int, sms: int) -> Config | None:
    """The cheapest by their estimates. None if dequantizing the whole matrix first is cheaper still."""
    return None if m > _MAX_PREFILL_M else _cheapest(format, m_bucket(m) if m <= 128 else -(-m // 64) * 64, n, k, sms)
