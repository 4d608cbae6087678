"""Runs every encoder and kernel on this machine against the reference, and times them."""

import platform
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from quantizer.checkpoint import open_checkpoint
from quantizer.core import VERSION, normalised, progress_bar
from quantizer.core.devices import device_kind, one_device
from quantizer.model import Assignment, read_model
from quantizer.tuning.timing import microseconds
from schemes import Scheme, all_schemes
from schemes.checks import MOST_ERROR, Case, encoder_fault, kernel_cases
from schemes.encoding import Statistics, encode
from schemes.int8 import takes_int8
from schemes.kernels.device import architecture, uses_triton
from schemes.kernels.moe import Activation
from schemes.nn import QuantizedExperts, QuantizedLinear, Rows

_LIBRARIES = ("torch", "triton", "numba", "transformers", "vllm")
_TOKENS = (1, 16, 512)
_SAMPLE_ROWS = 128
# Even at 2 bits, the matrix on a GPU is larger than most cards' caches.
_GPU_SHAPE, _SMALL_SHAPE = (32768, 8192), (128, 128)


class Check(NamedTuple):
    scheme: str
    name: str
    fault: str | None = None
    speed: float | None = None  # an encoder's million weights a second, or a kernel's speed over bfloat16


class Diagnosis(NamedTuple):
    versions: dict[str, str]
    device: str
    checks: list[Check]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not any(check.fault for check in self.checks)


def _versions() -> dict[str, str]:
    found = {"nibblewise": VERSION, "python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            continue
    return found | {name: own for name in ("cuda", "hip") if (own := getattr(torch.version, name))}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02


def _guarded(scheme: Scheme, name: str, checks: Callable[[], Iterator[Check]]) -> Iterator[Check]:
    """A kernel that does not compile or launch is a finding too."""
    try:
        yield from checks()
    except Exception as error:
        yield Check(scheme.name, name, f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}")


def _encoders(scheme: Scheme, device: torch.device) -> Iterator[Check]:
    weights = _random(64, 128)
    fault = encoder_fault(scheme, weights, device)
    large = _random(*(2048, 2048) if device.type == "cuda" else (256, 1024)).to(device)
    for _ in range(2):  # The first compiles.
        x, start = large.clone(), time.perf_counter()
        float(encode(scheme, x, Statistics()).row_errors.sum())
    yield Check(scheme.name, "encoder", fault, large.numel() / 1e6 / (time.perf_counter() - start))
    if scheme.codec.weighted:
        inputs = (_random(512, 128) * 50).cumsum(1) / 8
        hessian = inputs.T @ inputs / 512 + 0.1 * torch.eye(128)
        yield Check(scheme.name, "LDLQ", encoder_fault(scheme, weights, device, hessian))


def _checked(scheme: Scheme, case: Case, speed: Callable[[], float] | None = None) -> Check:
    name, run = case
    if (error := run()) > MOST_ERROR:
        return Check(scheme.name, name, f"its relative MSE is {error:.2g}")
    return Check(scheme.name, name, None, speed() if speed else None)


def _linear(scheme: Scheme, device: torch.device, dtype: torch.dtype, int8: bool = False) -> Iterator[Check]:
    rows, columns = _GPU_SHAPE if device.type == "cuda" else _SMALL_SHAPE
    with device:
        module = QuantizedLinear(scheme, columns, rows)
    runs = [Rows(0, first, _SAMPLE_ROWS) for first in range(0, rows, _SAMPLE_ROWS)]
    for suffix, tensor in encode(scheme, _random(_SAMPLE_ROWS, columns).to(device), Statistics()).tensors.items():
        module.bank.load(0, suffix, tensor, (_SAMPLE_ROWS, columns), runs)
    plain = torch.randn(rows, columns, dtype=dtype, device=device)

    def speed(tokens: int) -> float:
        x = torch.randn(tokens, columns, dtype=dtype, device=device)
        ours, theirs = microseconds([partial(module, x)] * 3, [partial(F.linear, x, plain)] * 3, repeats=3)
        return theirs / ours

    counts = _TOKENS[-1:] if int8 else _TOKENS
    timed = (partial(speed, tokens) for tokens in counts if device.type == "cuda")
    for case in kernel_cases(module, dtype, counts, scheme.has_independent_rows and not int8, int8=int8):
        yield _checked(scheme, case, next(timed, None))


def _int8(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    for check in _linear(scheme, device, dtype, int8=True):
        yield check._replace(name=f"{check.name}, int8")


def _experts(scheme: Scheme, device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    size, parts = 512 if device.type == "cuda" else 128, ("gate", "up", "down")
    with device:
        module = QuantizedExperts({(0, part): scheme for part in parts}, [True], size, size, Activation(), dtype)
    for part, weights in zip(parts, _random(3, size, size).to(device), strict=True):
        for suffix, tensor in encode(scheme, weights, Statistics()).tensors.items():
            module.load(0, part, suffix, tensor)
    return (_checked(scheme, case) for case in kernel_cases(module, dtype, (1, 64)))


def _needed(model: str | Path | None) -> dict[Scheme, set[str]]:
    """For each scheme, the kinds of module to try."""
    if model is None:
        return {scheme: {"linear", "experts"} for scheme in all_schemes()}
    needed: dict[Scheme, set[str]] = {}
    checkpoint = open_checkpoint(model)
    stored = Assignment.keeping(read_model(checkpoint)).quantized()
    of_experts = {matrix.tensor.name for g, _ in stored if g.target.expert is not None for matrix in g.matrices}
    for name, tensor in checkpoint.tensors.items():
        if scheme := tensor.encoding.scheme:
            # A config describes a scheme's bytes, and not its search.
            scheme = next((known for known in all_schemes() if known == scheme), scheme)
            needed.setdefault(scheme, set()).add("experts" if name in of_experts else "linear")
    return needed


@normalised
def run(model: str | Path | None = None, device: str | None = None) -> Diagnosis:
    where, needed = one_device(device), _needed(model)
    on_gpu, checks, notes = where.type == "cuda", list[Check](), []
    dtype = torch.bfloat16 if on_gpu else torch.float32
    if not on_gpu:
        kernels = "the kernels only in Triton's interpreter" if uses_triton(where) else "no kernel"
        notes.append(f"No GPU is in use, so this checked the CPU's encoders, and {kernels}.")
    if not needed:
        notes.append(f"{model} holds none of our schemes, so it needs no kernel.")
    with torch.cuda.device(where if on_gpu else -1):
        for scheme in progress_bar(needed, desc="schemes", leave=False):
            checks += _guarded(scheme, "encoder", partial(_encoders, scheme, where))
            for name, kernel in (("linear", _linear), *[("linear", _int8)] * takes_int8(scheme), ("experts", _experts)):
                if name in needed[scheme] and scheme.has_kernels and uses_triton(where):
                    checks += _guarded(scheme, name, partial(kernel, scheme, where, dtype))
    card = f"{device_kind(str(where))} ({architecture(where).name})" if on_gpu else f"CPU ({platform.machine()})"
    return Diagnosis(_versions(), card, checks, notes)
