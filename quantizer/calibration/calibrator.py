"""Where a run's measurements come from: a file, or its own passes through the model."""

import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from quantizer.core import Options, QuantizeError, allocates, calibrates, write_durably
from quantizer.core.devices import device_kind, parse_devices
from quantizer.execution import Unit
from quantizer.formats import Measurements, digest, read_measurements
from quantizer.layerwise import Runner, choose_dtype
from quantizer.model import Model
from quantizer.planning import Plan
from quantizer.writer import Staging

from .imatrix import read_imatrix
from .importance import measure_importance
from .second_pass import with_hessians
from .sensitivity import measure_sensitivity
from .tokens import calibration_sample


def _load(path: Path, model: Model) -> Measurements:
    widths = {group.layer_input_name: group.columns for group in model.groups if group.shares_layer_input}
    return read_measurements(path, widths | {group.name: group.columns for group in model.groups})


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
        self._model, self._allocates = model, allocates(options)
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
        self._runner = Runner(checkpoint, device, choose_dtype(checkpoint, device, None), options.progress)
        # What the output's bytes depend on, beyond those of an uncalibrated run.
        threads = torch.get_num_threads() if device.type == "cpu" else None
        self.identity = {
            "the calibration text or the tokenizer of the source": digest(sample.sequences.tolist()),
            "the calibration's device or OMP_NUM_THREADS": digest([device_kind(str(device)), threads]),
            "the version of torch or transformers": digest([version("torch"), version("transformers")]),
        }

    def measure(self, staging: Staging) -> Measurements:
        """The first pass, unless an interrupted run has left its result."""
        kept = staging.work / "statistics.safetensors"
        if not kept.exists() or (self._saved and not _load(kept, self._model).sensitivity):
            measured = measure_importance(self._runner, self._model, self._sequences)
            if self._saved or self._allocates:
                sensitivity = measure_sensitivity(self._runner, self._model, self._text, measured.importance)
                measured = replace(measured, sensitivity=sensitivity)
            staging.begin()
            write_durably(kept, measured.to_bytes())
        if self._saved:
            write_durably(self._saved, kept.read_bytes())
        return _load(kept, self._model)

    def with_hessians(self, plan: Plan, units: list[Unit]) -> Iterator[list[Unit]]:
        return with_hessians(self._runner, plan, self._text, units)
