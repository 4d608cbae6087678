"""How the CUDA kernel for few rows cuts up a product."""

from collections.abc import Iterator
from typing import NamedTuple

from schemes.codecs.base import KernelFormat
from schemes.kernels.repack import PANEL_ROWS

STEP, STAGES = 128, 2  # inputs at a time, and how many such steps are on their way
MOST_IN_CLUSTER, MOST_SHARED_BYTES = 8, 227 << 10
MOST_TRANSFORMED_ROWS = 4  # Every block transforms the inputs for itself, which only pays for a few.


class Blocks(NamedTuple):
    """product.cu says what the first three mean."""

    rows: int
    across: int
    deep: int
    resident: int  # on one processor, which sets the registers that a thread may use
    split: int = 1  # the blocks of a cluster

    @property
    def grouped(self) -> bool:
        return self.rows >= 32 and self.across % 4 == 0

    @property
    def rounds(self) -> int:
        """As many as give each thread one piece of the inputs to transform, or four to copy."""
        pieces = 1 if self.rows <= MOST_TRANSFORMED_ROWS else 4
        return 1 if self.grouped else max(1, 2 * pieces * self.across // self.rows)

    def shared_bytes(self, format: KernelFormat) -> int:
        outputs, step = self.across * PANEL_ROWS, STEP // 2 + scale_bytes(format)
        loading = STAGES * outputs * step + 4 * self.rows * self.rounds * STEP
        return self.deep * max(loading, 4 * self.rows * (outputs + 4)) + 4 * outputs

    @property
    def inbox_bytes(self) -> int:
        return 0 if self.split == 1 else 4 * self.across * PANEL_ROWS * -(-self.rows // self.split) * self.split

    def grid(self, rows: int, outputs: int) -> tuple[int, int, int]:
        return -(-outputs // (self.across * PANEL_ROWS)), self.split, -(-rows // self.rows)


GATE_UP, DOWN = Blocks(1, 2, 4, 2), Blocks(1, 2, 2, 4)

# By the size of a cluster: the share of the processors that such clusters can fill.
_USABLE = {1: 1.0, 2: 1.0, 3: 0.84, 4: 0.91, 8: 0.91}
# Microseconds for a block to start and end, and for one warp's step. Fitted to timings on an H100.
COSTS = {
    Blocks(1, 1, 4, 4): (1.37, 0.40),
    Blocks(1, 1, 8, 2): (1.78, 0.31),
    Blocks(1, 2, 4, 2): (1.70, 0.31),
    Blocks(8, 1, 4, 4): (1.49, 0.38),
    Blocks(8, 1, 8, 2): (1.52, 0.40),
    Blocks(8, 2, 2, 4): (1.24, 0.42),
    Blocks(16, 1, 4, 4): (1.82, 0.46),
    Blocks(16, 2, 2, 4): (1.52, 0.42),
    Blocks(16, 2, 4, 2): (1.77, 0.38),
    Blocks(32, 2, 4, 1): (1.76, 0.59),
    Blocks(32, 4, 1, 3): (1.65, 0.49),
    Blocks(32, 4, 2, 2): (1.50, 0.55),
    Blocks(32, 4, 3, 1): (2.37, 0.43),
    Blocks(64, 4, 1, 2): (1.63, 0.71),
    Blocks(64, 4, 2, 1): (2.36, 0.66),
}


def scale_bytes(format: KernelFormat, inputs: int = STEP) -> int:
    return inputs // format.group * (2 if format.scales == "float16" else 1)


def _microseconds(
    blocks: Blocks, costs: tuple[float, float], rows: int, outputs: int, inputs: int, units: int
) -> float:
    across, split, down = blocks.grid(rows, outputs)
    load = -(-across * split * down // int(units * _USABLE[split]))
    waves, steps = -(-load // blocks.resident), -(-inputs // (STEP * split))
    working = load * steps * blocks.across / 4 + 0.19 * waves * -(-steps // blocks.deep)
    gathering = 1.05 + load * blocks.rows * blocks.across / 200 if split > 1 else 0
    return waves * costs[0] + working * costs[1] + gathering


def estimates(format: KernelFormat, rows: int, outputs: int, inputs: int, units: int) -> Iterator[tuple[float, Blocks]]:
    """`rows` is a power of two."""
    heights = (1,) if rows <= MOST_TRANSFORMED_ROWS else (rows,) if rows <= 16 else range(max(16, rows // 4), rows + 1)
    for blocks, costs in COSTS.items():
        for split in _USABLE if blocks.rows in heights else ():
            own = blocks._replace(rows=rows if blocks.rows == 1 else blocks.rows, split=split)
            if own.shared_bytes(format) + own.inbox_bytes <= MOST_SHARED_BYTES:
                yield _microseconds(own, costs, rows, outputs, inputs, units), own
