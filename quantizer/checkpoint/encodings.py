"""How a source's bytes stand for weights. Each encoding decodes a 2-D run of rows to float32."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from schemes import BlockScales, Float8, Scheme
from schemes.builtin import FP8_BLOCK, FP8_CHANNEL
from schemes.codecs.scalar.scales import power_of_two
from schemes.packing import unpack

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Encoding:
    """Plain floats, and the interface of the others."""

    label: str
    bits: int

    @property
    def scheme(self) -> Scheme | None:
        """The scheme that holds the same codes, so that they can be moved without loss."""
        return None

    @property
    def row_alignment(self) -> int:
        """Runs of rows decode on their own if they start and end at multiples of this."""
        return 1

    def row_span(self, suffix: str) -> int:
        """How many rows one entry of this tensor's first axis covers; 0 if it serves them all."""
        return 1

    def as_scheme(self, tensors: Tensors) -> Tensors:
        return tensors

    def decode(self, tensors: Tensors) -> Tensor:
        return tensors["weight"].to(torch.float32, copy=True)


@dataclass(frozen=True)
class Packed(Encoding):
    """One of our own schemes. ModelOpt's NVFP4 differs only in storing the global scale's reciprocal."""

    format: Scheme

    @property
    def scheme(self) -> Scheme:
        return self.format

    @cached_property
    def _spans(self) -> dict[str, int]:
        return {suffix: spec.row_span for suffix, spec in self.format.tensors(*self.format.codec.tile).items()}

    @property
    def row_alignment(self) -> int:
        return self.format.row_alignment

    def row_span(self, suffix: str) -> int:
        return self._spans.get(suffix, 0)

    def as_scheme(self, tensors: Tensors) -> Tensors:
        if "weight_scale_2" not in tensors:
            return tensors
        moved = dict(tensors)
        moved["weight_global_scale"] = 1 / moved.pop("weight_scale_2").float()
        return moved

    def decode(self, tensors: Tensors) -> Tensor:
        return self.format.decode(self.as_scheme(tensors))


@dataclass(frozen=True)
class ScaledFloat8(Encoding):
    """FP8 under a float or exponent scale per block. `rows` 0 is one scale for the whole matrix."""

    rows: int
    group: int
    e4m3: bool  # else E5M2 or AMD's variant, which no scheme holds

    @cached_property
    def _format(self) -> Scheme:
        return Scheme(self.label, Float8(), BlockScales(self.rows or 1, self.group))

    @cached_property
    def scheme(self) -> Scheme | None:
        return next((known for known in (FP8_BLOCK, FP8_CHANNEL) if self.e4m3 and known == self._format), None)

    @property
    def row_alignment(self) -> int:
        return self.rows or 1

    def row_span(self, suffix: str) -> int:
        return self.rows if suffix == "weight_scale" else 1

    def as_scheme(self, tensors: Tensors) -> Tensors:
        weight, scale = tensors["weight"], tensors["weight_scale"]
        scale = power_of_two(scale.int() - 127) if scale.dtype == torch.uint8 else scale.float()
        return {"weight": weight, "weight_scale": scale if self.rows else scale.expand(len(weight), 1)}

    def decode(self, tensors: Tensors) -> Tensor:
        return self._format.decode(self.as_scheme(tensors))


@dataclass(frozen=True)
class Affine(Encoding):
    """scale x code + bias per group, as MLX stores it. Symmetric packed integers have no stored bias."""

    def decode(self, tensors: Tensors) -> Tensor:
        scale = tensors["weight_scale"].float()[..., None]
        codes = unpack(tensors["weight_packed"], self.bits).float().unflatten(1, (scale.shape[1], -1))
        if "weight_bias" in tensors:
            return codes.mul_(scale).add_(tensors["weight_bias"].float()[..., None]).flatten(1)
        return codes.sub_(2 ** (self.bits - 1)).mul_(scale).flatten(1)
