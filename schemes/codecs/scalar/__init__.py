"""The bounded scale search, written three times behind one interface."""

import importlib
from typing import Protocol, cast

import torch
from torch import Tensor

from .values import Integers, Table


class Backend(Protocol):
    """`x` is contiguous float32 [N, K]; `importance` [K] weights each column's squared error."""

    def fit(
        self, x: Tensor, importance: Tensor, values: Table | Integers, group: int, targets: tuple[float, ...]
    ) -> Tensor:
        """Each group's best least-squares scale [N, K / group]; with no targets, its signed extreme."""

    def pick(
        self, x: Tensor, importance: Tensor, values: Table | Integers, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The best of the scales [C, N, K / group] as an index, and the codes [N, K] under it.

        Leaves the rounding residual in `x`.
        """

    def pick_with_feedback(
        self, x: Tensor, feed: Tensor, cost: Tensor, values: Table | Integers, candidates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`pick` for one group, transposed: `x` is [group, N] with N a multiple of 16, and the scales [C, N].

        Column j is rounded after each earlier column i has added its residual times `feed[i, j]`, and its
        own rounding error counts `cost[j]` times.
        """

    def rotate(self, x: Tensor) -> None:
        """Applies the Hadamard transform in place."""


def backend_for(device: torch.device) -> Backend:
    # Imported on demand: numba is slow to load, and Triton comes only with GPU builds of torch.
    return cast(Backend, importlib.import_module(".cpu" if device.type == "cpu" else ".gpu", __name__))
