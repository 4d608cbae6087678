"""Logical tensors, and the matrices inside them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .encodings import Encoding, Tensors
from .header import Stored


class Logical(NamedTuple):
    """A tensor as the model sees it. A quantized one is stored as several."""

    name: str
    shape: tuple[int, ...]
    encoding: Encoding
    parts: dict[str, Stored]  # by the suffix that the encoding knows them under
    # Stored beside it but not needed to decode it, such as an activation scale.
    extras: tuple[Stored, ...] = ()

    @property
    def is_plain(self) -> bool:
        return type(self.encoding) is Encoding

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> "Logical":
        """For a tensor that is stored as one."""
        stored = self.parts["weight"]
        return Logical(self.name, shape, self.encoding, {"weight": stored.viewed(stored.dtype, *shape)})

    def stored(self) -> Iterator[Stored]:
        yield from self.parts.values()
        yield from self.extras


class Matrix(NamedTuple):
    """[out_features, in_features] of a logical tensor: all of it, or one projection of one stacked expert."""

    name: str
    rows: int
    columns: int
    tensor: Logical
    expert: int | None = None
    first_row: int = 0
    transposed: bool = False

    @property
    def encoding(self) -> Encoding:
        return self.tensor.encoding

    @property
    def weights(self) -> int:
        return self.rows * self.columns

    @property
    def files(self) -> set[str]:
        return {part.file for part in self.tensor.parts.values()}

    @property
    def moves_as_it_is(self) -> bool:
        """Whether its stored codes are whole blocks of [out_features, in_features]."""
        return not self.transposed and self.first_row % self.encoding.row_alignment == 0

    def stored_rows(self, start: int, stop: int) -> tuple[dict[str, Stored], int]:
        """What holds these rows, widened to whole tiles, and how many rows too early it starts."""
        parts = self.tensor.parts
        if self.expert is not None:
            parts = {suffix: part.at(self.expert if part.shape[0] > 1 else 0) for suffix, part in parts.items()}
        if self.transposed:
            return parts, self.first_row + start
        start, stop, alignment = self.first_row + start, self.first_row + stop, self.encoding.row_alignment
        early, stop = start % alignment, min(stop + -stop % alignment, self.tensor.shape[-2])
        spans = {suffix: self.encoding.row_span(suffix) for suffix in parts}
        return {
            suffix: part.rows((start - early) // span, -(-stop // span)) if (span := spans[suffix]) else part
            for suffix, part in parts.items()
        }, early

    def decode(self, parts: Tensors, early: int, rows: int) -> Tensor:
        """From what `stored_rows` names to contiguous float32 rows."""
        decoded = self.encoding.decode(parts)
        return (decoded.T if self.transposed else decoded)[early : early + rows].contiguous()
