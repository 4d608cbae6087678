"""The last pass of --quick: plain LDLQ, on the Hessians of the source's own inputs."""

from collections.abc import Iterable, Iterator

from quantizer.execution import Hessian, Unit
from quantizer.layerwise import LoadedLayer, Skeleton

from .backlog import Backlog
from .hessians import Hessians
from .probe import Probe


def quick_pass(skeleton: Skeleton, layers: Iterable[LoadedLayer], backlog: Backlog) -> Iterator[list[Unit]]:
    """One fused group's units at a time."""
    for layer in layers:
        probe = Probe(skeleton, layer.module, backlog.layers[layer.number])
        hessians = Hessians(probe, backlog.waiting)
        with probe.watching(hessians.linear, on_routing=hessians.routing):
            layer.run()
        for group in filter(backlog.waiting.__contains__, backlog.layers[layer.number]):
            values = hessians.of(group, backlog.importance(group))
            yield backlog.take(group, None if values is None else Hessian(values, group.target.expert is not None))
