"""The second pass: encodes each layer with error feedback while its inputs are at hand."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from quantizer.checkpoint.reader import Reader
from quantizer.core.files import OpenFiles
from quantizer.execution.encoding import encode_with_norms, squared_sums, take_norms
from quantizer.execution.graphs import Lane
from quantizer.execution.prefetcher import Supply
from quantizer.execution.statistics import StatisticsCache
from quantizer.execution.units import Outcome, Unit
from quantizer.layerwise.runner import Runner
from quantizer.model.model import Group, Inventory
from quantizer.planning.tasks import Convert
from quantizer.writer.shard_writer import Output, as_bytes, parts_of_rows
from quantizer.writer.shards import Executor, Record
from schemes import Scheme
from schemes.ldlq import Feedback, plan_feedback

from .hessians import Hessians
from .probe import Probe, groups_by_layer


class FeedbackPass:
    """An executor that takes the searched units of the layers, and leaves the others to the workers."""

    def __init__(
        self, runner: Runner, inventory: Inventory, sequences: Tensor, folder: Path, workers: Executor
    ) -> None:
        self._runner, self._sequences, self._folder, self._workers = runner, sequences, folder, workers
        self._layers = groups_by_layer(inventory)
        self._reader, self._cache = Reader(inventory.checkpoint.paths(), runner.skeleton.device), StatisticsCache()
        self._lane = Lane(self._reader.device) if self._reader.device.type == "cuda" else None

    def __call__(self, units: Sequence[Unit], supply: Supply, record: Record) -> None:
        groups = {m.matrix.name: g for layer in self._layers.values() for g in layer for m in g.members}
        ours: dict[Group, list[Unit]] = defaultdict(list)
        others = []
        for unit in units:
            task = unit.task
            if unit.guide and isinstance(task, Convert) and task.action == "encode" and task.matrix.name in groups:
                ours[groups[task.matrix.name]].append(unit)
            else:
                others.append(unit)
        self._workers(others, supply, record)

        @contextmanager
        def observe(index: int, layer: nn.Module) -> Iterator[None]:
            probe = Probe(self._runner.skeleton, layer, self._layers[index])
            hessians = Hessians(probe, ours)
            with probe.watching(hessians.linear, on_routing=hessians.routing):
                yield
            for group in self._layers[index]:
                if group in ours:
                    record(self._encode(group, ours.pop(group), hessians))

        if ours:
            self._runner.hidden_states(self._sequences, observe, keep=slice(0))
        self._workers([unit for left in ours.values() for unit in left], supply, record)

    def _encode(self, group: Group, units: list[Unit], hessians: Hessians) -> list[Outcome]:
        """The whole group at once, also when only some of its units are left: they then get the same bytes."""
        assert group.held is not None and units[0].guide is not None
        guidance = units[0].guide.resolve(self._reader, self._cache)
        hessian = None if guidance.importance is None else hessians.of(group, guidance.importance)
        feedback = None if hessian is None else plan_feedback(group.held, hessian, guidance.balance)
        rows = torch.cat([self._reader.rows(matrix, 0, matrix.rows) for matrix, _ in group.members])
        self._reader.release()
        inputs = {"rows": rows, **guidance._asdict(), **(feedback._asdict() if feedback else {})}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        work = partial(_encode_rows, group.held)
        if self._lane and group.target.expert is not None:  # Only experts repeat a shape often enough for a graph.
            results = self._lane.run(group.held, work, inputs, self._reader.arena)
        else:
            results = {name: as_bytes(tensor.cpu()) for name, tensor in work(inputs).items()}
        norms, specs = take_norms(results), group.held._tensors(*rows.shape)
        firsts, outcomes = {}, []
        for number, (matrix, _) in enumerate(group.members):
            firsts[matrix.name] = sum(member.matrix.rows for member in group.members[:number])
        for unit in units:
            assert isinstance(unit.task, Convert)
            first = firsts[unit.task.matrix.name]
            own = slice(first + unit.start, first + unit.stop)
            (sums,) = squared_sums([norms[:, own]], [unit.task], self._reader)
            with closing(OpenFiles()) as files:
                output = Output(self._folder / unit.output_file, files)
                own_rows = {
                    suffix: data.reshape(len(rows), -1)[own].ravel() if specs[suffix].row_span else data
                    for suffix, data in results.items()
                }
                output.write(*parts_of_rows(unit.task, unit.start, own_rows))
                outcomes.append(Outcome(unit.number, *sums, False, output.spans(unit.task)))
        return outcomes


def _encode_rows(scheme: Scheme, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    feedback = Feedback(*(tensors[name] for name in Feedback._fields)) if "order" in tensors else None
    return encode_with_norms(scheme, tensors["rows"], tensors, feedback)
