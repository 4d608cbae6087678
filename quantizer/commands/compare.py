"""Sets several checkpoints' figures side by side."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor

from quantizer.checkpoint import Checkpoint
from quantizer.core import Compared, Comparison, QuantizeError, readable
from quantizer.evaluation import Pass, mean_with_error, per_token, summarise

_KL_ROW = 2


def compared(
    names: Sequence[str | Path], chunks: Tensor, checkpoints: list[Checkpoint], passes: list[Pass]
) -> Iterator[Compared]:
    """The last checkpoint and pass are the base's."""
    rows = per_token(chunks, passes[:-1], passes[-1])
    figures = [summarise(len(chunks), *own) for own in rows]
    best = min((own[_KL_ROW] for own in rows), key=lambda divergences: float(divergences.mean()))
    for name, checkpoint, own, found in zip(names, checkpoints, rows, figures, strict=False):
        size = sum(stored.nbytes for stored in checkpoint.stored.values())
        difference, error = mean_with_error(own[_KL_ROW] - best)
        yield Compared(
            **asdict(found),
            model=readable(str(name)),
            size_bytes=size,
            bits_per_weight=size * 8 / sum(tensor.weights for tensor in checkpoint.tensors.values()),
            kl_difference=difference,
            kl_difference_error=error,
        )


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise QuantizeError(f"--plot {path} must end in .png, .svg or .pdf")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise QuantizeError(f"--plot {path} must be a file in an existing folder that can be written")
    if not find_spec("matplotlib"):
        raise QuantizeError("--plot needs matplotlib; install nibblewise with its `eval` extra")


def draw(found: Comparison, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axis = figure.subplots()
    for own in found.models:
        axis.errorbar(own.bits_per_weight, own.kl or 0, own.kl_error, fmt="o")
        label, place = Path(own.model).name or own.model, (own.bits_per_weight, own.kl or 0)
        axis.annotate(label, place, (6, 4), textcoords="offset points", parse_math=False)
    scale = "log" if all((own.kl or 0) > 0 for own in found.models) else "linear"
    axis.set(xlabel="bits per weight", ylabel="KL divergence", yscale=scale)
    axis.margins(0.2)
    axis.grid(alpha=0.3, which="both")
    figure.savefig(path)
