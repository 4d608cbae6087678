"""The code: how a tile's bits stand for its values.

A tile's 16 x 16 symbols, row by row, form a ring of bits. A weight's window is the `window` bits that start at its
own symbol, and its value is a hash of them, so any weight decodes on its own.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 16
RING = TILE * TILE


class Code(NamedTuple):
    bits: int
    window: int
    multiplier: int

    @property
    def states(self) -> int:
        """What a window shares with the next one."""
        return 1 << self.window - self.bits

    @property
    def seam(self) -> int:
        """The weights on either side of a ring's start that decide the state there. Fewer cost about 1% in MSE."""
        return 32 if self.bits >= 4 else 48

    @property
    def level(self) -> int:
        """One step between values, in the Viterbi search's integers. It leaves a cost's low bits free for an edge."""
        return 2 << self.bits


@cache
def values(code: Code, device: torch.device) -> Tensor:
    """int32 [2^window], from -128 to 127: the sum of four bytes, which is nearly Gaussian."""
    hashed = torch.arange(1 << code.window, device="cpu") * code.multiplier
    return ((sum((hashed >> shift & 255 for shift in (0, 8, 16, 24)), torch.tensor(3)) >> 2) - 128).int().to(device)


def to_rings(x: Tensor) -> Tensor:
    """[N, K] to [tiles, 256]."""
    return x.reshape(len(x) // TILE, TILE, -1, TILE).transpose(1, 2).reshape(-1, RING)


def from_rings(rings: Tensor, rows: int) -> Tensor:
    return rings.view(rows // TILE, -1, TILE, TILE).transpose(1, 2).reshape(rows, -1)


def ring_values(code: Code, symbols: Tensor) -> Tensor:
    """From uint8 [tiles, 256] to int32."""
    windows = symbols.int()
    for later in range(1, -(-code.window // code.bits)):
        windows |= symbols.roll(-later, 1).int() << later * code.bits
    return values(code, symbols.device).index_select(0, windows.flatten() & 2**code.window - 1).view(symbols.shape)
