"""The units that wait for a Hessian."""

from collections import defaultdict

from torch import Tensor

from quantizer.checkpoint import Reader
from quantizer.execution import Hessian, LdlqRows, Scheduler, StatisticsCache, Unit, written_weights
from quantizer.model import Group, Model
from schemes import Scheme
from schemes.encoding import Statistics

from .probe import groups_by_layer


class Backlog:
    def __init__(self, model: Model, scheduler: Scheduler, reader: Reader) -> None:
        self.layers, self.reader = groups_by_layer(model), reader
        self._folder, self._cache = scheduler.folder, StatisticsCache()
        # Not a tied head: LDLQ would raise the error of the embedding's rows.
        head = [group for group in model.groups if group.target.role == "head"]
        groups = {m.name: group for layer in (*self.layers.values(), head) for group in layer for m in group.matrices}
        # Each group's units in the order of its rows, finished ones too.
        self.encoded: dict[Group, list[Unit]] = defaultdict(list)
        for unit in scheduler.units:
            if unit.task.action == "encode" and unit.matrix.name in groups:
                self.encoded[groups[unit.matrix.name]].append(unit)
        for group, units in self.encoded.items():
            names = [matrix.name for matrix in group.matrices]
            units.sort(key=lambda unit: names.index(unit.matrix.name))
        self.waiting: dict[Group | None, list[Unit]] = defaultdict(list)
        for unit in scheduler.pending:
            weighted = unit.task.action == "encode" and unit.statistics and unit.statistics.importance
            self.waiting[groups.get(unit.matrix.name) if weighted else None].append(unit)

    def without_ldlq(self) -> list[Unit]:
        return self.waiting.pop(None, [])

    def rest(self) -> list[Unit]:
        return [unit for units in self.waiting.values() for unit in units]

    def scheme(self, group: Group) -> Scheme:
        return self.waiting[group][0].scheme

    def importance(self, group: Group) -> Tensor:
        statistics = self.waiting[group][0].statistics
        assert statistics and statistics.importance
        return self._cache.get(statistics.importance, self.reader)

    def take(
        self, group: Group, hessian: Hessian | None, statistics: Statistics | None = None, least_rows: int | None = None
    ) -> list[Unit]:
        """The group's pending units, in parts of at least `least_rows` rows that different workers can take."""
        pending = {unit.number for unit in self.waiting.pop(group)}
        self.reader.wait()  # Workers use other streams.
        taken, first = list[Unit](), 0
        for part in _parts(self.encoded[group], least_rows):
            ranges, stop = [(unit.matrix, unit.start, unit.stop) for unit in part], first + _rows(part)
            rows = LdlqRows(ranges, hessian, (statistics or Statistics()).of_rows(first, stop)) if hessian else None
            taken, first = taken + [unit._replace(ldlq=rows) for unit in part if unit.number in pending], stop
        return taken

    def written(self, group: Group) -> list[Tensor]:
        """Each matrix as the output has it, once its units are finished."""
        firsts = (unit for unit in self.encoded[group] if unit.start == 0)
        return [written_weights(unit, self._folder, self.reader.device) for unit in firsts]


def _rows(units: list[Unit]) -> int:
    return sum(unit.stop - unit.start for unit in units)


def _parts(units: list[Unit], least_rows: int | None) -> list[list[Unit]]:
    parts: list[list[Unit]] = [[]]
    for number, unit in enumerate(units):
        if least_rows and min(_rows(parts[-1]), _rows(units[number:])) >= least_rows:
            parts.append([])
        parts[-1].append(unit)
    return parts
