"""LDLQ (Chee et al., 2023), which equals GPTQ: the columns not yet rounded make up for the error of those that are."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .codecs.base import Codec, Hints

_LAZY_COLUMNS = 256  # that take the residuals of all earlier ones in one GEMM
_SIMD_ROWS = 16
_DISTORTION = 1.2  # a good codec's MSE on Gaussian weights, over the rate-distortion bound
# Two-sided LDLQ knows the outputs' Hessian in blocks of so many rows, and rounds so many of each block at a time.
OUTPUT_BLOCK, _OUTPUT_STEP = 64, 16


class BlockLDL(NamedTuple):
    """A Hessian's block LDL decomposition. All but `order` count the columns in that order."""

    order: Tensor  # int64 [K]: the columns as they are rounded; a block's stay together
    between: Tensor  # [K, K]: how much of column i's residual column j takes, where i lies in an earlier block
    within: Tensor  # [K / B, B, B]: the same inside each block
    cost: Tensor  # [K]: D, the weight of each column's own squared error
    gain: Tensor  # []: what each block is multiplied by before it is rounded


def block_ldl(hessian: Tensor, order: Tensor, block_size: int, gain: float = 1.0) -> BlockLDL | None:
    """None if the Hessian [K, K] is too ill-conditioned."""
    backwards = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[backwards[:, None], backwards].div_(hessian.diagonal().mean()))
    upper = lower.flip(0, 1)
    if failed or not bool(upper.diagonal().isfinite().all()):
        return None
    cost, count = upper.diagonal().square(), len(hessian) // block_size
    unit = (upper / upper.diagonal()).view(count, block_size, count, block_size)
    within = unit.diagonal(dim1=0, dim2=2).permute(2, 0, 1).contiguous()
    identity = torch.eye(block_size, device=hessian.device).expand_as(within)
    inverses = torch.linalg.solve_triangular(within, identity, upper=True, unitriangular=True)
    between = torch.einsum("kbi,bij->kbj", unit.flatten(0, 1), inverses).reshape(hessian.shape)
    return BlockLDL(order, between, within, cost, cost.new_tensor(gain))


def unbiasing_gain(codec: Codec) -> float:
    """Rounding to the nearest shrinks weights by its relative MSE, and unlike noise that adds up over the layers."""
    return 1 / (1 - _DISTORTION * 4.0**-codec.bits)


def ldlq(codec: Codec, x: Tensor, ldl: BlockLDL, hints: Hints) -> dict[str, Tensor]:
    """Encodes float32 [N, K], and leaves the residual in `x`."""
    (rows, columns), (height, width) = x.shape, codec.tile
    padded = F.pad(x[:, ldl.order], (0, 0, 0, -rows % math.lcm(_SIMD_ROWS, height)))
    # [K, N]: the residual as far as it is rounded, the weights from there on
    work = padded.T.clone(memory_format=torch.contiguous_format)
    quantizer = codec.block_quantizer(padded.mul_(ldl.gain), hints._replace(importance=ldl.cost))
    step = max(1, _LAZY_COLUMNS // width) * width
    for start in range(0, columns, step):
        stop = min(start + step, columns)
        corrected = torch.addmm(work[start:stop], ldl.between[:start, start:stop].T, work[:start])
        for first in range(start, stop, width):
            own, block = slice(first, first + width), corrected[first - start : first - start + width]
            block.addmm_(ldl.between[start:first, own].T, work[start:first])
            work[own] -= block.mul_(ldl.gain)
            quantizer.round(block, ldl.within[first // width], ldl.cost[own])
            work[own] += block
    x.copy_(work[ldl.order.argsort()].T[:rows])
    tensors = quantizer.tensors(ldl.order)
    return {suffix: tensors[suffix][: spec.shape[0]] for suffix, spec in codec.tensors(rows, columns).items()}


def has_two_sided(codec: Codec) -> bool:
    return _OUTPUT_STEP % codec.tile[0] == 0


def two_sided_ldlq(codec: Codec, x: Tensor, ldl: BlockLDL, output_hessian: Tensor, hints: Hints) -> dict[str, Tensor]:
    """Later rows make up for earlier ones too (YAQA: Tseng et al., 2025). The outputs' Hessian is [N / 64, 64, 64]."""
    inverse, blocks, parts = output_hessian.double().inverse(), x.view(-1, OUTPUT_BLOCK, x.shape[1]), []
    for first in range(0, OUTPUT_BLOCK, _OUTPUT_STEP):
        own = slice(first, first + _OUTPUT_STEP)
        feedback = torch.linalg.solve(inverse[:, :first, :first], inverse[:, :first, own]).float()
        best_residual = feedback.mT @ blocks[:, :first]
        rows = (blocks[:, own] - best_residual).flatten(0, 1)
        parts.append(ldlq(codec, rows, ldl, hints))
        blocks[:, own] = rows.view_as(best_residual) + best_residual

    def interleaved(suffix: str) -> Tensor:
        return torch.stack([part[suffix].unflatten(0, (len(blocks), -1)) for part in parts], 1).flatten(0, 2)

    specs = codec.tensors(*x.shape)
    return {suffix: interleaved(suffix) if spec.row_span else parts[0][suffix] for suffix, spec in specs.items()}


def residual_mixing(ldl: BlockLDL) -> Tensor:
    """[K, K]: how much of each rounding's own error ends up in each column."""
    identity = torch.eye(len(ldl.order), device=ldl.order.device)
    return torch.linalg.solve_triangular(ldl.between, identity, upper=True, unitriangular=True)[:, ldl.order.argsort()]
