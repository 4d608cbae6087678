"""Other projects' quantizers, for comparison."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

_GGML_TYPES = {"IQ2_XXS": 16, "IQ3_XXS": 18, "IQ4_NL": 20, "IQ3_S": 21, "IQ2_S": 22, "IQ4_XS": 23}

_MODEL_FREE = """
import sys, time
from llmcompressor import model_free_ptq
source, output, scheme, device, workers, *ignore = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, output, scheme=scheme, ignore=ignore, device=device, max_workers=int(workers))
print(time.perf_counter() - start)
"""


class Ggml:
    """One of llama.cpp's types, through the library in its installation folder."""

    def __init__(self, prefix: Path, kind: str = "IQ4_NL") -> None:
        library = ctypes.CDLL(str(next(prefix.rglob("libggml-base.so"))))
        self._kind, self._type = kind, _GGML_TYPES[kind]
        self._encode, self._decode = library.ggml_quantize_chunk, library[f"dequantize_row_{kind.lower()}"]
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self._encode.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
        self._decode.argtypes = [pointer, pointer, count]
        self._block, self._block_bytes = library.ggml_blck_size(self._type), library.ggml_type_size(self._type)
        self.bits = 8 * self._block_bytes / self._block
        library.ggml_quantize_init(self._type)  # Otherwise all threads but one would spin while it builds its tables.

    def quantize(self, weights: Tensor, importance: Tensor | None = None) -> np.ndarray:
        rows, columns = weights.shape
        if columns % self._block:  # The library would abort the process.
            raise ValueError(f"{self._kind} needs a width that {self._block} divides, not {columns}")
        source = weights.float().contiguous()
        importance = None if importance is None else importance.float().contiguous()
        packed = np.empty(weights.numel() // self._block * self._block_bytes, np.uint8)
        address = None if importance is None else importance.data_ptr()
        self._encode(self._type, source.data_ptr(), packed.ctypes.data, 0, rows, columns, address)
        return packed

    def round_trip(self, weights: Tensor, importance: Tensor | None = None) -> Tensor:
        packed, decoded = self.quantize(weights, importance), torch.empty(weights.shape, dtype=torch.float32)
        self._decode(packed.ctypes.data, decoded.data_ptr(), decoded.numel())
        return decoded


def llm_compressor(
    python: str, source: Path, output: Path, scheme: str, device: str, workers: int, *ignore: str
) -> float:
    """Runs `model_free_ptq` in its own environment, and returns the call's seconds."""
    command = [python, "-c", _MODEL_FREE, str(source), str(output), scheme, device, str(workers), *ignore]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llm-compressor failed: {done.stderr[-2000:]}")
    return float(done.stdout.split()[-1])


def llm_compressor_oneshot(python: str, source: Path, output: Path, method: str, tokens: Tensor) -> None:
    """Runs its GPTQ or AWQ in its own environment, and leaves the decoded model in `output`."""
    output.mkdir()
    torch.save(tokens.clone(), saved := output / "tokens.pt")
    script = Path(__file__).with_name("peers_oneshot.py")
    subprocess.run([python, "-P", script, method, source, saved, output], check=True)
    saved.unlink()


def write_plain(folder: Path, tensors: dict[str, Tensor], config: bytes) -> Path:
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes(config)
    return folder
