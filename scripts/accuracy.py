"""Measures KL divergence against bits per weight, and rewrites the tables and charts in docs/accuracy.md.

python -m scripts.accuracy --text wiki.test.raw --llama-cpp PREFIX --llm-compressor PYTHON

Figures are kept in docs/accuracy.json, and only those that it lacks are measured. EXL3's are not measured here.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch

from quantizer import Options, quantize
from quantizer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from quantizer.checkpoint.reader import Reader
from quantizer.checkpoint.tensors import Matrix
from quantizer.core.devices import cpu_count, parse_devices
from quantizer.evaluation.scoring import Pass, run_pass, score
from quantizer.layerwise.runner import Runner
from quantizer.layerwise.text import text_chunks
from quantizer.model.model import read_model
from schemes import all_schemes

from .accuracy_report import write_report
from .peers import Ggml, llm_compressor, write_plain

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
ROLES = {"SmolLM2": ("attention", "dense_mlp"), "Granite": ("routed_expert",)}
PEERS = {"llama.cpp IQ4_NL": 4.5, "llm-compressor MXFP4A16": 4.25, "llm-compressor NVFP4A16": 4.5}
CHUNKS = {"first": slice(8), "spread": slice(8, 8 + 16 * 32, 16)}


class Run(NamedTuple):
    table: str
    name: str
    scheme: str | None = None
    options: Options = Options()


def runs(model: str, statistics: Path) -> Iterator[Run]:
    calibrated = Options(calibrate=True, statistics=statistics)
    for name in ("rfa_rot", "nvfp4", "int4", "tcq2", "tcq3", "tcq4", "tcq5"):
        yield Run("spread", f"{name} --calibrate", name, calibrated)
        yield Run("spread", f"{name} --calibrate --quick", name, replace(calibrated, quick=True))
        yield Run("spread", name, name)
    for bits in (2.57, 3.57):
        yield Run("spread", f"--target-bits {bits} --calibrate", None, replace(calibrated, target_bits=bits))
    for name in ("rfa_rot", "mxfp4", "nvfp4"):
        yield Run("quick", name, name, replace(calibrated, quick=True))
    for scheme in all_schemes():
        yield Run("default", scheme.name, scheme.name)
        # The default is one of the two, so only the other needs a run of its own.
        if scheme.codec.weighted:
            default_is_off = (model == "Granite" and not scheme.output_transform) or scheme.name == "mxfp4"
            other = "weights" if default_is_off else "off"
            yield Run(other, scheme.name, scheme.name, Options(importance=other))
    yield from (Run("default", peer) for peer in PEERS)
    measured = Options(statistics=statistics)
    yield Run("allocation", "uniform 4.5", "rfa_rot", measured)
    for bits, low, high in ((4.5, "rfi4", "rfi5"), (5.5, "rfa_rot", "rfi6")):
        yield Run("allocation", f"by sensitivity {bits}", None, replace(measured, target_bits=bits))
        yield Run("allocation", f"by layer order {bits}", low, replace(measured, set={f"first {bits}": high}))


class Bench:
    def __init__(self, model: str, text: str, folder: Path, llama_cpp: Path | None, compressor: str | None) -> None:
        self.model, self._folder, self._llama_cpp, self._compressor = model, folder, llama_cpp, compressor
        self._source, self._device = open_checkpoint(MODELS[model]), parse_devices(None)[0]
        self._chunks = text_chunks(self._source.store, text, 512, None)
        self._bases: dict[str, Pass] = {}

    def _pass(self, checkpoint: Checkpoint, chunks: str) -> Pass:
        return run_pass(Runner(checkpoint, self._device, torch.float32, False), self._chunks[CHUNKS[chunks]])

    def measure(self, run: Run) -> dict[str, float]:
        output, chunks = self._folder / "output", "spread" if run.table == "spread" else "first"
        bits = self._peer(run.name, output) if run.name in PEERS else self._ours(run, output)
        if chunks not in self._bases:
            self._bases[chunks] = self._pass(self._source, chunks)
        result = score(self._chunks[CHUNKS[chunks]], self._pass(open_checkpoint(output), chunks), self._bases[chunks])
        shutil.rmtree(output)
        return {"bits": round(bits, 2), "kl": round(result.kl or 0, 6), "error": round(result.kl_error or 0, 6)}

    def _ours(self, run: Run, output: Path) -> float:
        options = run.options
        if options.statistics and not Path(options.statistics).exists():
            options = replace(options, calibrate=True, statistics=None, save_statistics=options.statistics)
            if not run.options.calibrate:
                quantize(
                    MODELS[self.model],
                    "rfa_rot",
                    output,
                    options=Options(calibrate=True, quick=True, save_statistics=options.save_statistics),
                )
                shutil.rmtree(output)
                options = run.options
        chosen = {"attention": "keep"} if self.model == "Granite" else {"attention": "same"} if run.scheme else {}
        for key, high in options.set.items():
            chosen |= self._first_layers(float(key.split()[1]), run.scheme or "", high)
        report = quantize(MODELS[self.model], run.scheme, output, options=replace(options, set=chosen))
        roles = [role for role in report.roles if role.role in ROLES[self.model]]
        return sum(role.output_bytes for role in roles) * 8 / sum(role.weights for role in roles)

    def _first_layers(self, bits: float, low: str, high: str) -> dict[str, str]:
        """As many of the first layers in the larger scheme as the average allows."""
        small, large = (next(s for s in all_schemes() if s.name == name).nominal_bits for name in (low, high))
        count = int((self._source.sizes.layers or 0) * (bits - small) / (large - small))
        return {f"*.layers.{layer}.{'*experts*' if self.model == 'Granite' else '*'}": high for layer in range(count)}

    def _peer(self, name: str, output: Path) -> float:
        """The peer's decoded weights replace the source's. Float16 holds them to 1 part in 2,000."""
        reader = Reader(self._source.paths())
        groups = read_model(self._source).groups
        matrices: list[Matrix] = [m for group in groups for m, t in group.members if t.role in ROLES[self.model]]
        weights = {f"{m.name}.weight": reader.rows(m, 0, m.rows).bfloat16() for m in matrices}
        config = self._source.store.path("config.json").read_bytes()
        if name.startswith("llama.cpp"):
            assert self._llama_cpp is not None, "pass --llama-cpp"
            ggml = Ggml(self._llama_cpp)
            with ThreadPoolExecutor(cpu_count()) as pool:
                decoded = list(pool.map(lambda matrix: ggml.round_trip(matrix).half(), weights.values()))
        else:
            assert self._compressor is not None, "pass --llm-compressor"
            with tempfile.TemporaryDirectory(dir=self._folder) as work:
                plain = write_plain(Path(work, "plain"), weights, config)
                llm_compressor(self._compressor, plain, Path(work, "packed"), name.split()[1], "cpu", 1)
                packed = open_checkpoint(Path(work, "packed"))
                theirs = Reader(packed.paths())
                decoded = [theirs.whole(packed.tensors[key], torch.float16) for key in weights]
        tensors = {key: reader.whole(tensor, torch.bfloat16) for key, tensor in self._source.tensors.items()}
        for matrix, values in zip(matrices, decoded, strict=True):
            whole = tensors[matrix.tensor.name] = tensors[matrix.tensor.name].half()
            (whole if matrix.expert is None else whole[matrix.expert]).narrow(0, matrix.first_row, matrix.rows).copy_(
                values
            )
        write_plain(output, tensors, config)
        return PEERS[name]


@click.command(help=__doc__)
@click.option("--text", required=True, help="wiki.test.raw of WikiText-2.")
@click.option("--llama-cpp", type=click.Path(path_type=Path), help="The folder that llama.cpp is installed in.")
@click.option("--llm-compressor", "compressor", help="A Python that has llm-compressor.")
@click.option("--docs", type=click.Path(path_type=Path), default=Path(__file__).parents[1] / "docs")
@click.option("--statistics", type=click.Path(path_type=Path), help="A folder that keeps calibration between runs.")
@click.option("--only", default="", help="A regular expression for 'MODEL/TABLE/NAME'.")
def main(
    text: str, llama_cpp: Path | None, compressor: str | None, docs: Path, statistics: Path | None, only: str
) -> None:
    path = docs / "accuracy.json"
    figures: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    with tempfile.TemporaryDirectory() as work:
        for model in MODELS:
            bench = Bench(model, text, Path(work), llama_cpp, compressor)
            for run in runs(model, (statistics or Path(work)) / f"{model}.statistics"):
                if (key := f"{model}/{run.table}/{run.name}") not in figures and re.search(only, key):
                    figures[key] = bench.measure(run)
                    click.echo(f"{key}: {figures[key]}")
                    lines = (f" {json.dumps(key)}: {json.dumps(figures[key])}" for key in sorted(figures))
                    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_report(figures, docs)


if __name__ == "__main__":
    main()
