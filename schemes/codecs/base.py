"""The interface of a codec. A matrix is [N, K]: a row for each output feature, a column for each input feature."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from schemes.backends import Backend


class TensorSpec(NamedTuple):
    """One stored tensor of a matrix, and the axes along which it may be cut."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    row_span: int = 1  # the rows that one entry of the first axis covers; 0 if the tensor serves all rows
    by_column: bool = True  # whether the last axis runs along the columns


class Hints(NamedTuple):
    """What an encoder is told beyond the weights in hand."""

    importance: Tensor  # float32 [K]: the weight of each column's squared error
    amax: Tensor | None  # with `needs_amax`: a bound on the magnitudes in the matrix and those fused with it
    fixed: Mapping[str, Tensor]  # under LDLQ: the tensors that are not `by_column`, to be used as they are
    backend: Backend


class KernelFormat(NamedTuple):
    """A codec in the terms that the kernels are compiled for."""

    values: str
    bits: int
    scales: str  # "none" where a scale for each row is all there is
    group: int
    table: tuple[int, ...]


class Codec(ABC):
    """Subclass it as a frozen dataclass. Its `kind` and its compared fields describe it in config.json."""

    kind: ClassVar[str]
    # Whether a matrix may end inside a tile.
    ragged: ClassVar[bool] = False
    # Whether it takes importance, and LDLQ.
    weighted: ClassVar[bool] = True
    # Whether `--scheme` gives it attention too.
    near_lossless: ClassVar[bool] = False
    # Whether `decode` also takes every tensor with an entry for each row, so that matrices can be fused anywhere.
    decodes_by_row: ClassVar[bool] = False
    # Whether a CPU core encodes only about a million weights a second.
    slow: ClassVar[bool] = False

    @property
    @abstractmethod
    def tile(self) -> tuple[int, int]:
        """The rows and columns that are coded together. A matrix is cut only between tiles."""

    @abstractmethod
    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        """By the suffix of their names. The first holds the codes, and runs along both the rows and the columns."""

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A new float32 [N, K]. In plain torch, since it is the format's specification."""

    @abstractmethod
    def encode(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        """Encodes contiguous float32 [N, K], and leaves the residual in `x`.

        A row of tiles must not depend on the others. On a GPU this is captured in a graph, so it must not synchronize.
        """

    @cached_property
    def bits(self) -> int:
        """Of the codes, for each weight."""
        rows, columns = (8 * length for length in self.tile)
        codes = next(iter(self.tensors(rows, columns).values()))
        return round(math.prod(codes.shape) * codes.dtype.itemsize * 8 / (rows * columns))

    @property
    def needs_amax(self) -> bool:
        """A tensor that serves all rows must come out the same from any of them, so it can only follow from amax."""
        return any(not spec.row_span for spec in self.tensors(*self.tile).values())

    @property
    def gains_from_estimates(self) -> bool:
        """Whether importance that was only estimated from the weights lowers the KL divergence."""
        return True

    def fixed(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        """The tensors that are not `by_column`, which LDLQ needs before it rounds any block."""
        shared = [suffix for suffix, spec in self.tensors(*x.shape).items() if not spec.by_column]
        plain = self.encode(x.clone(), hints) if shared else {}
        return {suffix: plain[suffix] for suffix in shared}

    def block_quantizer(self, x: Tensor, hints: Hints) -> "BlockQuantizer":
        return BlockQuantizer(self, x, hints)

    def column_order(self, power: Tensor) -> Tensor:
        """LDLQ's order [K]. The earlier a block is rounded, the more are left to make up for it, so large ones lead."""
        blocks = power.reshape(-1, self.tile[1]).amax(1).argsort(descending=True, stable=True)
        return torch.arange(len(power), device=power.device).view(-1, self.tile[1])[blocks].flatten()

    @property
    def kernel_format(self) -> KernelFormat | None:
        """None if the kernels cannot read it. It is then served through `decode`."""
        return None

    def kernel_scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For the kernels, from tensors by row: the groups' scales [B, N, groups], and float32 row scales [B, N]."""
        raise NotImplementedError


class BlockQuantizer:
    """Rounds one matrix for LDLQ, a tile's width at a time. This one serves any codec, through its `encode`."""

    def __init__(self, codec: Codec, x: Tensor, hints: Hints) -> None:
        self._codec, self._blocks = codec, list[dict[str, Tensor]]()
        self._hints = hints._replace(fixed=codec.fixed(x, hints))

    def round(self, block: Tensor, within: Tensor, cost: Tensor) -> None:
        """Leaves the residual in `block` [B, N], which is transposed. `BlockLDL` explains the other two."""
        x = block.T.contiguous()
        self._blocks.append(self._codec.encode(x, self._hints._replace(importance=cost)))
        block.copy_(x.T)

    def tensors(self, order: Tensor) -> dict[str, Tensor]:
        """Of all the blocks, with the columns back in their places."""
        tensors, places = dict(self._hints.fixed), order[:: self._codec.tile[1]].argsort()
        for suffix in (suffix for suffix in self._blocks[0] if suffix not in self._hints.fixed):
            stacked = torch.stack([block[suffix] for block in self._blocks], -2)
            tensors[suffix] = stacked.view(torch.uint8)[..., places, :].view(stacked.dtype).flatten(-2)
        return tensors
