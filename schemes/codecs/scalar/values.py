"""What a code stands for, before its scale is applied."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import torch
from torch import Tensor

from schemes.errors import SchemeError
from schemes.packing import unpack


@cache
def _on_device(entries: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept, because a copy from the host cannot be captured in a graph."""
    return torch.tensor(entries, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class Table:
    """Code c stands for `entries[c] * unit`. Entries are int8, so kernels can hold them in registers."""

    entries: tuple[int, ...]
    unit: float = 1.0
    kind: ClassVar[str] = "table"

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", tuple(self.entries))
        if len(self.entries) not in (4, 8, 16):
            raise SchemeError(f"a table needs 4, 8 or 16 entries, not {len(self.entries)}")
        if any(type(entry) is not int or not -128 <= entry <= 127 for entry in self.entries):
            raise SchemeError("a table's entries must be whole numbers from -128 to 127")
        if len(set(self.entries)) < 2 or not self.unit > 0:
            raise SchemeError("a table needs two different entries and a positive unit")

    @property
    def bits(self) -> int:
        return len(self.entries).bit_length() - 1

    @cached_property
    def codes(self) -> tuple[int, ...]:
        """The code of each level."""
        return tuple(self.entries.index(entry) for entry in sorted(set(self.entries)))

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """The distinct values, ascending."""
        return tuple(float(self.entries[code] * self.unit) for code in self.codes)

    @cached_property
    def borders(self) -> tuple[float, ...]:
        return tuple((a + b) / 2 for a, b in zip(self.levels, self.levels[1:], strict=False))

    @property
    def range(self) -> tuple[float, float]:
        return self.levels[0], self.levels[-1]

    def decode(self, packed: Tensor) -> Tensor:
        table = _on_device(self.entries, packed.device) * self.unit
        if self.bits == 4:  # A byte's two values at once, which halves the look-ups.
            pairs = torch.stack([table.repeat(16), table.repeat_interleave(16)], 1).view(torch.int64)[:, 0]
            return pairs.index_select(0, packed.flatten().int()).view(torch.float32).view(len(packed), -1)
        codes = unpack(packed, self.bits)
        return table.index_select(0, codes.flatten().int()).view(codes.shape)


@dataclass(frozen=True)
class Integers:
    """Code c stands for `c - 2 ** (bits - 1)`."""

    bits: int
    kind: ClassVar[str] = "integers"
    entries: ClassVar[tuple[int, ...]] = ()
    unit: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        if self.bits not in (2, 3, 4, 5, 6, 8):
            raise SchemeError(f"integer codes have 2, 3, 4, 5, 6 or 8 bits, not {self.bits}")

    @property
    def range(self) -> tuple[float, float]:
        half = 2 ** (self.bits - 1)
        return float(-half), float(half - 1)

    def decode(self, packed: Tensor) -> Tensor:
        return unpack(packed, self.bits).float() + self.range[0]


IQ4_NL = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
E2M1 = Table((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), unit=0.5)
