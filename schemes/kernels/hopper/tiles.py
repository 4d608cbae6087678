"""How the CUDA kernel for many rows cuts up a product."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from schemes.codecs.base import KernelFormat

from .blocks import MOST_SHARED_BYTES, STEP, scale_bytes

STAGES, _MOST_SLOTS = 3, 4


class Tiles(NamedTuple):
    """tiled.cu says what these mean."""

    rows: int
    across: int
    deep: int

    @property
    def warps(self) -> int:
        return 4 * self.across * self.deep

    def _weight_bytes(self, format: KernelFormat) -> int:
        return self.warps * STAGES * 16 * (STEP // 2 + scale_bytes(format))

    @property
    def _slot_bytes(self) -> int:
        return self.deep * (2 * self.rows * STEP + 16)

    def slots(self, format: KernelFormat) -> int:
        room = MOST_SHARED_BYTES - self._weight_bytes(format)
        return min(room // self._slot_bytes, _MOST_SLOTS)

    def shared_bytes(self, format: KernelFormat) -> int:
        return self._weight_bytes(format) + self.slots(format) * self._slot_bytes

    def grid(self, rows: int, outputs: int) -> tuple[int, int, int]:
        return -(-outputs // (64 * self.across)), 1, -(-rows // self.rows)


# Microseconds for a block to start and end, and for one team's step. Fitted to timings on an H100.
COSTS = {
    Tiles(32, 1, 4): (1.25, 0.315),
    Tiles(64, 1, 4): (1.65, 0.356),
    Tiles(64, 2, 2): (2.2, 0.635),
    Tiles(128, 1, 2): (2.05, 0.5),
    Tiles(128, 2, 1): (1.7, 0.9),
    Tiles(128, 3, 1): (2.2, 1.23),
    Tiles(192, 2, 1): (2.1, 1.12),
    Tiles(256, 2, 1): (2.6, 1.36),
}


def estimates(rows: int, outputs: int, inputs: int, units: int) -> Iterator[tuple[float, Tiles]]:
    for tiles, (fixed, step) in COSTS.items():
        if tiles.rows < 2 * rows:
            waves = -(-math.prod(tiles.grid(rows, outputs)) // units)
            yield waves * (fixed + -(-inputs // (STEP * tiles.deep)) * tiles.deep * step), tiles
