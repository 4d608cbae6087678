"""Which devices work, with how many threads and how much memory each."""

from typing import NamedTuple

from quantizer.core import Options, QuantizeError, log, parse_size, size
from quantizer.core.devices import cpu_count, parse_devices

from .units import UNIT_WEIGHTS

# A bound on what one weight in flight takes, over all schemes: its float32, codes, candidates and buffers.
BYTES_PER_WEIGHT = 24
_CPU_WEIGHTS = 1 << 20  # With its temporaries, it stays in the processor's cache.
_LEAST_WEIGHTS = 1 << 17
_GPU_THREADS, _STREAMING_THREADS = 24, 14


class Budget(NamedTuple):
    """What one device may use."""

    device: str
    threads: int
    max_weights: int  # the weights that a thread holds at once


def budgets(options: Options) -> list[Budget]:
    devices = parse_devices(options.device)
    if devices[0].type == "cpu":
        if options.gpu_streaming or options.device == "all":
            log.warning("no GPU is in use, so the CPU does the work")
        threads, max_weights = options.threads or cpu_count(), _CPU_WEIGHTS
    else:
        most = _STREAMING_THREADS if options.gpu_streaming else _GPU_THREADS
        threads, max_weights = options.threads or min(most, max(2, cpu_count() // len(devices))), UNIT_WEIGHTS
        if options.gpu_streaming:
            max_weights = min(max_weights, max_weights * most // threads)
    if options.max_memory is not None:
        weights = parse_size(options.max_memory) // BYTES_PER_WEIGHT // len(devices)
        if weights < _LEAST_WEIGHTS:
            raise QuantizeError(
                f"--max-memory must be at least {size(1.02 * _LEAST_WEIGHTS * BYTES_PER_WEIGHT * len(devices))}"
            )
        threads = min(threads, max(1, weights // _CPU_WEIGHTS))
        max_weights = min(max_weights, weights // threads)
        if threads < (options.threads or 0):
            log.warning(f"--max-memory leaves room for {threads} of the {options.threads} --threads")
    return [Budget(str(device), threads, max_weights) for device in devices]
