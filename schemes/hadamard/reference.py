"""The orthonormal Hadamard transform on each run of columns. It is its own inverse."""

import torch
from torch import Tensor

ROTATION = 32


def rotate(x: Tensor, size: int = ROTATION) -> Tensor:
    runs = x.unflatten(-1, (-1, size))
    if x.is_cuda:  # Tall [n, 32] x [32, 32] GEMMs are reported to zero rows on gfx1201.
        return _butterflies(runs).flatten(-2)
    return (runs @ _butterflies(torch.eye(size, dtype=x.dtype, device=x.device))).flatten(-2)


def _butterflies(runs: Tensor) -> Tensor:
    for _ in range(runs.shape[-1].bit_length() - 1):
        even, odd = runs[..., 0::2], runs[..., 1::2]
        runs = torch.cat([even + odd, even - odd], -1)
    return runs * runs.shape[-1] ** -0.5


def rotate_(x: Tensor) -> None:
    x.copy_(rotate(x))
