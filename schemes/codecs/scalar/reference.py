"""The search in plain torch: the specification that the fast versions are tested against."""

import torch
from torch import Tensor

from .values import Integers, Table

# Smaller scales count as zero, because their reciprocal overflows.
SMALLEST_SCALE = 2.0**-126
# While it compares targets, the search rounds a weight to this many steps of its group's extreme. The CPU can
# then look up every target's value at once.
BINS = 256


def _reciprocal(scale: Tensor) -> Tensor:
    return torch.where(scale.abs() >= SMALLEST_SCALE, 1 / scale, 0.0)


def nearest(v: Tensor, values: Table | Integers) -> tuple[Tensor, Tensor]:
    """The nearest values and their codes."""
    if isinstance(values, Integers):
        low, high = values.range
        level = (v + 0.5).floor().clamp(low, high)
        return level, (level - low).to(torch.uint8)
    index = torch.bucketize(v, v.new_tensor(values.borders))
    return v.new_tensor(values.levels)[index], v.new_tensor(values.codes, dtype=torch.uint8)[index]


def fit(x: Tensor, importance: Tensor, values: Table | Integers, group: int, targets: tuple[float, ...]) -> Tensor:
    """Each group's best least-squares scale [N, K / group] for `x` [N, K]; with no targets, its signed extreme."""
    groups, weight = x.unflatten(1, (-1, group)), importance.view(-1, group)
    high, low = groups.amax(-1), groups.amin(-1)
    extreme = torch.where(high >= -low, high, low)
    unit = groups * _reciprocal(extreme)[..., None]
    best, best_score = torch.ones_like(extreme), torch.full_like(extreme, -1.0)
    binned = (unit * BINS + 0.5).floor() / BINS
    for target in targets:
        level, _ = nearest(binned * target, values)
        cross, energy = (weight * level * unit).sum(-1), (weight * level * level).sum(-1)
        scale = cross / energy.clamp(min=1e-30)
        better = scale * cross > best_score
        best, best_score = torch.where(better, scale, best), torch.where(better, scale * cross, best_score)
    return best * extreme


def pick(x: Tensor, importance: Tensor, values: Table | Integers, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The index of the best of the scales [C, N, K / group], and the codes [N, K]. Leaves the residual in `x`."""
    groups = x.unflatten(1, (candidates.shape[2], -1))

    def rounded(scale: Tensor) -> tuple[Tensor, Tensor]:
        level, codes = nearest(groups * _reciprocal(scale)[..., None], values)
        return groups - level * scale[..., None], codes

    weight = importance.view(groups.shape[1:])
    choice = torch.stack([(weight * rounded(scale)[0].square()).sum(-1) for scale in candidates]).argmin(0)
    residual, codes = rounded(candidates.gather(0, choice[None])[0])
    groups.copy_(residual)
    return choice.to(torch.uint8), codes.flatten(1)


def pick_with_ldlq(
    x: Tensor, within: Tensor, cost: Tensor, values: Table | Integers, candidates: Tensor
) -> tuple[Tensor, Tensor]:
    """`pick` for one transposed group [group, N], with N a multiple of 16 and the scales [C, N].

    Column j is rounded after each earlier column i has added its residual times `within[i, j]`.
    """
    residuals, codes = x.new_zeros(len(x), *candidates.shape), x.new_zeros(len(x), *candidates.shape, dtype=torch.uint8)
    errors = torch.zeros_like(candidates)
    for j in range(len(x)):
        wanted = x[j] + (within[:j, j, None, None] * residuals[:j]).sum(0)
        level, codes[j] = nearest(wanted * _reciprocal(candidates), values)
        errors += cost[j] * (wanted - level * candidates).square()
        residuals[j] = x[j] - level * candidates
    choice = errors.argmin(0)
    index = choice.expand(len(x), 1, -1)
    x.copy_(residuals.gather(1, index)[:, 0])
    return choice.to(torch.uint8), codes.gather(1, index)[:, 0]
