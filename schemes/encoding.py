"""From float rows to a scheme's tensors."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .codecs.scalar import Backend, backend_for
from .codecs.scalar.codec import GroupSearch
from .codecs.scalar.scales import BlockScales
from .codecs.scalar.values import Float8
from .hadamard.reference import ROTATION
from .ldlq import Feedback, encode_with_feedback
from .scheme import Scheme


class Guidance(NamedTuple):
    """What the encoder knows about a matrix beyond the rows in hand."""

    importance: Tensor | None = None  # float32 [K]: the mean square of each input
    balance: Tensor | None = None  # float16 [K]: column factors, for rotated schemes
    peak: Tensor | None = None  # the largest magnitude in the matrix and its fused siblings


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    row_errors: Tensor  # float32 [N]: the norm of each row's error


def encode(
    scheme: Scheme, x: Tensor, guidance: Guidance, backend: Backend | None = None, feedback: Feedback | None = None
) -> Encoded:
    """Encodes contiguous float32 rows, using `x` as scratch space.

    A row's bytes do not depend on the other rows of the call, provided that block rows stay together.
    """
    if isinstance(scheme.scales, BlockScales):
        return _encode_float8(scheme.scales, x)
    backend = backend or backend_for(x.device)
    importance = x.new_ones(x.shape[1]) if guidance.importance is None else guidance.importance
    peak, extra = guidance.peak, {}
    if scheme.rotated:
        balance = extra["weight_balance"] = (
            x.new_ones(x.shape[1]).half() if guidance.balance is None else guidance.balance
        )
        factors = balance.float()
        backend.rotate(x.mul_(factors))
        # Rotation spreads each input's energy evenly over its run.
        importance = (importance / factors.square()).view(-1, ROTATION).mean(1).repeat_interleave(ROTATION)
        peak = None if peak is None else peak * factors.max() * ROTATION**0.5
    search = GroupSearch(scheme, backend, x.device)
    tensors = (
        search.encode(x, importance, peak) if feedback is None else encode_with_feedback(search, x, feedback, peak)
    )
    if scheme.rotated:
        backend.rotate(x)
        x.div_(factors)
    return Encoded(tensors | extra, torch.linalg.vector_norm(x, dim=1))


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
