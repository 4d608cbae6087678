"""The last pass: the source and the quantized model run side by side, and each matrix is fitted to the source.

A layer is encoded in stages, in the order of its forward pass. What a stage wrote replaces the layer's weights before
the next is measured, so a resumed run sees what an unbroken one saw.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from quantizer.core import log
from quantizer.execution import BARRIER, Hessian, Unit
from quantizer.layerwise import LoadedLayer, Skeleton
from quantizer.model import Group
from schemes.encoding import Statistics

from .backlog import Backlog
from .gradients import Gradients
from .probe import Probe
from .regression import bounded
from .stage import Fitted, Stage
from .trace import Site, Trace, tapped


def sequential_pass(
    skeleton: Skeleton, layers: Iterable[LoadedLayer], backlog: Backlog, gradients: Path, least_rows: int
) -> Iterator[list[Unit]]:
    """The layers' batches are there twice."""
    for layer in layers:
        probe = Probe(skeleton, layer.module, backlog.layers[layer.number])
        yield from _layer(probe, layer, backlog, Gradients(gradients / str(layer.number), skeleton.device), least_rows)


def _layer(
    probe: Probe, layer: LoadedLayer, backlog: Backlog, gradients: Gradients, least_rows: int
) -> Iterator[list[Unit]]:
    source, quantized = layer.halves()
    trace = Trace(probe, source)
    for sites in trace.stages:
        encoded = [group for site in sites for group in _groups(probe, site) if group in backlog.encoded]
        held = {group: probe.weights(group, backlog.reader) for group in encoded}
        if waiting := [group for group in encoded if group in backlog.waiting]:
            stage = Stage(probe, trace, gradients, sites, quantized)
            for group in waiting:
                fitted = stage.fit(group, backlog.scheme(group), backlog.importance(group))
                yield _units(group, fitted, held[group], backlog, gradients, least_rows)
            del stage, fitted
        if encoded:
            yield BARRIER
        for group, views in held.items():
            for view, weights in zip(views or (), backlog.written(group), strict=False):
                view.copy_(weights)
    # Through the probe, as the source's were: another order of summation would look like drift.
    with tapped(probe, lambda _: None):
        quantized.run()


def _groups(probe: Probe, site: Site) -> list[Group]:
    if isinstance(site, Group):
        return [site]
    return [group for (_, down), group in probe.expert_groups.items() if down == (site == "down")]


def _units(
    group: Group, fitted: Fitted, views: list[Tensor] | None, backlog: Backlog, gradients: Gradients, least_rows: int
) -> list[Unit]:
    is_expert = group.target.expert is not None
    if fitted.hessian is None:
        return backlog.take(group, None)
    statistics = Statistics(input_vector=fitted.input_vector)
    if views is None:
        log.warning(f"transformers rearranges {group.name}, so it gets no correction and no balancing by gradients")
        return backlog.take(group, Hessian(fitted.hessian, is_expert, unbiased=True), statistics)
    weights, statistics = torch.cat(views).float(), gradients.with_outputs(group, statistics)
    if fitted.correct:
        statistics = statistics._replace(correction=bounded(fitted.correct(weights), weights))
    # The experts' gate and up share one input vector, which no single one may move.
    power = None if group.shares_layer_input else weights.square_().sum(0)
    hessian = Hessian(fitted.hessian, is_expert, power, unbiased=True)
    return backlog.take(group, hessian, statistics, None if is_expert else least_rows)
