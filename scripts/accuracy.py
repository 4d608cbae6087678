"""Measures KL divergence against bits per weight, and rewrites the tables and charts in docs/accuracy.md.

python -m scripts.accuracy --text wiki.test.raw --llama-cpp PREFIX --llm-compressor PYTHON

Figures are kept in docs/accuracy.json, and only those that it lacks are measured. EXL3's are not measured here.
To run several processes at once, give each its own --only and --figures, and then pass those files to --merge.
"""

import json
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch

from quantizer import Options, quantize
from quantizer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from quantizer.commands.int8_runner import Int8Runner
from quantizer.core.devices import parse_devices
from quantizer.evaluation.scoring import Pass, run_pass, score
from quantizer.layerwise.runner import Runner
from quantizer.layerwise.text import text_chunks
from schemes import all_schemes

from .accuracy_peers import Peers
from .accuracy_report import write_report
from .accuracy_runs import PEERS, Run, runs

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
ROLES = {"SmolLM2": ("attention", "dense_mlp"), "Granite": ("routed_expert",)}
CHUNKS = {"first": slice(8), "spread": slice(8, 8 + 16 * 32, 16)}


class Bench:
    def __init__(
        self, model: str, source: str, text: str, folder: Path, llama_cpp: Path | None, compressor: str | None
    ) -> None:
        self.model, self._location, self._folder = model, source, folder
        self._source, self._device = open_checkpoint(source), parse_devices(None)[0]
        self._peers = Peers(self._source, ROLES[model], self._device, llama_cpp, compressor)
        self._chunks = text_chunks(self._source.store, text, 512, None)
        self._bases: dict[str, Pass] = {}

    def _pass(self, checkpoint: Checkpoint, chunks: str, runner: type[Runner] = Runner) -> Pass:
        return run_pass(runner(checkpoint, self._device, torch.float32, False), self._chunks[CHUNKS[chunks]])

    def measure(self, run: Run) -> dict[str, float]:
        output, chunks = self._folder / "output", "spread" if run.table in ("spread", "int8") else "first"
        bits = self._peers.write(run.name, output) if run.name in PEERS else self._ours(run, output)
        if chunks not in self._bases:
            self._bases[chunks] = self._pass(self._source, chunks)
        own = self._pass(open_checkpoint(output), chunks, Int8Runner if run.table == "int8" else Runner)
        result = score(self._chunks[CHUNKS[chunks]], own, self._bases[chunks])
        shutil.rmtree(output)
        return {"bits": round(bits, 2), "kl": round(result.kl or 0, 6), "error": round(result.kl_error or 0, 6)}

    def _ours(self, run: Run, output: Path) -> float:
        options = run.options
        if options.statistics and not Path(options.statistics).exists():
            options = replace(options, calibrate=True, statistics=None, save_statistics=options.statistics)
            if not run.options.calibrate:
                quantize(
                    self._location,
                    "rfa_rot",
                    output,
                    options=Options(calibrate=True, quick=True, save_statistics=options.save_statistics),
                )
                shutil.rmtree(output)
                options = run.options
        chosen = {"attention": "keep"} if self.model == "Granite" else {"attention": "same"} if run.scheme else {}
        for key, high in options.set.items():
            chosen |= self._first_layers(float(key.split()[1]), run.scheme or "", high)
        report = quantize(self._location, run.scheme, output, options=replace(options, set=chosen))
        roles = [role for role in report.roles if role.role in ROLES[self.model]]
        return sum(role.output_bytes for role in roles) * 8 / sum(role.weights for role in roles)

    def _first_layers(self, bits: float, low: str, high: str) -> dict[str, str]:
        """As many of the first layers in the larger scheme as the average allows."""
        small, large = (next(s for s in all_schemes() if s.name == name).nominal_bits for name in (low, high))
        count = int((self._source.sizes.layers or 0) * (bits - small) / (large - small))
        return {f"*.layers.{layer}.{'*experts*' if self.model == 'Granite' else '*'}": high for layer in range(count)}


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def _write(path: Path, figures: dict[str, Any]) -> None:
    """By a rename, so that a process that is killed loses none of its earlier figures."""
    lines = (f" {json.dumps(key)}: {json.dumps(figures[key])}" for key in sorted(figures))
    (partial := path.with_suffix(".partial")).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    partial.replace(path)


@click.command(help=__doc__)
@click.option("--text", required=True, help="wiki.test.raw of WikiText-2.")
@click.option("--llama-cpp", type=click.Path(path_type=Path), help="The folder that llama.cpp is installed in.")
@click.option("--llm-compressor", "compressor", help="A Python that has llm-compressor.")
@click.option(
    "--model", "folders", type=(click.Choice(list(MODELS)), str), multiple=True, help="A model, and its folder."
)
@click.option("--docs", type=click.Path(path_type=Path), default=Path(__file__).parents[1] / "docs")
@click.option(
    "--figures", "own", type=click.Path(path_type=Path), help="Keep the figures here, and leave the docs alone."
)
@click.option(
    "--merge", type=click.Path(exists=True, path_type=Path), multiple=True, help="Take over these figures first."
)
@click.option("--statistics", type=click.Path(path_type=Path), help="A folder that keeps calibration between runs.")
@click.option("--only", default="", help="A regular expression for 'MODEL/TABLE/NAME'.")
def main(
    text: str,
    llama_cpp: Path | None,
    compressor: str | None,
    folders: tuple[tuple[str, str], ...],
    docs: Path,
    own: Path | None,
    merge: tuple[Path, ...],
    statistics: Path | None,
    only: str,
) -> None:
    path = own or docs / "accuracy.json"
    figures = {key: value for file in (path, *merge) for key, value in _read(file).items()}
    _write(path, figures)
    with tempfile.TemporaryDirectory() as work:
        for model, source in (MODELS | dict(folders)).items():
            bench = None
            for run in runs(model, (statistics or Path(work)) / f"{model}.statistics", statistics is not None):
                if (key := f"{model}/{run.table}/{run.name}") not in figures and re.search(only, key):
                    bench = bench or Bench(model, source, text, Path(work), llama_cpp, compressor)
                    figures[key] = bench.measure(run)
                    click.echo(f"{key}: {figures[key]}")
                    _write(path, figures)
    if not own:
        write_report(figures, docs)


if __name__ == "__main__":
    main()
