"""Error feedback, as in GPTQ: the columns not yet rounded make up for the error of those that are."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .codecs.scalar import backend_for
from .codecs.scalar.codec import GroupSearch, chosen
from .packing import pack
from .scheme import Scheme

_BLOCK = 256  # columns whose feedback from all earlier ones is gathered in one product
# Feedback moves weights after their scale was fitted, so scales around the fitted one are worth trying.
_WIDER_STEPS = (-2, 3)
_HEADROOM = 1.1


class Feedback(NamedTuple):
    """All but `order` count the columns in that order."""

    order: Tensor  # [K]: the columns as they are rounded, group by group
    between: Tensor  # [K, K]: how much of column i's residual column j takes, where i lies in an earlier group
    within: Tensor  # [K / group, group, group]: the same inside a group
    cost: Tensor  # [K]: what a column's own error then costs


def plan_feedback(scheme: Scheme, hessian: Tensor, balance: Tensor | None = None) -> Feedback | None:
    """From the inputs' second moments, by a block LDL decomposition; None if they are too ill-conditioned for it."""
    group = scheme.scales.group
    if scheme.rotated:
        factors, rotate = (
            hessian.new_ones(1) if balance is None else balance.float(),
            backend_for(hessian.device).rotate,
        )
        rotate(half := hessian / factors / factors[:, None])
        rotate(hessian := half.T.contiguous())
    order = _largest_first(hessian.diagonal(), group)
    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards].div_(hessian.diagonal().mean()))
    upper = lower.flip(0, 1)
    if failed or not bool(upper.diagonal().isfinite().all()):
        return None
    cost, count = upper.diagonal().square(), len(hessian) // group
    unit = (upper / upper.diagonal()).view(count, group, count, group)
    within = unit.diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    identity = torch.eye(group, device=hessian.device).expand_as(within)
    inverses = torch.linalg.solve_triangular(within, identity, upper=True, unitriangular=True)
    between = torch.einsum("kbi,bij->kbj", unit.flatten(0, 1), inverses).reshape(hessian.shape)
    return Feedback(order, between, within, cost)


def _largest_first(powers: Tensor, group: int) -> Tensor:
    """The earlier a column is rounded, the more others are left to make up for it. Groups stay together."""
    powers, within = powers.reshape(-1, group).sort(descending=True, stable=True)
    groups = powers[:, 0].argsort(descending=True, stable=True)
    return (within[groups] + groups[:, None] * group).flatten()


def encode_with_feedback(search: GroupSearch, x: Tensor, feedback: Feedback, peak: Tensor | None) -> dict[str, Tensor]:
    """Leaves the residual in `x`."""
    (rows, columns), group = x.shape, search.scales.group
    padded = F.pad(x[:, feedback.order], (0, 0, 0, -rows % 16))
    frame = search.frame(search.fit(padded, feedback.cost) * _HEADROOM, peak)
    steps = tuple(dict.fromkeys(search.steps + _WIDER_STEPS)) if search.targets else search.steps
    work = padded.T.contiguous()  # The residual as far as it is rounded, the weights from there on.
    scales, codes = [], []
    for block in range(0, columns, _BLOCK):
        end = min(block + _BLOCK, columns)
        shifted = torch.addmm(work[block:end], feedback.between[:block, block:end].T, work[:block])
        for first in range(block, end, group):
            own = slice(first, first + group)
            wanted = shifted[first - block : first - block + group]
            wanted.addmm_(feedback.between[block:first, own].T, work[block:first])
            proposed, candidates = search.propose(search.fit(wanted.T.contiguous(), feedback.cost[own]), frame, steps)
            work[own] -= wanted
            choice, picked = search.backend.pick_with_feedback(
                wanted, feedback.within[first // group], feedback.cost[own], search.values, candidates[..., 0]
            )
            work[own] += wanted
            scales.append(chosen(proposed[..., 0], choice))
            codes.append(picked)
    back, groups_back = feedback.order.argsort(), feedback.order[::group].argsort()
    x.copy_(work[back].T[:rows])
    tensors = {suffix: tensor[:rows] if tensor.ndim == 2 else tensor for suffix, tensor in frame.items()}
    packed = pack(torch.cat(codes)[back].T[:rows].contiguous(), search.values.bits)
    stored = torch.stack(scales).view(torch.uint8)[groups_back].view(scales[0].dtype)  # float8 cannot be indexed
    return tensors | {"weight_packed": packed, "weight_scale": stored.T[:rows].contiguous()}
