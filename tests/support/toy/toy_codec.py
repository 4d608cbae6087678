"""Another package's schemes, written against the public interface alone."""

from dataclasses import dataclass

import torch

from schemes import Codec, Float16Scales, Integers, Scheme, TensorSpec, Transform


@dataclass(frozen=True)
class Tiles(Codec):
    """Nibbles that run down the columns of 16 x 16 tiles, under a scale for each tile and a gain for each row."""

    clip: float = 2.6
    kind = "toy_tiles"
    tile = 16, 16

    def tensors(self, rows, columns):
        return {
            "weight_tiles": TensorSpec(torch.uint8, (rows // 16, columns * 8), row_span=16),
            "weight_step": TensorSpec(torch.float16, (rows // 16, columns // 16), row_span=16),
            "weight_gain": TensorSpec(torch.float32, (rows,), by_column=False),
        }

    def decode(self, tensors):
        packed, step = tensors["weight_tiles"], tensors["weight_step"].float()
        codes = torch.stack([packed & 15, packed >> 4], -1).view(*step.shape, 16, 16)
        tiles = (codes - 7.5) * step[..., None, None]
        return tiles.permute(0, 3, 1, 2).reshape(16 * len(step), -1) * tensors["weight_gain"][:, None]

    def encode(self, x, hints):
        gain = hints.fixed.get("weight_gain", x.square().mean(1).sqrt().clamp(min=1e-20))
        tiles = (x / gain[:, None]).view(len(x) // 16, 16, -1, 16).permute(0, 2, 3, 1)
        step = (tiles.square().mean((2, 3)).sqrt() * (self.clip / 7.5)).clamp(min=1e-4).half()
        codes = (tiles / step.float()[..., None, None] + 7.5).round().clamp(0, 15).to(torch.uint8).flatten(1)
        tensors = {"weight_tiles": codes[:, ::2] | codes[:, 1::2] << 4, "weight_step": step, "weight_gain": gain}
        x -= self.decode(tensors)
        return tensors


@dataclass(frozen=True)
class Reflection(Transform):
    """Evens out the features, then reflects each run, which is its own inverse."""

    size: int = 32
    kind = "toy_reflection"

    def fit(self, importance, power):
        runs = (importance / (power + 1e-20)).view(-1, self.size) ** 0.25
        return (runs / runs.mean(1, keepdim=True)).clamp(0.1, 10).flatten().half()

    def _reflected(self, x):
        runs = x.unflatten(1, (-1, self.size))
        return (runs - 2 * runs.mean(2, keepdim=True)).flatten(1)

    def forward(self, x, vector):
        return self._reflected(x * vector)

    def inverse(self, x, vector):
        return self._reflected(x) / vector


TOY = Scheme("toy", Tiles(), output_transform=Reflection(32))
TOY_INT = Scheme(
    "toy_int", Integers(5), Float16Scales(32), input_transform=Reflection(64), output_transform=Reflection(16)
)
