"""Trellis-coded tiles under a scale for each row. They suit Gaussian weights, so a scheme rotates them first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from schemes.backends import implementation
from schemes.codecs.base import Codec, Hints, KernelFormat, TensorSpec
from schemes.errors import SchemeError
from schemes.packing import pack, unpack

from .code import TILE, Code, from_rings, ring_values, to_rings
from .reference import GRAIN, LARGEST_TARGET

# The values' standard deviation, and by bits how much wider than the weights' it should be.
_DEVIATION, _SPREAD = 36.95, {2: 1.02, 3: 1.08, 4: 1.12, 5: 1.16}
# The code cannot follow a run of weights that is far louder than its row, so such a run sets the scale.
_RUN, _LOUDEST = 64, 1.6


@dataclass(frozen=True)
class TrellisCodec(Codec):
    """`code` explains the fields."""

    symbol_bits: int
    window: int
    multiplier: int
    kind = "trellis_byte_sum"
    tile = TILE, TILE
    slow = True

    def __post_init__(self) -> None:
        if self.symbol_bits not in _SPREAD or not 12 <= self.window <= 14 or not 0 < self.multiplier < 2**32:
            raise SchemeError("a trellis has 2 to 5 bits, a window of 12 to 14 and a multiplier of 32 bits")

    @property
    def code(self) -> Code:
        return Code(self.symbol_bits, self.window, self.multiplier)

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        return {
            "weight_packed": TensorSpec(torch.uint8, (rows, columns * self.symbol_bits // 8)),
            "weight_scale": TensorSpec(torch.bfloat16, (rows, 1), by_column=False),
        }

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        symbols = unpack(tensors["weight_packed"], self.symbol_bits)
        return from_rings(ring_values(self.code, to_rings(symbols)), len(symbols)) * tensors["weight_scale"].float()

    def fixed(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        size = math.gcd(x.shape[1], _RUN)
        # In float64, so that the order in which a GPU adds them up does not show.
        runs = torch.linalg.vector_norm(x.view(len(x), -1, size), dim=2).double() / size**0.5
        rms = torch.maximum(runs.square().mean(1, keepdim=True).sqrt(), runs.amax(1, keepdim=True) / _LOUDEST)
        return {"weight_scale": (rms * (_SPREAD[self.symbol_bits] / _DEVIATION)).bfloat16()}

    def encode(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        stored, code = (hints.fixed or self.fixed(x, hints))["weight_scale"], self.code
        scale = stored.float()
        levels = (x / scale).nan_to_num_(0.0).clamp_(-LARGEST_TARGET, LARGEST_TARGET)
        targets = to_rings(levels.mul_(code.level / GRAIN).round_().int().mul_(GRAIN))
        symbols = implementation(__package__, hints.backend).viterbi(code, targets)
        x -= from_rings(ring_values(code, symbols), len(x)) * scale
        return {"weight_packed": pack(from_rings(symbols, len(x)), code.bits), "weight_scale": stored}

    @property
    def kernel_format(self) -> KernelFormat:
        return KernelFormat("trellis", self.symbol_bits, "none", 0, (self.window, self.multiplier))

    def kernel_scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return tensors["weight_scale"][..., :0], tensors["weight_scale"][..., 0].float()
