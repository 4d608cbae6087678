"""Ways to store a group's scale.

Each kind declares its tensors and decodes them to one float32 per row and group. The searched kinds also fix
what a row's or matrix's groups share (`_frame`), and propose storable scales near ideal ones, one for each step.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from schemes.errors import SchemeError


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    # How many of the matrix's rows one entry of axis 0 covers; 0 if the tensor serves the whole matrix.
    row_span: int = 1


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact for exponents from -127 to 127, which `exp2` does not promise."""
    return ((exponent.int() + 127) << 23).clamp_(min=1 << 22).view(torch.float32)


def _floor_log2(x: Tensor) -> Tensor:
    return (x.abs().view(torch.int32) >> 23) - 127


@dataclass(frozen=True)
class _Grouped:
    group: int
    _dtype: ClassVar[torch.dtype]
    _signed: ClassVar[bool]

    def __post_init__(self) -> None:
        if self.group not in (16, 32, 64, 128):
            raise SchemeError(f"a group holds 16, 32, 64 or 128 weights, not {self.group}")

    def _tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {"weight_scale": TensorSpec(self._dtype, (rows, columns // self.group))}

    def _frame(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True)
class Float16Scales(_Grouped):
    """A signed float16 per group."""

    kind: ClassVar[str] = "float16"
    _dtype = torch.float16
    _signed = True

    def _decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight_scale"].float()

    def _propose(self, ideal: Tensor, steps: Tensor, frame: Mapping[str, Tensor]) -> Tensor:
        return (ideal * (1 + steps / 128)).half()


@dataclass(frozen=True)
class E8M0Scales(_Grouped):
    """A power of two per group: byte b stands for 2 ** (b - 127)."""

    kind: ClassVar[str] = "e8m0"
    _dtype = torch.uint8
    _signed = False

    def _decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return power_of_two(tensors["weight_scale"].int() - 127)

    def _propose(self, ideal: Tensor, steps: Tensor, frame: Mapping[str, Tensor]) -> Tensor:
        # Byte 0 is a subnormal, which GPUs may flush, and byte 255 is NaN.
        return (_floor_log2(ideal) + 127 + steps).clamp_(1, 254).to(torch.uint8)


@dataclass(frozen=True)
class E4M3Scales(_Grouped):
    """A float8 per group, divided by one float32 that fused matrices share."""

    kind: ClassVar[str] = "e4m3"
    _dtype = torch.float8_e4m3fn
    _signed = False

    def _tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return super()._tensors(rows, columns) | {"weight_global_scale": TensorSpec(torch.float32, (1,), 0)}

    def _decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight_scale"].float() / tensors["weight_global_scale"]

    def _frame(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        largest = ideal.abs().max() if largest is None else largest
        # 256 of 448 leaves the largest group six codes to search upwards.
        return {"weight_global_scale": torch.where(largest > 0, 256 / largest.clamp(min=1e-30), 1.0).view(1)}

    def _propose(self, ideal: Tensor, steps: Tensor, frame: Mapping[str, Tensor]) -> Tensor:
        nearest = (ideal.abs() * frame["weight_global_scale"]).clamp_(max=448).to(self._dtype).view(torch.uint8)
        return (nearest.int() + steps).clamp_(1, 126).to(torch.uint8).view(self._dtype)


@dataclass(frozen=True)
class Int8Scales(_Grouped):
    """A signed int8 per group, times a power of two per row."""

    kind: ClassVar[str] = "int8"
    _dtype = torch.int8
    _signed = True

    def _tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return super()._tensors(rows, columns) | {"weight_exponent": TensorSpec(torch.int8, (rows, 1))}

    def _decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight_scale"].float() * power_of_two(tensors["weight_exponent"])

    def _frame(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        exponent = _floor_log2(ideal.abs().amax(-1, keepdim=True) / 127) + 1
        return {"weight_exponent": exponent.clamp_(-126, 120).to(torch.int8)}

    def _propose(self, ideal: Tensor, steps: Tensor, frame: Mapping[str, Tensor]) -> Tensor:
        mantissa = (ideal.abs() / power_of_two(frame["weight_exponent"])).floor_() + steps
        return mantissa.clamp_(0, 127).copysign_(ideal).to(torch.int8)


@dataclass(frozen=True)
class BlockScales:
    """A float32 per block of `rows` x `group` weights; a `group` of 0 spans the row. Edges may be ragged."""

    rows: int
    group: int
    kind: ClassVar[str] = "block"

    def __post_init__(self) -> None:
        if self.rows < 1 or self.group < 0:
            raise SchemeError(f"{self.rows} x {self.group} is not a block size")

    def _tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        shape = (-(-rows // self.rows), -(-columns // (self.group or columns)))
        return {"weight_scale": TensorSpec(torch.float32, shape, self.rows)}

    def _decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["weight_scale"].float().repeat_interleave(self.rows, 0)[: len(tensors["weight"])]


GroupScales = Float16Scales | E8M0Scales | E4M3Scales | Int8Scales
Scales = GroupScales | BlockScales
