"""The least-squares correction with which a matrix makes up for the error of those before it."""

import torch
from torch import Tensor

_HELD_OUT_EVERY, _MOST_RUN = 6, 512
_RIDGE = 1.0  # of the Hessian's median diagonal
# Of the step that is best for the held-out tokens, which resemble the others more than a user's text will.
_CAUTION = 0.5
_LARGEST = 0.25  # of the weights' norm


def held_out(tokens: int, device: torch.device) -> Tensor:
    """bool [tokens]: every sixth sequence, or the end of a short sample."""
    run = max(1, min(_MOST_RUN, tokens // _HELD_OUT_EVERY))
    return torch.arange(tokens, device=device) // run % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1


class Regression:
    """Sums for predicting misses [tokens, M] from inputs [tokens, K], with those of the held-out tokens apart."""

    def __init__(self, columns: int, misses: int, device: torch.device) -> None:
        self._hessians = torch.zeros(2, columns, columns, device=device)
        self._crosses = torch.zeros(2, columns, misses, device=device)

    def add(self, inputs: Tensor, misses: Tensor, weights: Tensor, held: Tensor) -> None:
        roots = weights.sqrt()[:, None]
        for hessian, cross, own in zip(self._hessians, self._crosses, (~held, held), strict=True):
            x = inputs[own] * roots[own]
            hessian.addmm_(x.T, x)
            cross.addmm_(x.T, misses[own] * roots[own])

    def hessian(self) -> Tensor:
        return self._hessians.sum(0)

    def trial(self) -> Tensor:
        """[2]: on the held-out tokens, the others' solution times the misses, and times itself."""
        solution = _solved(self._hessians[0].clone(), self._crosses[0])
        return torch.stack([(solution * self._crosses[1]).sum(), (solution * (self._hessians[1] @ solution)).sum()])

    def solution(self, trial: Tensor) -> Tensor:
        """[M, K], shortened as far as a trial shows that it is overfitted."""
        step = (trial[0] / trial[1]).nan_to_num(0.0).clamp(0, 1) * _CAUTION
        return (_solved(self.hessian(), self._crosses.sum(0)) * step).T


def _solved(hessian: Tensor, cross: Tensor) -> Tensor:
    diagonal = hessian.diagonal()
    diagonal.add_(_RIDGE * torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()))
    lower, failed = torch.linalg.cholesky_ex(hessian)
    return torch.where(failed == 0, torch.cholesky_solve(cross, lower), 0.0).nan_to_num_(0.0, 0.0, 0.0)


def bounded(correction: Tensor, weights: Tensor) -> Tensor:
    """So that a matrix stays recognisably its source's, for `verify` and for text unlike the sample."""
    share = _LARGEST * weights.norm() / correction.norm()
    return (correction * share.nan_to_num(0.0).clamp(max=1)).contiguous()
