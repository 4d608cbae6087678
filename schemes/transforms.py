"""Invertible linear maps that make a matrix easier to quantize, on its input or its output features."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from .backends import Backend, implementation
from .codecs.base import Hints
from .hadamard.reference import ROTATION, rotate
from .importance import balance_for

_SIGNS = 0x9E3779B97F4A7C15
_QUIETEST = 1e-6  # of the loudest in a run. Real experts have dead rows.


class Transform(ABC):
    """Subclass it as a frozen dataclass. It maps each run of `size` features by itself, under one stored vector [F].

    On the input side `x` is the matrix, and on the output side its transpose.
    """

    kind: ClassVar[str]
    size: int
    dtype: ClassVar[torch.dtype] = torch.float16  # of the vector

    @abstractmethod
    def fit(self, importance: Tensor, power: Tensor) -> Tensor:
        """The vector, from each feature's importance and its weights' sum of squares, both float32 [F].

        On the output side it sees some of the rows at a time, so a run's entries must follow from that run alone.
        """

    @abstractmethod
    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        """From weights [rows, F] to what the codec stores."""

    @abstractmethod
    def inverse(self, x: Tensor, vector: Tensor) -> Tensor:
        """And back. In plain torch, since it is part of the format's specification."""

    def forward_(self, x: Tensor, vector: Tensor, backend: Backend) -> None:
        x.copy_(self.forward(x, vector))

    def inverse_(self, x: Tensor, vector: Tensor, backend: Backend) -> None:
        x.copy_(self.inverse(x, vector))

    def _blocks(self, apply: Callable[[Tensor, Tensor], Tensor], vector: Tensor, size: int | None = None) -> Tensor:
        """[runs, size, size]: the blocks on the diagonal of the map's matrix."""
        size = size or self.size
        units = torch.eye(size, device=vector.device).repeat(1, len(vector) // size)
        return apply(units, vector).unflatten(1, (-1, size)).transpose(0, 1)

    def error_gain(self, vector: Tensor) -> Tensor:
        """[F]: each feature's squared error, for each unit of it in what the codec stores."""
        return self._blocks(self.inverse, vector).square().sum(1).flatten()

    def hessian_blocks(self, blocks: Tensor, vector: Tensor) -> Tensor:
        """Of the transformed features, from the blocks [F / B, B, B] on a Hessian's diagonal. B holds whole runs."""
        inverse = self._blocks(self.inverse, vector, blocks.shape[1])
        return inverse @ blocks @ inverse.mT

    def hints(self, hints: Hints, vector: Tensor) -> Hints:
        """For the transformed weights."""
        importance = self._blocks(self.inverse, vector).square() @ hints.importance.view(-1, self.size, 1)
        gain = self._blocks(self.forward, vector).abs().sum(1).max()
        return hints._replace(importance=importance.flatten(), amax=None if hints.amax is None else hints.amax * gain)

    def hessian(self, hessian: Tensor, vector: Tensor, backend: Backend) -> Tensor:
        """[K, K] of the transformed inputs."""
        blocks = self._blocks(self.inverse, vector)
        for _ in range(2):
            hessian = (blocks @ hessian.reshape(len(blocks), self.size, -1)).flatten(0, 1).T
        return hessian


@dataclass(frozen=True)
class BalancedHadamard(Transform):
    """Multiplies each feature by its balancing factor, then rotates."""

    kind = "balanced_hadamard"
    size = ROTATION

    def fit(self, importance: Tensor, power: Tensor) -> Tensor:
        return balance_for(importance, power)

    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        return rotate(x * vector.float(), self.size)

    def inverse(self, x: Tensor, vector: Tensor) -> Tensor:
        return rotate(x, self.size) / vector.float()

    def forward_(self, x: Tensor, vector: Tensor, backend: Backend) -> None:
        self._rotate_(x.mul_(vector.float()), backend)

    def inverse_(self, x: Tensor, vector: Tensor, backend: Backend) -> None:
        self._rotate_(x, backend).div_(vector.float())

    def hints(self, hints: Hints, vector: Tensor) -> Hints:
        factors = vector.float()
        # Rotation spreads each input's energy evenly over its run.
        importance = (hints.importance / factors.square()).view(-1, self.size).mean(1).repeat_interleave(self.size)
        amax = None if hints.amax is None else hints.amax * factors.abs().max() * self.size**0.5
        return hints._replace(importance=importance, amax=amax)

    def hessian(self, hessian: Tensor, vector: Tensor, backend: Backend) -> Tensor:
        factors = vector.float()
        return self._rotate_(self._rotate_(hessian / factors / factors[:, None], backend).T.contiguous(), backend)

    def _rotate_(self, x: Tensor, backend: Backend) -> Tensor:
        implementation("schemes.hadamard", backend).rotate_(x)
        return x


@dataclass(frozen=True)
class SignedHadamard(BalancedHadamard):
    """On runs of 64, and with a fixed pattern of signs in its vector, so that regular weights look random too."""

    # Whether each run is balanced by itself, as the output side needs.
    runwise: bool = False
    kind = "signed_hadamard"
    size = 2 * ROTATION

    def fit(self, importance: Tensor, power: Tensor) -> Tensor:
        if self.runwise:
            runs = (power / importance).view(-1, self.size)
            loudest = runs.amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
            factors = (runs / loudest).clamp(min=_QUIETEST) ** -0.25
        else:
            factors = balance_for(importance, power).view(-1, self.size)
        return (factors * _signs(power.device)).flatten().half()

    def _rotate_(self, x: Tensor, backend: Backend) -> Tensor:
        first, second = super()._rotate_(x.mul_(0.5**0.5), backend).view(-1, 2, ROTATION).unbind(1)
        difference = first - second
        first.add_(second)
        second.copy_(difference)
        return x


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.tensor([1.0 - 2 * (_SIGNS >> bit & 1) for bit in range(64)], device=device)
