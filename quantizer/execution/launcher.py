"""Picks threads, processes or a cluster."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from quantizer.core import Options, log
from quantizer.core.devices import device_kind

from .process_executor import local_executor
from .ray_executor import Cluster
from .resources import Budget, budgets
from .thread_executor import Executor
from .units import Unit

_WORTH_PROCESSES = 2 * 10**9  # weights; below that, starting them takes longer than the work
_MOST_PROCESSES = 32
_CROWDED_WEIGHTS = 1 << 19  # Many cores share one cache.
_LDLQ_ROWS = 512, 8192  # the fewest that keep a CPU thread and a GPU busy in each of LDLQ's steps
_SLOW_WEIGHTS_AN_HOUR = 8 * 10**9  # tcq4 on one core: 6 on a Xeon, 10 on a Zen 5


def _is_slow(unit: Unit) -> bool:
    return unit.task.action == "encode" and unit.scheme.codec.slow


def _in_pairs(budget: Budget) -> list[Budget]:
    """Many threads in one process spend their time waiting for the GIL."""
    count = min(-(-budget.threads // 2), _MOST_PROCESSES)
    max_weights = min(budget.max_weights, _CROWDED_WEIGHTS)
    return [Budget(budget.device, len(range(first, budget.threads, count)), max_weights) for first in range(count)]


class Launcher:
    def __init__(self, options: Options) -> None:
        self._cluster = Cluster(options) if options.ray else None
        self.budgets = [] if self._cluster else budgets(options)
        kinds = sorted({device_kind(budget.device) for budget in self.budgets})
        self.device_kind = self._cluster.device_kind if self._cluster else " + ".join(kinds)
        # How many fused groups go through LDLQ at once. On a CPU, those of a dense layer.
        gpus = len(self._cluster.executors if self._cluster else self.budgets)
        self.ldlq_slots = 4 if self.device_kind == "cpu" else gpus
        self.ldlq_rows = _LDLQ_ROWS[self.device_kind != "cpu"]

    def start(self, sources: Mapping[str, Path], folder: Path, units: Sequence[Unit]) -> Executor:
        sources, folder = {file: path.absolute() for file, path in sources.items()}, folder.absolute()
        if self._cluster:
            return self._cluster.pool(sources, folder)
        weights, slow = sum(unit.weights for unit in units), sum(unit.weights for unit in units if _is_slow(unit))
        if self.device_kind == "cpu" and (hours := slow / self.budgets[0].threads / _SLOW_WEIGHTS_AN_HOUR) > 1:
            log.warning(f"encoding takes roughly {hours:.0f} hours on this CPU; a GPU would take minutes")
        own = _in_pairs(self.budgets[0]) if self.device_kind == "cpu" and weights > _WORTH_PROCESSES else self.budgets
        return local_executor(sources, folder, own)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
