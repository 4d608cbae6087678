"""Tasks say what becomes of each source tensor, and shards say where its bytes go."""

import itertools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from quantizer.checkpoint import BITS, Matrix, Stored
from quantizer.core import QuantizeError
from schemes import Scheme

SHAPE = "weight_shape"  # [N, K], beside codes that are packed in words
# Keeps each header far below the safetensors library's limit.
_MOST_TENSORS_IN_A_SHARD = 200_000


class Slot(NamedTuple):
    """An output tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.dtype] // 8


class Copy(NamedTuple):
    stored: Stored
    slots: dict[str, Slot]
    action: Literal["copy"] = "copy"


class Convert(NamedTuple):
    """`encode` searches, `move` carries codes over as they are, and `decode` writes plain floats."""

    action: Literal["encode", "move", "decode"]
    matrix: Matrix
    scheme: Scheme | None
    slots: dict[str, Slot]
    # Where a decoded matrix goes in a stacked tensor, and whether as [inputs, outputs].
    first_element: int = 0
    transpose: bool = False
    # Source tensors that the server needs to be equal.
    must_agree: tuple[Stored, ...] = ()
    # The rest of a transposed expert: its rows are interleaved with these matrices', so they are written together.
    beside: tuple[Matrix, ...] = ()


Task = Copy | Convert


@dataclass(frozen=True)
class Shard:
    file: str
    header: bytes
    slots: tuple[Slot, ...]  # in file order

    @property
    def size(self) -> int:
        return len(self.header) + sum(slot.nbytes for slot in self.slots)

    def offsets(self) -> dict[str, int]:
        starts = itertools.accumulate((slot.nbytes for slot in self.slots), initial=len(self.header))
        return {slot.name: start for slot, start in zip(self.slots, starts, strict=False)}


def copy_of(stored: Stored) -> Copy:
    return Copy(stored, {"weight": Slot(stored.name, stored.dtype, stored.shape)})


def place(tasks: Iterable[Task], shard_size: int) -> list[Shard]:
    """Gives every slot its file and offset. A task's slots stay in one shard."""
    bins: list[list[Slot]] = [[]]
    seen: dict[str, Slot] = {}
    used = 0
    for task in tasks:
        slots = [slot for slot in task.slots.values() if seen.get(slot.name) is not slot]
        for slot in slots:
            if seen.setdefault(slot.name, slot) is not slot:
                raise QuantizeError(f"the output would hold {slot.name} twice; remove it from the source")
        added = sum(slot.nbytes for slot in slots)
        if slots and bins[-1] and (used + added > shard_size or len(bins[-1]) > _MOST_TENSORS_IN_A_SHARD):
            bins.append([])
            used = 0
        bins[-1] += slots
        used += added
    return [_shard(f"model-{n:05}-of-{len(bins):05}.safetensors", slots) for n, slots in enumerate(bins, 1)]


def _shard(file: str, slots: list[Slot]) -> Shard:
    # Widest types first, so that every tensor is aligned without the gaps that the format forbids.
    slots.sort(key=lambda slot: -BITS[slot.dtype])
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for slot in slots:
        start, end = end, end + slot.nbytes
        entries[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return Shard(file, len(text).to_bytes(8, "little") + text, tuple(slots))
