"""Holds the encoders and kernels against plain torch, on the machine that is about to rely on them."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .backends import INTERPRETED, Backend
from .encoding import Statistics, encode, factorize
from .errors import WrongResult
from .int8 import LEAST_EXPERT_TOKENS
from .kernels.device import uses_triton
from .nn import QuantizedExperts, QuantizedLinear, banks_of
from .scheme import Scheme

TOKENS = (1, 16, 192)  # A GEMV, a decode batch and a prefill each have their own kernel.
MOST_ERROR = 1e-2  # relative MSE; rounding to bfloat16 gives about 1e-4
_ROWS = 128
_REMEDY = "do not trust its results, and report what `quantize doctor` prints"
_passed: set[object] = set()

Module = QuantizedLinear | QuantizedExperts
Case = tuple[str, Callable[[], float]]  # what runs, and its relative MSE


def _relative_error(found: Tensor, expected: Tensor) -> float:
    if not expected.isfinite().all():  # Then the weights are at fault.
        return 0.0
    floor = torch.finfo(found.dtype).tiny ** 2
    found, expected = found.cpu().double(), expected.cpu().double()
    error = float((found - expected).square().mean() / (expected.square().mean() + floor))
    return error if math.isfinite(error) else math.inf


def _inputs(tokens: int, columns: int, like: Tensor, dtype: torch.dtype) -> Tensor:
    draw = torch.Generator("cpu").manual_seed(tokens)
    return torch.randn(tokens, columns, generator=draw, device="cpu", dtype=torch.float32).to(like.device, dtype)


def _linear_cases(module: QuantizedLinear, dtype: torch.dtype, tokens: Sequence[int], table: bool) -> Iterator[Case]:
    weights = module.bank.decoded(0, _ROWS)

    def product(count: int) -> float:
        x = _inputs(count, weights.shape[1], weights, dtype)
        return _relative_error(module(x)[:, :_ROWS], x.float() @ weights.T)

    yield from ((f"linear, M={count}", partial(product, count)) for count in tokens)
    if table:
        ids = torch.arange(len(weights), device=weights.device)
        yield "embedding", lambda: _relative_error(module.rows(ids, dtype), weights)


def _expert_cases(module: QuantizedExperts, dtype: torch.dtype, tokens: Sequence[int], top_k: int) -> Iterator[Case]:
    """With one expert of each bank, chosen as many times as `top_k` needs."""
    experts = sorted({expert for (expert, _), (_, slot) in module.places.items() if slot == 0})[:top_k]
    choices = [number % len(experts) for number in range(top_k)]
    places = ([module.places[expert, part] for part in ("up", "down")] for expert in experts)
    matrices = [[bank.decoded(slot, bank.shape[0]) for bank, slot in own] for own in places]

    def mixture(count: int) -> float:
        x = _inputs(count, matrices[0][0].shape[1], matrices[0][0], dtype)
        ids = torch.tensor([[experts[n] for n in choices]] * count, dtype=torch.int32, device=x.device)
        outputs = [module.activation.apply(x.float() @ first.T) @ down.T for first, down in matrices]
        weights = torch.full_like(ids, 1 / top_k, dtype=torch.float32)
        return _relative_error(module(x, weights, ids), torch.stack(outputs)[choices].mean(0))

    return ((f"experts, M={count}", partial(mixture, count)) for count in tokens)


def kernel_cases(
    module: Module,
    dtype: torch.dtype,
    tokens: Sequence[int] = TOKENS,
    table: bool = False,
    top_k: int = 2,
    int8: bool = False,
) -> list[Case]:
    """Repacks a loaded module. `table` adds its use as an embedding."""
    if isinstance(module, QuantizedLinear):
        cases = list(_linear_cases(module, dtype, tokens, table))
    else:
        tokens = (*tokens, -(-LEAST_EXPERT_TOKENS * module.experts // top_k)) if int8 else tokens
        cases = list(_expert_cases(module, dtype, tokens, top_k))
    module.repack(int8)
    return cases


def repack_checked(
    module: Module,
    dtype: torch.dtype,
    tokens: Sequence[int] = TOKENS,
    table: bool = False,
    top_k: int = 2,
    int8: bool = False,
) -> None:
    """The first module of each scheme and shape runs on its own weights, so these are the kernels that will serve."""
    banks = banks_of(module)
    device = banks[0].device
    key = device, dtype, table, int8, getattr(module, "activation", None), *((b.scheme, b.shape) for b in banks)
    # The interpreter has no bfloat16 arithmetic.
    if key in _passed or not uses_triton(device) or (INTERPRETED and dtype == torch.bfloat16):
        module.repack(int8)
        return
    for name, case in kernel_cases(module, dtype, tokens, table, top_k, int8):
        if (error := case()) > MOST_ERROR:
            schemes = " and ".join(sorted({bank.scheme.name for bank in banks if bank.scheme}))
            raise WrongResult(
                f"the kernel for {schemes} ({name}) is wrong on {device}, with a relative MSE of {error:.2g}; {_REMEDY}"
            )
    _passed.add(key)


def encoder_fault(scheme: Scheme, weights: Tensor, device: torch.device, hessian: Tensor | None = None) -> str | None:
    """Encodes float32 [N, K] there and with the reference. Ties may fall otherwise, so errors count, not codes."""

    def errors(where: torch.device, backend: Backend | None) -> tuple[float, float, float]:
        ldl = None if hessian is None else factorize(scheme, hessian.to(where, copy=True), Statistics())
        tensors, reported = encode(scheme, weights.to(where, copy=True), Statistics(), ldl, backend)
        miss = scheme.decode({suffix: tensor.cpu() for suffix, tensor in tensors.items()}) - weights
        cost = miss * (miss if hessian is None else miss @ hessian)
        return float(cost.sum()), float(miss.square().sum()), float(reported.square().sum())

    (cost, real, reported), (least, _, _) = errors(device, None), errors(torch.device("cpu"), "reference")
    slack = 0.05 * 4.0 ** -min(scheme.codec.bits, 8) * float(weights.square().sum())
    if not cost <= 1.25 * least + slack:
        return f"its squared error is {cost:.3g}, and the reference's {least:.3g}"
    if not abs(reported - real) <= 0.1 * real + slack:
        return f"it reports a squared error of {reported:.3g}, and makes one of {real:.3g}"
    return None


def check_encoder(scheme: Scheme, device: torch.device, first_block: Callable[[], Tensor]) -> None:
    """Once for each scheme and device."""
    if (scheme, device) in _passed:
        return
    block = first_block().cpu()
    block = (block.double() / block.abs().max()).float().contiguous()
    if block.isfinite().all():  # Otherwise it is zeros or damaged, and shows nothing.
        if fault := encoder_fault(scheme, block, device):
            raise WrongResult(f"the {scheme.name} encoder is wrong on {device}: {fault}; {_REMEDY}")
        _passed.add((scheme, device))
