"""What calibration learns about a model, and the file that keeps it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from quantizer.core.errors import QuantizeError
from quantizer.execution.importance import layer_input_name, shares_layer_input
from quantizer.model.model import Group, Inventory

FORMAT_VERSION = 1
_KEY = "nibblewise_statistics"
_PRIOR_TOKENS = 32  # what an expert's own tokens are weighed against


@dataclass
class Measurements:
    """Keyed by the name of each fused group's first matrix. None of it depends on a scheme."""

    importance: dict[str, Tensor] = field(default_factory=dict)  # bfloat16 [K], with a mean of 1
    # The KL divergence that a relative MSE of 1 would cause, if it grew linearly.
    sensitivity: dict[str, float] = field(default_factory=dict)
    expert_peaks: dict[int, list[float]] = field(default_factory=dict)  # by layer: each one's largest output

    def add(self, name: str, power: Tensor) -> None:
        if not math.isfinite(total := float(power.sum())):
            raise QuantizeError(f"the input of {name} is not finite; the source is damaged, or overflows")
        if total > 0:
            self.importance[name] = (power / (total / len(power))).to("cpu", torch.bfloat16)

    def add_experts(self, groups: list[Group], powers: Tensor, tokens: list[float]) -> None:
        """One projection of a layer's experts. The fewer tokens one saw, the more it resembles the others."""
        prior = torch.ones_like(powers[0])
        if shares_layer_input(groups[0]) and bool(powers.any()):
            self.add(layer_input_name(groups[0].target.place.prefix), powers.sum(0))
            prior = powers.sum(0) / powers.sum(0).mean()
        own = powers / powers.mean(1, keepdim=True).clamp(min=1e-30)
        blended = (own * powers.new_tensor(tokens)[:, None] + prior * _PRIOR_TOKENS).cpu()
        for group in groups:
            self.add(group.name, blended[group.target.expert])

    def to_bytes(self) -> bytes:
        figures = {"format_version": FORMAT_VERSION, "sensitivity": self.sensitivity, "expert_peaks": self.expert_peaks}
        return safetensors.torch.save(self.importance, {_KEY: json.dumps(figures)})


def load_measurements(path: Path, inventory: Inventory) -> Measurements:
    path.open("rb").close()  # For the system's own word on a file that cannot be opened.
    try:
        with safetensors.safe_open(path, "pt") as file:
            figures = json.loads((file.metadata() or {})[_KEY])
            if figures["format_version"] != FORMAT_VERSION:
                raise QuantizeError(
                    f"{path} has format_version {figures['format_version']!r}, unknown here; upgrade nibblewise"
                )
            names = file.keys()
            measured = Measurements(
                {name: file.get_tensor(name).clone() for name in names},
                {name: float(value) for name, value in figures["sensitivity"].items()},
                {int(layer): list(map(float, peaks)) for layer, peaks in figures["expert_peaks"].items()},
            )
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise QuantizeError(f"{path} is not a file from --save-statistics; llama.cpp's go with --imatrix") from error
    widths = {group.name: group.members[0].matrix.columns for group in inventory.groups}
    widths |= {
        layer_input_name(g.target.place.prefix): widths[g.name] for g in inventory.groups if shares_layer_input(g)
    }
    for name, values in measured.importance.items():
        if values.shape != (widths.get(name),):
            raise QuantizeError(f"{path} was measured on another model: it has {name}, {values.numel()} wide")
        if not bool((values.isfinite() & (values >= 0)).all()):
            raise QuantizeError(f"{path} is damaged at {name}; calibrate again")
    return measured
