"""Other projects' outputs, decoded into plain checkpoints, so that they are measured as ours are."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from quantizer.calibration.probe import Probe, Visit, groups_by_layer
from quantizer.calibration.tokens import calibration_sample
from quantizer.checkpoint.checkpoint import Checkpoint, open_checkpoint
from quantizer.checkpoint.reader import Reader
from quantizer.checkpoint.tensors import Matrix
from quantizer.core.devices import cpu_count
from quantizer.layerwise.runner import LoadedLayer, Runner, in_batches
from quantizer.model.model import read_model

from .peers import Ggml, llm_compressor, llm_compressor_oneshot, write_plain

_COMPRESSOR_BITS = {"MXFP4A16": 4.25, "NVFP4A16": 4.5, "GPTQ": 4.5, "AWQ": 4.5}


def _layer_imatrix(probe: Probe, layer: LoadedLayer) -> dict[str, Tensor]:
    """As llama-imatrix has it: plain mean squares over each expert's own tokens, and ones if it saw none."""
    sums: dict[tuple[int, bool], Tensor | float] = defaultdict(float)
    tokens = Counter[int]()

    def add(visit: Visit) -> None:
        tokens[visit.expert] += len(visit.inputs)
        sums[visit.expert, False] += visit.inputs.square().sum(0)
        sums[visit.expert, True] += visit.inner.square().sum(0)

    with probe.watching(lambda *_: None, add):
        layer.run()
    means = {key: torch.as_tensor(total).cpu() / tokens[key[0]] for key, total in sums.items()}
    groups = probe.expert_groups.items()
    return {m.name: means.get(key, torch.ones(group.columns)) for key, group in groups for m in group.matrices}


@dataclass
class Peers:
    source: Checkpoint
    roles: tuple[str, ...]
    device: torch.device
    llama_cpp: Path | None
    compressor: str | None

    def write(self, name: str, output: Path) -> float:
        """Returns the bits per weight."""
        tool, kind, *imatrix = name.split()
        if tool == "llama.cpp":
            assert self.llama_cpp is not None, "pass --llama-cpp"
            ggml, importance = Ggml(self.llama_cpp, kind), self._imatrix if imatrix else {}
            self._replace(
                output, lambda matrix, weights: ggml.round_trip(weights, importance[matrix.name] if imatrix else None)
            )
            return ggml.bits
        assert self.compressor is not None, "pass --llm-compressor"
        if kind in ("GPTQ", "AWQ"):
            llm_compressor_oneshot(self.compressor, self._config().parent, output, kind, self._sample())
        else:
            self._model_free(self.compressor, kind, output)
        return _COMPRESSOR_BITS[kind]

    def _config(self) -> Path:
        return self.source.store.path("config.json")

    def _sample(self) -> Tensor:
        return calibration_sample(self.source.store, None).sequences

    def _matrices(self) -> list[Matrix]:
        return [m for group in read_model(self.source).groups for m, t in group.members if t.role in self.roles]

    @cached_property
    def _imatrix(self) -> dict[str, Tensor]:
        runner, groups = (
            Runner(self.source, self.device, torch.float32, False),
            groups_by_layer(read_model(self.source)),
        )
        found: dict[str, Tensor] = {}
        with closing(runner.layers(in_batches(self._sample()), None)) as layers:
            for layer in layers:
                found |= _layer_imatrix(Probe(runner.skeleton, layer.module, groups[layer.number]), layer)
        return found

    def _model_free(self, python: str, scheme: str, output: Path) -> None:
        """It refuses stacked experts, so it is given each matrix by itself."""
        reader = Reader(self.source.paths())
        weights = {f"{m.name}.weight": reader.rows(m, 0, m.rows).bfloat16() for m in self._matrices()}
        with tempfile.TemporaryDirectory(dir=output.parent) as work:
            plain = write_plain(Path(work, "plain"), weights, self._config().read_bytes())
            llm_compressor(python, plain, Path(work, "packed"), scheme, "cpu", 1)
            packed = open_checkpoint(Path(work, "packed"))
            theirs = Reader(packed.paths())
            self._replace(output, lambda m, _: theirs.whole(packed.tensors[f"{m.name}.weight"], torch.float16))

    def _replace(self, output: Path, decoded: Callable[[Matrix, Tensor], Tensor]) -> None:
        """The peer's decoded weights replace the source's. Float16 holds them to 1 part in 2,000."""
        reader, matrices = Reader(self.source.paths()), self._matrices()
        changed = {matrix.tensor.name for matrix in matrices}
        tensors = {
            key: reader.whole(tensor, torch.float16 if key in changed else torch.bfloat16)
            for key, tensor in self.source.tensors.items()
        }

        def replace(matrix: Matrix) -> None:
            whole = tensors[matrix.tensor.name]
            rows = (whole if matrix.expert is None else whole[matrix.expert]).narrow(0, matrix.first_row, matrix.rows)
            rows.copy_(decoded(matrix, reader.rows(matrix, 0, matrix.rows)))

        with ThreadPoolExecutor(cpu_count()) as pool:
            list(pool.map(replace, matrices))
        write_plain(output, tensors, self._config().read_bytes())
