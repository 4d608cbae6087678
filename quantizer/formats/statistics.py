"""The file of `--save-statistics`: what calibration measures."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from pydantic import BaseModel
from torch import Tensor

from quantizer.core import QuantizeError

from .documents import checked, parse_json

FORMAT_VERSION = 1
_KEY = "nibblewise_statistics"


@dataclass(frozen=True)
class Measurements:
    """Keyed by the name of each fused group's first matrix. None of it depends on a scheme."""

    importance: Mapping[str, Tensor] = field(default_factory=dict)  # bfloat16 [K], with a mean of 1
    # The KL divergence that a relative MSE of 1 would cause, if it grew linearly.
    sensitivity: Mapping[str, float] = field(default_factory=dict)
    expert_peaks: Mapping[int, list[float]] = field(default_factory=dict)  # by layer: each one's output amax

    def to_bytes(self) -> bytes:
        figures = {"format_version": FORMAT_VERSION, "sensitivity": self.sensitivity, "expert_peaks": self.expert_peaks}
        return safetensors.torch.save(dict(self.importance), {_KEY: json.dumps(figures)})


class _Figures(BaseModel):
    sensitivity: dict[str, float]
    expert_peaks: dict[int, list[float]]


def read_measurements(path: Path, widths: Mapping[str, int]) -> Measurements:
    """`widths` has the input features of each name that this model can have."""
    try:
        # By descriptor: the system says why a file cannot be opened, and safetensors takes only UTF-8 paths.
        with path.open("rb") as stream, safetensors.safe_open(f"/dev/fd/{stream.fileno()}", "pt") as file:
            raw, names = parse_json((file.metadata() or {})[_KEY].encode(), str(path)), file.keys()
            importance = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, KeyError) as error:
        raise QuantizeError(f"{path} is not a file from --save-statistics; llama.cpp's go with --imatrix") from error
    figures = checked(_Figures, raw, str(path), FORMAT_VERSION, "calibrate again")
    for name, values in importance.items():
        if values.shape != (widths.get(name),):
            raise QuantizeError(f"{path} was measured on another model: it has {name}, {values.numel()} wide")
        if not bool((values.isfinite() & (values >= 0)).all()):
            raise QuantizeError(f"{path} is damaged at {name}; calibrate again")
    return Measurements(importance, figures.sensitivity, figures.expert_peaks)
