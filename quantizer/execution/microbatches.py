"""Gathers small matrices into micro-batches, which are read, encoded and written together.

Every read, write and GPU call releases the GIL, and getting it back takes longer than a small matrix's search.
"""

from collections.abc import Iterator

from quantizer.checkpoint import aligned
from quantizer.planning import Convert

from .graphs import GraphStream
from .units import Unit

_MOST_MATRICES = 8


def microbatches(batch: list[Unit], max_weights: int, stream: GraphStream | None) -> Iterator[list[Unit]]:
    """Every unit once. A micro-batch takes no more room than `max_weights` float32 weights."""
    members: list[tuple[Convert, Unit]] = []
    used = 0
    for unit in batch:
        task = unit.task
        whole = isinstance(task, Convert) and unit.weights == task.matrix.weights <= max_weights
        if not (whole and isinstance(task, Convert) and task.action == "encode"):
            yield [unit]
            continue
        stored = task.matrix.stored_rows(unit.start, unit.stop)[0].values()
        room = max(unit.weights, sum(aligned(part.nbytes) for part in stored))
        if used + room > 4 * max_weights or len(members) == _MOST_MATRICES:
            yield from _closed(members, stream)
            members, used = [], 0
        members.append((task, unit))
        used += room
    yield from _closed(members, stream)


def _closed(members: list[tuple[Convert, Unit]], stream: GraphStream | None) -> list[list[Unit]]:
    """On a GPU each mix of matrices needs a graph of its own, so a rare mix is taken apart."""
    members.sort(key=lambda member: (member[0].matrix.rows, member[0].matrix.columns))
    units = [unit for _, unit in members]
    mix = tuple((task.matrix.rows, task.matrix.columns, task.matrix.encoding, task.scheme) for task, _ in members)
    return [units] if len(units) > 1 and (stream is None or stream.recurs(mix)) else [[unit] for unit in units]
