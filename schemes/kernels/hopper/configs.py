"""How the two CUDA kernels tile a GEMM, and the shared memory that a tile takes."""

import math
from typing import NamedTuple

from .formats import BLOCK_K, Weights

_MAX_TMA_STAGES = 4
MAX_CLUSTER = 8
PRODUCER_WARPS = 4
_PRODUCER_REGISTERS = 32
CLUSTER_SHARES = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 8: 0.91}  # by a cluster's size: the SMs that such clusters can fill
_SM_KIB = 228


def shared_limit(blocks_per_sm: int) -> int:
    """Bytes for a block. The driver keeps 1 KiB beside each."""
    return (_SM_KIB // blocks_per_sm - 1) << 10


def _padded(size: int, multiple: int) -> int:
    return size + -size % multiple


def _sums_bytes(config: "Config") -> int:
    return 4 * config.slices_k * config.block_m * (config.block_n + 4)


def _margins_bytes(config: "Config") -> int:
    return _padded(10 * config.block_n + 8 * config.block_m + 8, 16)


def _inbox_bytes(config: "Config") -> int:
    """For the partial results that the cluster's blocks send each other."""
    return 0 if config.split_k == 1 else 4 * config.block_n * _padded(config.block_m, config.split_k)


class Memory(NamedTuple):
    """In bytes of shared memory."""

    declared: int  # `sizeof(Memory)` in the kernel
    needed: int  # with the cluster's inbox
    tma_stages: int = 0


class DecodeConfig(NamedTuple):
    """gemm_decode.cu says what the first three mean."""

    block_m: int
    warps_n: int
    slices_k: int
    blocks_per_sm: int  # which sets the registers that a thread may use
    rotates: bool = False  # Every block then rotates x for itself, which saves a launch.
    split_k: int = 1  # the blocks of a cluster

    @property
    def lane_rows(self) -> int:
        return 4

    @property
    def block_n(self) -> int:
        return 32 * self.warps_n

    @property
    def wgmma(self) -> bool:
        return self.block_m >= 32 and self.warps_n % 4 == 0

    @property
    def stages(self) -> int:
        return 2

    @property
    def rounds(self) -> int:
        """As many K steps as give each thread one piece of x to rotate, or four to copy."""
        pieces = 1 if self.rotates else 4
        return 1 if self.wgmma else max(1, 2 * pieces * self.warps_n // self.block_m)

    def memory(self, weights: Weights) -> Memory:
        loading = self.stages * self.block_n * weights.row_bytes + 4 * self.block_m * self.rounds * BLOCK_K
        declared = max(self.slices_k * loading, _sums_bytes(self)) + _margins_bytes(self)
        return Memory(declared, declared + _inbox_bytes(self))


class PrefillConfig(NamedTuple):
    """gemm_prefill.cu says what the first three mean."""

    block_m: int
    warps_n: int
    slices_k: int
    blocks_per_sm: int = 1
    lane_rows: int = 2  # A warp takes eight times as many of N.
    split_k: int = 1

    @property
    def block_n(self) -> int:
        return 8 * self.lane_rows * self.warps_n

    @property
    def wgmma(self) -> bool:
        return True

    @property
    def stages(self) -> int:
        """Of the weights. A tall tile's steps are long, and x needs the room."""
        return 2 if self.block_m >= 192 else 3

    @property
    def registers(self) -> tuple[int, int, int]:
        """A thread's at the start, then a producer's and a consumer's. What is left lets the next prologue start."""
        groups = self.warps_n * self.slices_k // 4
        wanted = _PRODUCER_REGISTERS + groups * (self.lane_rows * self.block_m // 4 + 80 + 8 * self.lane_rows)
        start = min(_padded(wanted // (groups + 1), 8), 512 // (self.blocks_per_sm * (groups + 1)) // 8 * 8)
        consumer = min((start * (groups + 1) - _PRODUCER_REGISTERS) // groups // 8 * 8, 248)
        return start, start * (groups + 1) - groups * consumer, consumer

    def memory(self, weights: Weights) -> Memory:
        """With as many TMA stages of x as fit beside the weights, and at least two."""
        head = _padded(16 * _MAX_TMA_STAGES * (self.slices_k + PRODUCER_WARPS) + _margins_bytes(self), 1024)
        steps = self.slices_k * self.stages * self.block_n * weights.row_bytes
        stage = self.slices_k * self.block_m * BLOCK_K * (1 if weights.int8 else 2)
        stages = max(2, min((shared_limit(self.blocks_per_sm) - head - steps) // stage, _MAX_TMA_STAGES))
        declared = head + _padded(max(steps + stages * stage, _sums_bytes(self)), 1024)
        return Memory(declared, max(declared, head + _sums_bytes(self) + _inbox_bytes(self)), stages)


Config = DecodeConfig | PrefillConfig


class Tail(NamedTuple):
    """A second launch for the outputs from `start` on, in smaller pieces, where a last wave would leave SMs idle."""

    start: int
    config: PrefillConfig


class Plan(NamedTuple):
    weights: Weights
    config: Config
    tail: Tail | None = None

    @property
    def offset(self) -> bool:
        """Whether a trellis's values enter the MMA plus 128, which saves converting them."""
        return self.weights.trellis and not self.config.wgmma


def grid(config: Config, m: int, n: int) -> tuple[int, int, int]:
    return -(-n // config.block_n), config.split_k, -(-m // config.block_m)


def load(config: Config, m: int, n: int, sms: int) -> int:
    """The blocks on the busiest SM, if they are spread evenly."""
    return -(-math.prod(grid(config, m, n)) // int(sms * CLUSTER_SHARES[config.split_k]))


def resident(config: Config, weights: Weights) -> int:
    """The blocks that an SM holds at once."""
    return min(config.blocks_per_sm, (_SM_KIB << 10) // (config.memory(weights).needed + 1024))


def has_prologue(config: Config, weights: Weights) -> bool:
    """For a linear layer."""
    return weights.needs_order if isinstance(config, PrefillConfig) else weights.rotated and not config.rotates


def fits(config: Config, weights: Weights) -> bool:
    """A trellis's outputs are rotated in runs of 64."""
    return config.memory(weights).needed <= shared_limit(1) and (config.block_n >= 64 or not weights.trellis)


def prologue_tile(m: int, width: int, int8: bool) -> tuple[int, int, int]:
    """A thread's pieces of eight inputs, a block's warps, and a token's blocks. In int8 that is one."""
    least = 2 if m > 256 and width >= 1024 else 1
    pieces = next(count for count in (least, 2, 4, 8) if not int8 or count * 16 * 256 >= width)
    warps = -(-width // (256 * pieces))
    chunks = 1 if int8 else -(-warps // 8)
    return pieces, -(-warps // chunks), chunks
