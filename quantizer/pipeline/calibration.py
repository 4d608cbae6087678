"""Where a run's measurements come from: a file, or its own passes through the model."""

import hashlib
from functools import cached_property
from pathlib import Path

from torch import Tensor

from quantizer.calibration.imatrix import read_imatrix
from quantizer.calibration.importance import measure_importance
from quantizer.calibration.second_pass import FeedbackPass
from quantizer.calibration.sensitivity import measure_sensitivity
from quantizer.calibration.tokens import Sample, calibration_sample
from quantizer.core.errors import QuantizeError
from quantizer.core.files import write_durably
from quantizer.core.options import Options
from quantizer.execution.resources import parse_devices
from quantizer.formats.statistics import Measurements, load_measurements
from quantizer.layerwise.runner import Runner, choose_dtype
from quantizer.model.model import Inventory
from quantizer.writer.shards import Executor
from quantizer.writer.staging import Staging


class Calibration:
    def __init__(self, inventory: Inventory, options: Options) -> None:
        self._inventory, self._options = inventory, options
        self.runs_the_model = options.calibrate or options.calibrate_text is not None
        if options.statistics and options.imatrix:
            raise QuantizeError("pass --statistics or --imatrix, not both")
        self.given: Measurements | None = None
        if options.statistics:
            self.given = load_measurements(Path(options.statistics).expanduser(), inventory)
        elif options.imatrix:
            self.given = read_imatrix(Path(options.imatrix).expanduser(), inventory)
        if (self.given or self.runs_the_model) and options.importance != "auto":
            raise QuantizeError(f"--importance {options.importance} would ignore what is measured; drop one of the two")
        if options.save_statistics and (self.given or not self.runs_the_model):
            raise QuantizeError("--save-statistics needs --calibrate, without --statistics or --imatrix")

    def prepare(self, output: Path) -> None:
        """Whatever can go wrong should do so before the output is touched."""
        if self._options.save_statistics:
            path = Path(self._options.save_statistics).expanduser().resolve()
            if path.is_relative_to(output.resolve()) or not path.parent.is_dir():
                raise QuantizeError(f"--save-statistics {path} must lie in an existing folder outside the output")
            if path.exists():  # Only an earlier statistics file of this model is replaced.
                load_measurements(path, self._inventory)
        if self.runs_the_model:
            _ = self._sample, self._runner

    def stamp(self) -> list[str]:
        files = (self._options.calibrate_text, self._options.statistics, self._options.imatrix)
        return [hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest() for file in files if file]

    @cached_property
    def _sample(self) -> Sample:
        return calibration_sample(self._inventory.checkpoint.store, self._options.calibrate_text)

    @cached_property
    def _runner(self) -> Runner:
        checkpoint, device = self._inventory.checkpoint, parse_devices(self._options.device)[0]
        return Runner(checkpoint, device, choose_dtype(checkpoint, device, None), False)

    def measure(self, staging: Staging) -> Measurements:
        options, kept = self._options, staging.work / "statistics.safetensors"
        if not kept.exists():
            self._runner.progress = options.progress
            measured = measure_importance(self._runner, self._inventory, self._sample.sequences)
            if options.save_statistics or options._allocates:
                measure_sensitivity(self._runner, self._inventory, self._text, measured)
            self._runner.progress = False
            staging.begin()
            write_durably(kept, measured.to_bytes())
        if options.save_statistics:
            write_durably(Path(options.save_statistics).expanduser(), kept.read_bytes())
        return load_measurements(kept, self._inventory)

    @property
    def _text(self) -> Tensor:
        return self._sample.sequences[: self._sample.natural]

    def executor(self, inventory: Inventory, staging: Staging, workers: Executor) -> Executor:
        return (
            FeedbackPass(self._runner, inventory, self._text, staging.files, workers)
            if self.runs_the_model
            else workers
        )
