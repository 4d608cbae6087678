"""Gathers small matrices into bundles, which are read, encoded and written together.

Every read, write and GPU call hands Python's lock to another thread, which takes longer than a small matrix's search.
"""

from collections.abc import Hashable, Iterator

from quantizer.checkpoint.reader import aligned
from quantizer.planning.tasks import Convert

from .graphs import Lane
from .units import Unit

_MOST_MATRICES = 8


def bundles(batch: list[Unit], piece: int, lane: Lane | None) -> Iterator[list[Unit]]:
    """Every unit once. A bundle takes no more room than `piece` float32 weights."""
    members: list[tuple[Convert, Unit]] = []
    used = 0
    for unit in batch:
        task = unit.task
        if not (isinstance(task, Convert) and task.action == "encode" and unit.weights == task.matrix.weights <= piece):
            yield [unit]
            continue
        stored = task.matrix.stored_rows(unit.start, unit.stop)[0].values()
        room = max(unit.weights, sum(aligned(part.nbytes) for part in stored))
        if used + room > 4 * piece or len(members) == _MOST_MATRICES:
            yield from _closed(members, lane)
            members, used = [], 0
        members.append((task, unit))
        used += room
    yield from _closed(members, lane)


def _closed(members: list[tuple[Convert, Unit]], lane: Lane | None) -> list[list[Unit]]:
    """On a GPU each mix of matrices needs a graph of its own, so a rare mix is taken apart."""
    members.sort(key=lambda member: (member[0].matrix.rows, member[0].matrix.columns))
    units = [unit for _, unit in members]
    if len(units) > 1 and (lane is None or lane.recurs(tuple(_kind(task) for task, _ in members))):
        return [units]
    return [[unit] for unit in units]


def _kind(task: Convert) -> Hashable:
    return task.matrix.rows, task.matrix.columns, task.matrix.encoding, task.scheme
