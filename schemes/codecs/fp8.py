"""FP8 with a float32 scale for each block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from schemes.errors import SchemeError

from .base import Codec, Hints, KernelFormat, TensorSpec

_LARGEST = 448.0


@dataclass(frozen=True)
class Float8:
    """Each weight is one float8_e4m3fn number."""

    kind: ClassVar[str] = "float8_e4m3"
    bits: ClassVar[int] = 8


@dataclass(frozen=True)
class BlockScales:
    """A float32 per block of `rows` x `group` weights; a `group` of 0 spans the row. Edges may be ragged."""

    rows: int
    group: int
    kind: ClassVar[str] = "block"

    def __post_init__(self) -> None:
        if self.rows < 1 or self.group < 0:
            raise SchemeError(f"{self.rows} x {self.group} is not a block size")


def holds_nan(stored: Tensor) -> bool:
    """For float8_e4m3fn, which torch cannot search by itself."""
    return bool(stored.view(torch.int8).max() == 127 or stored.view(torch.uint8).max() == 255)


def to_float32(stored: Tensor) -> Tensor:
    if stored.dtype != torch.float8_e4m3fn or stored.is_cuda or not stored.numel() or holds_nan(stored):
        return stored.float()
    # Torch converts float8 one element at a time on a CPU; moving the bits into a float16 vectorises.
    bits = stored.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)


@dataclass(frozen=True)
class Fp8Codec(Codec):
    scales: BlockScales
    kind = "fp8"
    ragged = near_lossless = decodes_by_row = True
    weighted = False

    @property
    def tile(self) -> tuple[int, int]:
        return self.scales.rows, self.scales.group or 1

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        grid = -(-rows // self.scales.rows), -(-columns // (self.scales.group or columns))
        return {
            "weight": TensorSpec(torch.float8_e4m3fn, (rows, columns)),
            "weight_scale": TensorSpec(torch.float32, grid, self.scales.rows, bool(self.scales.group)),
        }

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        weight, scales = to_float32(tensors["weight"]), tensors["weight_scale"].float()
        (rows, columns), group = weight.shape, self.scales.group or weight.shape[1]
        if len(scales) != rows:
            scales = scales.repeat_interleave(self.scales.rows, 0)[:rows]
        if columns % group:
            return weight.mul_(scales.repeat_interleave(group, 1)[:, :columns])
        return weight.unflatten(1, (-1, group)).mul_(scales[..., None]).flatten(1)

    def encode(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        (rows, columns), height, width = x.shape, self.scales.rows, self.scales.group or x.shape[1]
        padded = F.pad(x, (0, -columns % width, 0, -rows % height)) if rows % height or columns % width else x
        blocks = padded.view(-1, height, padded.shape[1] // width, width)
        amax = blocks.abs().amax(3, keepdim=True).amax(1, keepdim=True)
        scale = torch.where(amax > 0, (amax / _LARGEST).clamp_(min=torch.finfo(torch.float32).tiny), 1.0)
        stored = (blocks / scale).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
        x -= to_float32(stored).mul_(scale).view(padded.shape)[:rows, :columns]
        return {"weight": stored.view(padded.shape)[:rows, :columns], "weight_scale": scale[:, 0, :, 0]}

    @property
    def kernel_format(self) -> KernelFormat | None:
        if self.scales.group and (self.scales.group < 16 or self.scales.group.bit_count() > 1):
            return None  # A GEMM's tile must hold whole groups, or lie inside one.
        return KernelFormat(Float8.kind, 8, self.scales.kind if self.scales.group else "none", self.scales.group, ())

    def kernel_scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        scales = tensors["weight_scale"]
        return scales, scales.new_ones(scales.shape[:2]) if self.scales.group else scales[..., 0].clone()
