"""The second pass: gives each layer's units their Hessians, while that layer's inputs are at hand."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing

from torch import Tensor

from quantizer.checkpoint import Reader
from quantizer.execution import Hessian, StatisticsCache, Unit
from quantizer.layerwise import Runner
from quantizer.model import Group
from quantizer.planning import Plan

from .hessians import Hessians
from .probe import Probe, groups_by_layer


def with_hessians(
    runner: Runner, plan: Plan, sequences: Tensor, units: list[Unit]
) -> Generator[list[Unit], None, None]:
    """Every unit once: first those that LDLQ does not concern, then one fused group's at a time."""
    layers = groups_by_layer(plan.model)
    groups = {matrix.name: group for layer in layers.values() for group in layer for matrix in group.matrices}
    waiting: dict[Group | None, list[Unit]] = defaultdict(list)
    for unit in units:
        weighted = unit.task.action == "encode" and unit.statistics and unit.statistics.importance
        waiting[groups.get(unit.matrix.name) if weighted else None].append(unit)
    yield waiting.pop(None, [])
    if not waiting:
        return
    reader, cache = Reader(plan.model.checkpoint.paths(), runner.skeleton.device), StatisticsCache()
    with closing(runner.layers(sequences, None)) as loaded:
        for layer in loaded:
            probe = Probe(runner.skeleton, layer.module, layers[layer.number])
            hessians = Hessians(probe, waiting)
            with probe.watching(hessians.linear, on_routing=hessians.routing):
                layer.run()
            for group in filter(waiting.__contains__, layers[layer.number]):
                own = waiting.pop(group)
                assert own[0].statistics and own[0].statistics.importance
                values = hessians.of(group, cache.get(own[0].statistics.importance, reader))
                reader.wait()  # Workers use other streams.
                hessian = None if values is None else Hessian(group.matrices, values, group.target.expert is not None)
                yield [unit._replace(hessian=hessian) for unit in own]
    yield [unit for left in waiting.values() for unit in left]
