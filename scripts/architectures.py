"""Tries a tiny model of every causal language model that both transformers and vLLM support.

python -m scripts.architectures --vllm PYTHON [MODEL_TYPE ...]

It prints a line for each, and the counts that docs/families.md gives.
"""

import json
import logging
import math
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import torch
import transformers
from safetensors.torch import load_file

import quantizer
from quantizer import Options, QuantizeError, dequantize, perplexity, quantize, verify
from quantizer.checkpoint import Folder, open_checkpoint
from quantizer.layerwise import text_chunks
from quantizer.model import read_model

from .tiny_models import load_tiny_model, tiny_model

_PROSE = (Path(quantizer.__path__[0]) / "calibration" / "sample" / "prose.txt").read_text(encoding="utf-8")
_CONTEXT, _ENOUGH = 64, 0.95
_LIST = "from vllm import ModelRegistry as r; import json; print(json.dumps(list(r.get_supported_archs())))"


def _in_transformers(folder: Path, chunks: torch.Tensor) -> float:
    with torch.no_grad():
        logits = load_tiny_model(folder)(input_ids=chunks, use_cache=False).logits
    half = _CONTEXT // 2
    return math.exp(torch.nn.functional.cross_entropy(logits[:, half:-1].mT, chunks[:, half + 1 :]))


def shortfall(source: Path, work: Path) -> str | None:
    """What keeps it from being quantized whole, calibrated and measured. A wrong result is an AssertionError."""
    (text := work / "text").write_text(_PROSE[:700], encoding="utf-8")
    saved = work / "statistics"
    try:
        report = quantize(source, "rfa_s", work / "output", options=Options(calibrate_text=text, save_statistics=saved))
        ours = perplexity(report.output, source, text=text, context=_CONTEXT, chunks=2)
    except QuantizeError as error:
        return f"refused: {str(error)[:200]}"
    assert verify(report.output, source).problems == ()
    chunks = text_chunks(Folder(source), text, _CONTEXT, 2)
    plain = dequantize(report.output, work / "plain", dtype="float32")
    for found, folder in ((ours.base_perplexity or 0, source), (ours.perplexity, plain)):
        assert math.isclose(found, expected := _in_transformers(folder, chunks), rel_tol=1e-3), (found, expected)
    assert (ours.kl or 0) < 0.1, ours.kl
    model = read_model(open_checkpoint(source))
    tensors = [model.checkpoint.tensors[name] for name, t in model.targets.items() if t.place.stack == "layers"]
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    taken = sum(matrix.weights for matrix in matrices if report.tensors[matrix.name].scheme != "keep")
    if (share := taken / sum(matrix.weights for matrix in matrices)) < _ENOUGH:
        causes = (cause for cause, own in report.unquantized.items() if own > 0.005 and " would " not in cause)
        return f"{share:.1%} taken; left: {'; '.join(causes)}"
    measured = load_file(saved)
    if sum(group.weights for group in model.groups if group.name in measured) < _ENOUGH * taken:
        return next(note[:200] for note in report.notes if "no importance was measured" in note)
    return None


def _attempt(step: Callable[[], object], label: str) -> object:
    try:
        return step()
    except Exception as error:
        return f"{label}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


@click.command(help=__doc__)
@click.argument("model_types", nargs=-1)
@click.option("--vllm", help="A Python that has vLLM. Not needed if model types are given.")
def main(model_types: tuple[str, ...], vllm: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("nibblewise").setLevel(logging.ERROR)
    if not model_types:
        served = json.loads(subprocess.check_output([vllm, "-c", _LIST], text=True).splitlines()[-1])
        known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        model_types = tuple(name for name, architecture in known.items() if architecture in served)
    results = []
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as work:
            source = _attempt(lambda: tiny_model(model_type, Path(work, "source")), "not built")  # noqa: B023
            found = _attempt(lambda: shortfall(source, Path(work)), "WRONG") if isinstance(source, Path) else source  # noqa: B023
        results.append(str(found or "whole"))
        click.echo(f"{model_type}: {results[-1]}")
    built, wrong = (sum(result.startswith(word) for result in results) for word in ("not built", "WRONG"))
    click.echo(f"{len(results)} tried, {len(results) - built} built, {results.count('whole')} whole, {wrong} wrong")


if __name__ == "__main__":
    main()
