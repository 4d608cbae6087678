"""Times kernels as a server runs them: in a CUDA graph, on weights that are not in L2."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from schemes import Scheme
from schemes.encoding import Statistics, encode
from schemes.kernels.repack import Packed, prepare
from schemes.nn import Bank, Rows

CACHE_BYTES = 256 << 20  # Above any card's last-level cache.
_SAMPLE_ROWS = 128


def random_packed(
    scheme: Scheme, count: int, rows: int, columns: int, device: torch.device, int8: bool = False
) -> Packed:
    """`count` matrices, tiled from a few really quantized rows."""
    sample = torch.randn(_SAMPLE_ROWS, columns, device=device) * 0.02
    with device:
        bank = Bank(scheme, 1, (rows, columns), torch.float32)
    runs = [Rows(0, first, min(_SAMPLE_ROWS, rows - first)) for first in range(0, rows, _SAMPLE_ROWS)]
    for suffix, tensor in encode(scheme, sample, Statistics()).tensors.items():
        bank.load(0, suffix, tensor, (_SAMPLE_ROWS, columns), runs)
    one = prepare(scheme, bank.staged, columns, int8)
    return Packed(one.scheme, columns, *(tensor.repeat(count, *[1] * (tensor.ndim - 1)) for tensor in one.tensors()))


def matrices_in(packed: Packed) -> list[Packed]:
    return [Packed(*packed[:2], *(t[i : i + 1].clone() for t in packed.tensors())) for i in range(len(packed.codes))]


def captured(calls: Sequence[Callable[[], object]], pool: Any = None) -> torch.cuda.CUDAGraph:
    """The first call also runs before, to compile."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool)
        for call in calls:
            call()
        graph.capture_end()
    return graph


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """The device must still be busy, or launching the graph counts too."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def replayable(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """A function that runs all the calls and gives the microseconds of one."""
    if not torch.cuda.is_available():

        def on_the_clock() -> float:
            start = time.perf_counter()
            calls[0]()
            return (time.perf_counter() - start) * 1e6

        on_the_clock()
        return on_the_clock
    graph = captured(calls)

    def replay() -> float:
        graph.replay()  # Keeps the device busy while the timed one is launched.
        return replay_microseconds(graph) / len(calls)

    return replay


def microseconds(*sides: Sequence[Callable[[], object]], repeats: int = 7, settle: float = 0.0) -> list[float]:
    """Each side's median. The sides take turns, so that a drifting clock speed favours none.

    Each first runs for `settle` seconds, so that a card at its power limit has the clock speed of that side's load.
    """
    replays = [replayable(calls) for calls in sides]

    def settled(replay: Callable[[], float]) -> float:
        until = time.perf_counter() + settle
        while time.perf_counter() < until:
            replay()
        return replay()

    rounds = [[settled(replay) for replay in replays] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
