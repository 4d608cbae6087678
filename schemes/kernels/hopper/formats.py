"""Which packed matrices the CUDA kernels read, and what they are compiled for to do so."""

import math
from functools import cache
from typing import NamedTuple

import torch

from schemes.codecs.base import KernelFormat
from schemes.kernels.repack import PANEL_ROWS, PLAIN, TRELLIS, Packed, panel_count, plane_count, rotation_size

BLOCK_K = 128
_MOST_INT8_COLUMNS = 32768  # To find a token's scale, one block holds it all in registers.


class Weights(NamedTuple):
    format: KernelFormat
    scale_dtype: torch.dtype
    rotated: bool
    int8: bool  # whether they are dequantized to int8

    @property
    def trellis(self) -> bool:
        return self.format.values == TRELLIS

    @property
    def rotation(self) -> int:
        """The columns of a run, or 0."""
        return rotation_size(self.format) * self.rotated

    @property
    def scale_bytes(self) -> int:
        """Of one row in one K step."""
        return BLOCK_K * self.scale_dtype.itemsize // self.format.group if self.format.group else 0

    @property
    def row_bytes(self) -> int:
        """What one row of one K step takes in shared memory."""
        padded = self.trellis or self.format.bits in (3, 5, 8)
        return (18 if padded else 16) * self.format.bits + max(self.scale_bytes, 4)

    @property
    def needs_order(self) -> bool:
        """Whether the prefill kernel reads x in the MMA's order, which takes a prologue."""
        return self.rotated or self.format.bits not in (4, 8)

    @property
    def table(self) -> tuple[int, ...]:
        return () if self.trellis else self.format.table[4:] if self.format.bits == 4 else self.format.table[:2]


def weights_of(packed: Packed, dtype: torch.dtype, int8: bool = False) -> Weights | None:
    """For activations of that dtype. None if the matrix is left to Triton."""
    weights = Weights(packed.format, packed.scales.dtype, packed.rotated, int8)
    whole = packed.out_features % PANEL_ROWS == packed.in_features % max(packed.format.group, 32) == 0
    short = not int8 or packed.in_features <= _MOST_INT8_COLUMNS
    return weights if whole and short and _is_readable(weights, dtype) else None


@cache
def _is_readable(weights: Weights, dtype: torch.dtype) -> bool:
    values, bits, _, group, table = weights.format
    return (
        dtype in (torch.bfloat16, torch.float16)
        and values != PLAIN
        and (values != "table" or bits < 4 or len(table) > 4)
        and (values != "float8_e4m3" or dtype == torch.bfloat16)  # Its scales underflow float16.
        and (group in (0, BLOCK_K) or (group in (16, 32, 64) and 4 <= weights.scale_bytes <= 16))
        and weights.scale_bytes != 1
    )


def definitions(weights: Weights, k: int) -> dict[str, object]:
    """For weights.cuh. They depend on K only through its alignment, so that most matrices share their kernels."""
    format, size = weights.format, weights.scale_dtype.itemsize
    planes = format.bits if weights.trellis else plane_count(format)
    scales = format.scales if format.scales in ("none", "e8m0", "e4m3") else str(weights.scale_dtype).split(".")[1]
    window, multiplier = format.table[:2] if weights.trellis else (8, 0)
    panels = panel_count(format, PANEL_ROWS, k)
    return {
        "values": format.values,
        "bits": format.bits,
        "planes": planes,
        "window": window,
        "multiplier": f"{multiplier}u",
        "scales": f"scales_{scales}",
        "group": format.group or BLOCK_K,
        "scale_size": size if format.group else 0,
        "int8": int(weights.int8),
        "panel_steps": panels and k // panels // BLOCK_K,
        "code_alignment": math.gcd(16, k * format.bits // planes // 8),
        "scale_alignment": math.gcd(weights.scale_bytes, k * weights.scale_bytes // BLOCK_K) or 4,
    }
