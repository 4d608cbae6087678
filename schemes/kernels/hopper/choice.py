"""Picks the kernel for a linear layer, and how it cuts up the product."""

from functools import cache

from schemes.codecs.base import KernelFormat
from schemes.kernels.configs import row_class

from . import blocks, tiles

_MOST_BLOCK_ROWS = 256
_MOST_TILED_ROWS = 4096  # Beyond that, decoding the matrix once costs next to nothing.


def cut_for(
    format: KernelFormat, rows: int, outputs: int, inputs: int, units: int
) -> blocks.Blocks | tiles.Tiles | None:
    """The cheapest by their estimates. None if decoding the whole matrix first is cheaper still."""
    if rows > _MOST_TILED_ROWS:
        return None
    return _cheapest(format, row_class(rows) if rows <= 128 else -(-rows // 64) * 64, outputs, inputs, units)


@cache
def _cheapest(
    format: KernelFormat, rows: int, outputs: int, inputs: int, units: int
) -> blocks.Blocks | tiles.Tiles | None:
    rivals: list[tuple[float, blocks.Blocks | tiles.Tiles | None]] = [*tiles.estimates(rows, outputs, inputs, units)]
    if rows <= _MOST_BLOCK_ROWS:
        rivals += blocks.estimates(format, row_class(rows), outputs, inputs, units)
    else:  # Microseconds to decode it all, and for the platform's product, on an H100.
        rivals.append((5.3 + outputs * inputs / 1e6 * (0.91 + rows / 3 / units), None))
    return min(rivals, key=lambda rival: rival[0])[1]
