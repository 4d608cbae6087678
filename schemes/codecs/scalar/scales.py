"""Ways to store a group's scale, some of them under an outer scale for the row or the whole matrix."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from schemes.codecs.base import TensorSpec
from schemes.errors import SchemeError


def power_of_two(exponent: Tensor) -> Tensor:
    """Exact for exponents from -127 to 127, which `exp2` does not promise."""
    return ((exponent.int() + 127) << 23).clamp_(min=1 << 22).view(torch.float32)


def _floor_log2(x: Tensor) -> Tensor:
    return (x.abs().view(torch.int32) >> 23) - 127


@dataclass(frozen=True)
class GroupScales(ABC):
    group: int
    kind: ClassVar[str]
    dtype: ClassVar[torch.dtype]
    signed: ClassVar[bool]

    def __post_init__(self) -> None:
        if self.group not in (16, 32, 64, 128):
            raise SchemeError(f"a group holds 16, 32, 64 or 128 weights, not {self.group}")

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {"weight_scale": TensorSpec(self.dtype, (rows, columns // self.group))}

    def outer(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        """The outer scale's tensors, from the ideal scales [N, groups] and the largest in the whole matrix."""
        return {}

    def scaled(self, scales: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Applies the outer scale."""
        return scales

    def of_groups(self, stored: Tensor) -> Tensor:
        """Float32, before the outer scale."""
        return stored.float()

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Float32 [N, groups]."""
        return self.scaled(self.of_groups(tensors["weight_scale"]), tensors)

    @abstractmethod
    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        """Storable scales [steps, N, groups] near the ideal ones."""


@dataclass(frozen=True)
class Float16Scales(GroupScales):
    """A signed float16 per group."""

    kind = "float16"
    dtype = torch.float16
    signed = True

    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        return (ideal * (1 + steps / 128)).half()


@dataclass(frozen=True)
class E8M0Scales(GroupScales):
    """A power of two per group: byte b stands for 2 ** (b - 127)."""

    kind = "e8m0"
    dtype = torch.uint8
    signed = False

    def of_groups(self, stored: Tensor) -> Tensor:
        return power_of_two(stored.int() - 127)

    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        # Byte 0 is a subnormal, which GPUs may flush, and byte 255 is NaN.
        return (_floor_log2(ideal) + 127 + steps).clamp_(1, 254).to(torch.uint8)


@dataclass(frozen=True)
class E4M3Scales(GroupScales):
    """A float8 per group, divided by one float32 that fused matrices share."""

    kind = "e4m3"
    dtype = torch.float8_e4m3fn
    signed = False

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return super().tensors(rows, columns) | {"weight_global_scale": TensorSpec(torch.float32, (1,), 0, False)}

    def scaled(self, scales: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        return scales / tensors["weight_global_scale"]

    def outer(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        largest = ideal.abs().max() if largest is None else largest
        # 256 of 448 leaves the largest group six codes to search upwards.
        return {"weight_global_scale": torch.where(largest > 0, 256 / largest.clamp(min=1e-30), 1.0).view(1)}

    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        nearest = (ideal.abs() * outer["weight_global_scale"]).clamp_(max=448).to(self.dtype).view(torch.uint8)
        return (nearest.int() + steps).clamp_(1, 126).to(torch.uint8).view(self.dtype)


@dataclass(frozen=True)
class Int8Scales(GroupScales):
    """A signed int8 per group, times a power of two per row."""

    kind = "int8"
    dtype = torch.int8
    signed = True

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return super().tensors(rows, columns) | {"weight_exponent": TensorSpec(torch.int8, (rows, 1), 1, False)}

    def scaled(self, scales: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        return scales * power_of_two(tensors["weight_exponent"])

    def outer(self, ideal: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
        exponent = _floor_log2(ideal.abs().amax(-1, keepdim=True) / 127) + 1
        return {"weight_exponent": exponent.clamp_(-126, 120).to(torch.int8)}

    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        mantissa = (ideal.abs() / power_of_two(outer["weight_exponent"])).floor_() + steps
        return mantissa.clamp_(0, 127).copysign_(ideal).to(torch.int8)


@dataclass(frozen=True)
class PositiveScales(GroupScales):
    """A positive float per group. Stock vLLM casts it to the model's dtype, so that is its `precision`."""

    precision: str = "bfloat16"
    kind = "positive"
    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision not in ("bfloat16", "float16", "float32"):
            raise SchemeError(f"scales are bfloat16, float16 or float32, not {self.precision}")

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return getattr(torch, self.precision)

    def propose(self, ideal: Tensor, steps: Tensor, outer: Mapping[str, Tensor]) -> Tensor:
        # A float32 model is served in 16 bits, and must not lose by that.
        rounded, least = (torch.float16, 2.0**-24) if self.precision == "float16" else (torch.bfloat16, 2.0**-126)
        return (ideal.abs() * (1 + steps / 128)).clamp_(min=least).to(rounded).to(self.dtype)
