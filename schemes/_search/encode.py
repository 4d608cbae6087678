"""From float rows to a scheme's tensors."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._packing import pack
from .._rotation import ROTATION
from .._scales import BlockScales
from .._scheme import Scheme
from .._values import Float8
from . import Backend, backend_for

IMPORTANCE_FLOOR = 0.01


class Guidance(NamedTuple):
    """What the encoder knows about a matrix beyond the rows in hand."""

    importance: Tensor | None = None  # float32 [K]: the mean square of each input
    balance: Tensor | None = None  # float16 [K]: column factors, for rotated schemes
    peak: float | None = None  # the largest magnitude in the matrix and its fused siblings


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    row_errors: Tensor  # float32 [N]: the norm of each row's error


def encode(scheme: Scheme, x: Tensor, guidance: Guidance, backend: Backend | None = None) -> Encoded:
    """Encodes contiguous float32 rows, using `x` as scratch space.

    A row's bytes do not depend on the other rows of the call, provided that block rows stay together.
    """
    if isinstance(scheme.scales, BlockScales):
        return _encode_float8(scheme.scales, x)
    backend = backend or backend_for(x.device)
    importance = x.new_ones(x.shape[1]) if guidance.importance is None else guidance.importance
    if not scheme.rotated:
        tensors = _encode_groups(scheme, x, importance, guidance.peak, backend)
    else:
        balance = x.new_ones(x.shape[1]).half() if guidance.balance is None else guidance.balance
        factors = balance.float()
        backend.rotate(x.mul_(factors))
        # Rotation spreads each input's energy evenly over its run.
        spread = (importance / factors.square()).view(-1, ROTATION).mean(1).repeat_interleave(ROTATION)
        peak = guidance.peak and guidance.peak * float(factors.max()) * ROTATION**0.5
        tensors = _encode_groups(scheme, x, spread, peak, backend) | {"weight_balance": balance}
        backend.rotate(x)
        x.div_(factors)
    return Encoded(tensors, torch.linalg.vector_norm(x, dim=1))


def _encode_groups(
    scheme: Scheme, x: Tensor, importance: Tensor, peak: float | None, backend: Backend
) -> dict[str, Tensor]:
    values, scales = scheme.values, scheme.scales
    assert not isinstance(values, Float8) and not isinstance(scales, BlockScales)
    low, high = values._range
    end = low if scales._signed and -low > high else high
    targets = tuple(t * (high if t > 0 else -low) for t in scheme.search.targets)
    ideal = backend.fit(x, importance, values, scales.group, targets)
    if not targets:
        ideal /= end
    if peak is None and needs_peak(scheme):
        peak = float(ideal.abs().max()) * abs(end)
    tensors = scales._propose(ideal, _steps(scheme.search.steps, x.device), (peak or 0.0) / abs(end))
    choice, codes = backend.pick(x, importance, values, scales._decode(tensors))
    proposed = tensors["weight_scale"]
    if len(proposed) > 1:
        # float8 has no gather, so go through integers of the same width.
        as_integers = proposed.view(torch.int8 if proposed.itemsize == 1 else torch.int16)
        proposed = as_integers.gather(0, choice[None].long()).view(proposed.dtype)
    return tensors | {"weight_packed": pack(codes, values.bits), "weight_scale": proposed[0]}


@cache
def _steps(steps: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(steps, dtype=torch.int32, device=device).view(-1, 1, 1)


def needs_peak(scheme: Scheme) -> bool:
    """Whether rows encoded apart must be told their matrix's peak."""
    return "weight_global_scale" in scheme.scales._tensors(1, 1)


def _encode_float8(scales: BlockScales, x: Tensor) -> Encoded:
    rows, columns = x.shape
    group, top = scales.group or columns, Float8._range[1]
    if rows % scales.rows or columns % group:
        x = F.pad(x, (0, -columns % group, 0, -rows % scales.rows))
    blocks = x.view(-1, scales.rows, x.shape[1] // group, group)
    peak = blocks.abs().amax(3, keepdim=True).amax(1, keepdim=True)
    scale = torch.where(peak > 0, (peak / top).clamp_(min=torch.finfo(torch.float32).tiny), 1.0)
    stored = (blocks / scale).clamp_(-top, top).to(torch.float8_e4m3fn)
    blocks -= Float8()._decode(stored).mul_(scale)
    tensors = {"weight": stored.view(x.shape)[:rows, :columns], "weight_scale": scale[:, 0, :, 0]}
    return Encoded(tensors, torch.linalg.vector_norm(x[:rows], dim=1))


def floored(power: Tensor) -> Tensor:
    """Mean squares scaled to a mean of 1, with a floor: no column may be given up on the word of an estimate."""
    scaled = power / power.max().clamp(min=torch.finfo(torch.float32).tiny)
    typical = torch.maximum(scaled.median(), scaled.mean() * 1e-4).clamp(min=1e-20)
    lifted = scaled.clamp(min=typical * IMPORTANCE_FLOOR)
    return lifted / lifted.mean()


def balance_for(importance: Tensor, column_power: Tensor) -> Tensor:
    """The factors that minimise output error once rotation has spread the error evenly."""
    factors = (floored(importance) / floored(column_power)) ** 0.25
    # Never below 1, so that dividing an activation by one cannot overflow float16.
    return (factors / factors.min()).clamp_(max=256).half()
