"""Gathers small matrices into micro-batches, which are read, encoded and written together.

Every read, write and GPU call releases the GIL, and getting it back takes longer than a small matrix's search.
"""

from collections.abc import Iterator

from quantizer.checkpoint import aligned

from .graphs import GraphStream
from .units import Unit

_MOST_MATRICES = 8


def microbatches(batch: list[Unit], max_weights: int, stream: GraphStream | None) -> Iterator[list[Unit]]:
    """Every unit once. A micro-batch takes no more room than `max_weights` float32 weights."""
    members, used = list[Unit](), 0
    for unit in batch:
        if not (unit.task.action == "encode" and unit.weights == unit.matrix.weights <= max_weights):
            yield [unit]
            continue
        stored = unit.matrix.stored_rows(unit.start, unit.stop)[0].values()
        room = max(unit.weights, sum(aligned(part.nbytes) for part in stored))
        if used + room > 4 * max_weights or len(members) == _MOST_MATRICES:
            yield from _closed(members, stream)
            members, used = [], 0
        members.append(unit)
        used += room
    yield from _closed(members, stream)


def _closed(units: list[Unit], stream: GraphStream | None) -> list[list[Unit]]:
    """On a GPU each mix of matrices needs a graph of its own, so a rare mix is taken apart."""
    units.sort(key=lambda unit: (unit.matrix.rows, unit.matrix.columns))
    mix = tuple((unit.matrix.rows, unit.matrix.columns, unit.matrix.encoding, unit.scheme) for unit in units)
    return [units] if len(units) > 1 and (stream is None or stream.recurs(mix)) else [[unit] for unit in units]
