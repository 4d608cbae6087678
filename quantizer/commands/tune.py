"""Tunes the kernels for one model and parallel layout, on one GPU."""

import os
from pathlib import Path

from quantizer.checkpoint import open_checkpoint, quantization_config
from quantizer.core import QuantizeError, log, progress_bar
from quantizer.core.devices import one_device
from quantizer.formats import PLUGIN_METHOD, TUNING, add_tuning, read_tuning
from quantizer.model import read_model
from quantizer.tuning.shapes import shapes_of
from schemes.kernels.device import uses_triton


def run(
    folder: Path, tp: int, expert_parallel: bool, device: str | None, most_rows: int, family: Path | None
) -> tuple[Path, int]:
    """The file, and how many GEMMs were tuned."""
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise QuantizeError(f"{folder} must be a folder that can be written: the tuning is saved in it")
    checkpoint = open_checkpoint(folder)
    if quantization_config(checkpoint.config).get("quant_method") != PLUGIN_METHOD:
        raise QuantizeError(f"{folder} is not in the plug-in layout, so it runs none of our kernels")
    read_tuning(folder)
    shapes, where = shapes_of(read_model(checkpoint, family), tp, expert_parallel), one_device(device)
    if expert_parallel and (tp == 1 or not any(shape.experts for shape in shapes)):
        log.warning("--expert-parallel has no effect without quantized experts and a --tp above 1")
    if not uses_triton(where):
        raise QuantizeError("tuning needs the kind of GPU that will serve the model, and none is in use")
    from quantizer.tuning.search import tune_shape

    count = 0
    for shape in progress_bar(shapes, desc="shapes"):
        # Saved as it goes, so that an interruption loses one shape at most.
        found = {problem.key: config for problem, config in tune_shape(shape, where, most_rows)}
        add_tuning(folder, found)
        count += len(found)
    if shapes and not count:
        log.warning("nothing was tuned: on this card, the CUDA kernels run all of these GEMMs")
    return folder / TUNING, count
