"""Where a run's measurements come from: a file, or its own passes through the model."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from quantizer.checkpoint import Reader
from quantizer.core import Options, QuantizeError, allocates, calibrates, log, write_durably
from quantizer.core.devices import device_kind, parse_devices
from quantizer.execution import Hessian, Scheduler, Unit
from quantizer.formats import Measurements, digest, read_measurements
from quantizer.layerwise import Runner, in_batches
from quantizer.model import Model, tables_of
from quantizer.planning import Plan
from quantizer.writer import Staging

from .backlog import Backlog
from .backward import backward
from .cost import calibration_dtype, rounds_with_ldlq
from .gradients import GradientSums, watching_gradients
from .hessians import head_hessian
from .imatrix import read_imatrix
from .importance import measure_importance
from .probe import Probe, groups_by_layer
from .quick import quick_pass
from .sensitivity import Sensitivity
from .sequential import sequential_pass
from .tokens import calibration_sample

_GRADIENTS, _DONE = "gradients", "done"
_FEW_SEQUENCES = 16  # enough for the sensitivities alone


def _load(path: Path, model: Model) -> Measurements:
    widths = {group.layer_input_name: group.columns for group in model.groups if group.shares_layer_input}
    return read_measurements(path, widths | {g.name: g.columns for g in (*model.groups, *tables_of(model).values())})


def given_measurements(model: Model, options: Options) -> Measurements | None:
    """Those of --statistics or --imatrix."""
    given = options.statistics or options.imatrix
    if options.statistics and options.imatrix:
        raise QuantizeError("pass --statistics or --imatrix, not both")
    if (given or calibrates(options)) and options.importance != "auto":
        raise QuantizeError(f"--importance {options.importance} would ignore what is measured; drop one of the two")
    if options.save_statistics and (given or not calibrates(options)):
        raise QuantizeError("--save-statistics needs --calibrate, without --statistics or --imatrix")
    return (_load if options.statistics else read_imatrix)(Path(given), model) if given else None


class Calibrator:
    """Whatever can go wrong does so when it is made, before the output is touched."""

    def __init__(self, model: Model, options: Options, output: Path) -> None:
        self._model, self._allocates, self._quick = model, allocates(options), options.quick
        self._saved = path = Path(os.path.realpath(options.save_statistics)) if options.save_statistics else None
        if path and (path.is_relative_to(os.path.realpath(output)) or not path.parent.is_dir()):
            raise QuantizeError(f"--save-statistics {path} must lie in an existing folder outside the output")
        if path and not os.access(path.parent, os.W_OK):
            raise QuantizeError(f"--save-statistics {path} lies in a read-only folder; choose another")
        if path and path.exists():  # Only an earlier statistics file of this model is replaced.
            _load(path, model)
        checkpoint, device = model.checkpoint, parse_devices(options.device)[0]
        sample = calibration_sample(checkpoint.store, options.calibrate_text)
        self._sequences, self._text = sample.sequences, sample.sequences[: sample.natural]
        self._openings = [] if options.quick else in_batches(sample.openings)
        self._batches = in_batches(self._text) + self._openings
        self.tokens, dtype = sum(map(Tensor.numel, self._batches)), calibration_dtype(checkpoint, device, options.quick)
        self._runner = Runner(checkpoint, device, dtype, options.progress)
        # What the output's bytes depend on, beyond those of an uncalibrated run.
        threads = torch.get_num_threads() if device.type == "cpu" else None
        self.identity = {
            "the calibration text or the tokenizer of the source": digest(
                [sample.sequences.tolist(), sample.openings.tolist()]
            ),
            "the calibration's device or OMP_NUM_THREADS": digest([device_kind(str(device)), threads, str(dtype)]),
            "the version of torch or transformers": digest([version("torch"), version("transformers")]),
        }

    def measure(self, staging: Staging, plan: Plan) -> Measurements:
        """The passes before the last, except those whose results were given, or left by an interrupted run."""
        kept, gradients = staging.work / "statistics.safetensors", staging.work / _GRADIENTS
        sensitive = not plan.measured and bool(self._saved or self._allocates)
        weighted = not self._quick and (self._allocates or rounds_with_ldlq(plan))
        names = [*["importance"] * (not plan.measured), *["forward", "gradients"] * (sensitive or weighted), "rounding"]
        self._labels = {name: f"pass {n} of {len(names)}, {name}" for n, name in enumerate(names, 1)}
        if not plan.measured and not kept.exists():
            measured = measure_importance(self._runner, self._model, self._sequences, self._labels["importance"])
            staging.begin()
            write_durably(kept, measured.to_bytes())
        measured = plan.measured or _load(kept, self._model)
        if (weighted and not (gradients / _DONE).exists()) or (sensitive and not measured.sensitivity):
            gradients.mkdir(exist_ok=True)
            found = self._backward(staging, gradients if weighted else None, measured if sensitive else None)
            staging.begin()
            if sensitive:
                write_durably(kept, replace(measured, sensitivity=found).to_bytes())
            write_durably(gradients / _DONE, b"")
        if self._saved:
            write_durably(self._saved, kept.read_bytes())
        return plan.measured or _load(kept, self._model)

    def _backward(self, staging: Staging, gradients: Path | None, measured: Measurements | None) -> dict[str, float]:
        """Saves each layer's gradients if it has a folder, and returns the sensitivities if it has the importance."""
        text = self._text if gradients else self._text[:: max(1, len(self._text) // _FEW_SEQUENCES)][:_FEW_SEQUENCES]
        of_text, openings = in_batches(text), self._openings if gradients else []
        runner, groups, found = self._runner, groups_by_layer(self._model), dict[str, float]()
        labels = self._labels["forward"], self._labels["gradients"]
        with closing(backward(runner, of_text + openings, staging.work / "activations", labels)) as layers:
            for layer in layers:
                sums, sensitivity = GradientSums(), Sensitivity(measured.importance if measured else {})
                summing = [sums.add] if gradients else []
                probe = Probe(runner.skeleton, layer.module, groups[layer.number])
                try:
                    with watching_gradients(probe, [sensitivity.add, *summing], sums.add_mixture):
                        for run in layer.batches[: len(of_text)]:
                            run()
                    # The openings have far more than their share of first tokens, which would skew the sensitivities.
                    with watching_gradients(probe, summing, sums.add_mixture):
                        for run in layer.batches[len(of_text) :]:
                            run()
                except (NotImplementedError, RuntimeError) as error:
                    cause = str(error).partition("\n")[0]
                    log.warning(
                        f"there are no gradients up to layer {layer.number}, so its tokens count alike: {cause}"
                    )
                    break
                found |= sensitivity.by_name(text.numel())
                if gradients:
                    sums.save(gradients / str(layer.number))
        return found

    def waves(self, scheduler: Scheduler, staging: Staging, least_rows: int) -> Iterator[list[Unit]]:
        """Every pending unit once: first those that LDLQ does not concern, then the others layer by layer."""
        runner, label = self._runner, self._labels["rounding"]
        backlog = Backlog(self._model, scheduler, Reader(self._model.checkpoint.paths(), runner.skeleton.device))
        yield backlog.without_ldlq()
        head = next((group for group in backlog.waiting if group and group.target.role == "head"), None)
        keep = slice(None if head else 0)
        if backlog.waiting:
            with closing(runner.layers(self._batches * (1 if self._quick else 2), label, keep)) as layers:
                if self._quick:
                    yield from quick_pass(runner.skeleton, layers, backlog)
                else:
                    yield from sequential_pass(runner.skeleton, layers, backlog, staging.work / _GRADIENTS, least_rows)
        if head:
            states = runner.take_hidden_states()
            values = head_hessian(states[0 if self._quick else len(states) // 2 :], backlog.importance(head))
            yield backlog.take(head, None if values is None else Hessian(values, False), None, least_rows)
        yield backlog.rest()
