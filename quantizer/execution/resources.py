"""Which devices work, with how many threads and how much memory each."""

import os
import re
from typing import NamedTuple

import torch

from quantizer.core.errors import QuantizeError
from quantizer.core.messages import log, parse_size, size
from quantizer.core.options import Options

from .units import UNIT_WEIGHTS

# A bound on what one weight in flight takes, over all schemes: its float32, codes, candidates and buffers.
BYTES_PER_WEIGHT = 24
_CPU_PIECE = 1 << 20  # With its temporaries, it stays in the processor's cache.
_LEAST_PIECE = 1 << 17
_GPU_THREADS, _STREAMING_THREADS = 24, 14


class Share(NamedTuple):
    """One device's part."""

    device: str
    threads: int
    piece: int  # the weights that a thread holds at once


def parse_devices(text: str | None) -> list[torch.device]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    word = (text or ("cuda" if count else "cpu")).strip().lower().replace(" ", "")
    if word == "cpu" or (word == "all" and not count):
        return [torch.device("cpu")]
    match = re.fullmatch(r"all|cuda(?::(\d{1,3}(?:,(?:cuda:)?\d{1,3})*))?", word)
    if not match:
        raise QuantizeError(
            f"unknown device {text!r}; choose cpu, cuda, cuda:N, cuda:0,2 or all (AMD cards count as cuda)"
        )
    numbers = list(range(count)) if word == "all" else [int(n) for n in re.findall(r"\d+", match[1] or "0")]
    if max(numbers) >= count:
        raise QuantizeError(
            f"--device {text}: torch sees {count or 'no'} GPU here; pass --device cpu, or install a GPU build of torch"
        )
    return [torch.device("cuda", number) for number in numbers]


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shares(options: Options) -> list[Share]:
    devices = parse_devices(options.device)
    if options.threads is not None and options.threads < 1:
        raise QuantizeError("--threads must be at least 1")
    if devices[0].type == "cpu":
        if options.gpu_streaming or options.device == "all":
            log.warning("no GPU is in use, so the CPU does the work")
        threads, piece = options.threads or cpu_count(), _CPU_PIECE
    else:
        most = _STREAMING_THREADS if options.gpu_streaming else _GPU_THREADS
        threads, piece = options.threads or min(most, max(2, cpu_count() // len(devices))), UNIT_WEIGHTS
        if options.gpu_streaming:
            piece = min(piece, piece * most // threads)
    if options.max_memory is not None:
        weights = parse_size(options.max_memory) // BYTES_PER_WEIGHT // len(devices)
        if weights < _LEAST_PIECE:
            raise QuantizeError(
                f"--max-memory must be at least {size(1.02 * _LEAST_PIECE * BYTES_PER_WEIGHT * len(devices))}"
            )
        threads = min(threads, max(1, weights // _CPU_PIECE))
        piece = min(piece, weights // threads)
    return [Share(str(device), threads, piece) for device in devices]


def device_kind(device: str) -> str:
    """Bytes are the same among devices of one kind."""
    return "cpu" if device == "cpu" else torch.cuda.get_device_name(device)
