"""What the machine can do at best, to set beside a benchmark."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from quantizer.core.files import OpenFiles
from schemes import IQ4_NL, get_scheme
from schemes.codecs.scalar import cpu


def searches(threads: int, seconds: float = 1.5) -> int:
    """How often so many threads get through the search's inner loop, which shares nothing between them."""
    weights, ones, end = torch.randn(1024, 4096), torch.ones(4096), time.perf_counter() + seconds
    targets = tuple(127 * target for target in get_scheme("mxfp4_16").search.targets)

    def count(_: int) -> int:
        done = 0
        while time.perf_counter() < end:
            cpu.fit(weights, ones, IQ4_NL, 16, targets)
            done += 1
        return done

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(count, range(threads)))


def moving_seconds(
    source: Path, work: Path, output_bytes: int, shards: int, threads: int = 14, step: int = 4 << 20
) -> float:
    """The seconds that reading the source and writing as much as the output take, with nothing in between."""
    files = OpenFiles()
    inputs = [files.get(path, os.O_RDONLY) for path in source.glob("*.safetensors")]
    outputs = [files.get(work / f"moved{number}", os.O_WRONLY | os.O_CREAT) for number in range(shards)]
    reads = [(file, offset) for file in inputs for offset in range(0, os.fstat(file).st_size, step)]
    written, local = output_bytes // len(reads), threading.local()

    def move(number: int) -> None:
        local.buffer = getattr(local, "buffer", None) or memoryview(bytearray(step))
        os.preadv(reads[number][0], [local.buffer], reads[number][1])
        os.pwrite(outputs[number % shards], local.buffer[:written], number // shards * written)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, range(len(reads))))
    seconds = time.perf_counter() - start
    files.close()
    for path in work.glob("moved*"):
        path.unlink()
    return seconds
