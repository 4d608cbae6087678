"""Other projects' quantizers, for comparison."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
from safetensors.torch import save_file
from torch import Tensor

_IQ4_NL, _BLOCK, _BLOCK_BYTES = 20, 32, 18

_MODEL_FREE = """
import sys, time
from llmcompressor import model_free_ptq
source, output, scheme, device, workers, *ignore = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, output, scheme=scheme, ignore=ignore, device=device, max_workers=int(workers))
print(time.perf_counter() - start)
"""


class Ggml:
    """llama.cpp's IQ4_NL, through the library in its installation folder."""

    def __init__(self, prefix: Path) -> None:
        self._library = ctypes.CDLL(str(next(prefix.rglob("libggml-base.so"))))
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        self._library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
        self._library.dequantize_row_iq4_nl.argtypes = [pointer, pointer, count]

    def quantize(self, weights: Tensor) -> np.ndarray:
        rows, columns = weights.shape
        if columns % _BLOCK:  # The library would abort the process.
            raise ValueError(f"IQ4_NL needs a width that {_BLOCK} divides, not {columns}")
        source, packed = weights.float().contiguous(), np.empty(weights.numel() // _BLOCK * _BLOCK_BYTES, np.uint8)
        self._library.ggml_quantize_chunk(_IQ4_NL, source.data_ptr(), packed.ctypes.data, 0, rows, columns, None)
        return packed

    def round_trip(self, weights: Tensor) -> Tensor:
        packed, decoded = self.quantize(weights), weights.float().contiguous().clone()
        self._library.dequantize_row_iq4_nl(packed.ctypes.data, decoded.data_ptr(), decoded.numel())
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


def write_plain(folder: Path, tensors: dict[str, Tensor], config: bytes) -> Path:
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes(config)
    return folder
