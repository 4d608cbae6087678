"""From float rows to a scheme's tensors: the transforms, then the codec, through LDLQ if there is a Hessian."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import Backend
from .codecs.base import Hints
from .ldlq import (
    OUTPUT_BLOCK,
    BlockLDL,
    block_ldl,
    has_two_sided,
    ldlq,
    residual_mixing,
    two_sided_ldlq,
    unbiasing_gain,
)
from .scheme import INPUT_VECTOR, OUTPUT_VECTOR, Scheme
from .transforms import Transform


class Statistics(NamedTuple):
    """What is known about a matrix beyond the rows in hand."""

    importance: Tensor | None = None  # float32 [K]: the mean square of each input
    input_vector: Tensor | None = None  # [K]: the input transform's, which fused matrices share
    amax: Tensor | None = None  # the largest magnitude in the matrix and those fused with it
    # For the rows in hand, from calibration.
    correction: Tensor | None = None  # [N, K]: added to the weights before they are rounded
    output_importance: Tensor | None = None  # float32 [N]: the mean square of each output's gradient
    output_hessian: Tensor | None = None  # float32 [N / 64, 64, 64]: its diagonal blocks, damped

    def of_rows(self, start: int, stop: int) -> "Statistics":
        correction, importance = (t if t is None else t[start:stop] for t in (self.correction, self.output_importance))
        whole = self.output_hessian is not None and start % OUTPUT_BLOCK == stop % OUTPUT_BLOCK == 0
        blocks = self.output_hessian[start // OUTPUT_BLOCK : stop // OUTPUT_BLOCK] if whole else None  # type: ignore[index]
        return self._replace(correction=correction, output_importance=importance, output_hessian=blocks)


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]
    row_errors: Tensor  # float32 [N]: the norm of each row's error


def row_norms(x: Tensor) -> Tensor:
    """float32 [N], also where the squares underflow."""
    norms = torch.linalg.vector_norm(x, dim=1)
    tiny = norms < 2.0**-40
    if not x.is_cuda and not tiny.any():  # A CUDA graph cannot branch.
        return norms
    gain = torch.where(tiny, 2.0**90, 1.0)
    return torch.linalg.vector_norm(x * gain[:, None], dim=1) / gain


def _row_power(x: Tensor, run: int) -> Tensor:
    """Summed in float64, since a GPU adds a long row up in an order that depends on the number of rows."""
    return torch.linalg.vector_norm(x.view(len(x), -1, run), dim=2).double().square().sum(1).float()


def _backend_for(x: Tensor) -> Backend:
    return "gpu" if x.is_cuda else "cpu"


@cache
def _neutral_vector(transform: Transform, features: int, device: torch.device) -> Tensor:
    return transform.fit(torch.ones(features), torch.ones(features)).to(device)


def _input_vector(transform: Transform, statistics: Statistics, x: Tensor) -> Tensor:
    vector = statistics.input_vector
    return _neutral_vector(transform, x.shape[1], x.device) if vector is None else vector


def factorize(scheme: Scheme, hessian: Tensor, statistics: Statistics, unbiased: bool = False) -> BlockLDL | None:
    """What `encode` needs of the Hessian [K, K]. Apart from it, because this synchronizes with the GPU."""
    if transform := scheme.input_transform:
        hessian = transform.hessian(hessian, _input_vector(transform, statistics, hessian), _backend_for(hessian))
    codec = scheme.codec
    return block_ldl(
        hessian, codec.column_order(hessian.diagonal()), codec.tile[1], unbiasing_gain(codec) if unbiased else 1.0
    )


def vector_for_ldlq(scheme: Scheme, hessian: Tensor, column_power: Tensor) -> Tensor:
    """The input transform's vector. LDLQ makes up for the error in a loud input, so that needs less balancing."""
    transform = scheme.input_transform
    assert transform
    vector = transform.fit(hessian.diagonal(), column_power)
    if (ldl := factorize(scheme, hessian, Statistics(input_vector=vector))) is None:
        return vector
    errors = transform.inverse(residual_mixing(ldl), vector)
    # What each column still costs after LDLQ, for each unit of its error before.
    return transform.fit((errors @ hessian).mul_(errors).sum(0) / transform.error_gain(vector), column_power)


def _fitted_output_vector(scheme: Scheme, transform: Transform, x: Tensor, statistics: Statistics) -> Tensor:
    if statistics.output_importance is None:
        return transform.fit(x.new_ones(len(x)), _row_power(x, scheme.column_alignment))
    if on_inputs := scheme.input_transform:
        x = on_inputs.forward(x, _input_vector(on_inputs, statistics, x))
    return transform.fit(statistics.output_importance, _row_power(x, scheme.column_alignment))


def _rounded(
    scheme: Scheme, x: Tensor, hints: Hints, ldl: BlockLDL | None, blocks: Tensor | None, vector: Tensor | None
) -> dict[str, Tensor]:
    """`blocks` is the outputs' Hessian, and `vector` their transform's."""
    if ldl is None:
        return scheme.codec.encode(x, hints)
    transform = scheme.output_transform
    if blocks is None or not has_two_sided(scheme.codec) or (transform and OUTPUT_BLOCK % transform.size):
        return ldlq(scheme.codec, x, ldl, hints)
    if transform and vector is not None:
        blocks = transform.hessian_blocks(blocks, vector)
    return two_sided_ldlq(scheme.codec, x, ldl, blocks, hints)


def encode(
    scheme: Scheme, x: Tensor, statistics: Statistics, ldl: BlockLDL | None = None, backend: Backend | None = None
) -> Encoded:
    """Encodes contiguous float32 [N, K], and leaves the residual in `x`."""
    importance = x.new_ones(x.shape[1]) if statistics.importance is None else statistics.importance
    hints, vectors = Hints(importance, statistics.amax, {}, backend or _backend_for(x)), {}
    on_inputs, on_outputs = scheme.input_transform, scheme.output_transform
    if statistics.correction is not None:
        x += statistics.correction
    if on_outputs:
        vectors[OUTPUT_VECTOR] = _fitted_output_vector(scheme, on_outputs, x, statistics)
        on_outputs.forward_(turned := x.T.contiguous(), vectors[OUTPUT_VECTOR], hints.backend)
        x.copy_(turned.T)
    if on_inputs:
        vectors[INPUT_VECTOR] = _input_vector(on_inputs, statistics, x)
        on_inputs.forward_(x, vectors[INPUT_VECTOR], hints.backend)
        hints = on_inputs.hints(hints, vectors[INPUT_VECTOR])
    tensors = _rounded(scheme, x, hints, ldl, statistics.output_hessian, vectors.get(OUTPUT_VECTOR))
    if on_inputs:
        on_inputs.inverse_(x, vectors[INPUT_VECTOR], hints.backend)
    if on_outputs:
        on_outputs.inverse_(turned.copy_(x.T), vectors[OUTPUT_VECTOR], hints.backend)
        x.copy_(turned.T)
    if statistics.correction is not None:
        x -= statistics.correction
    return Encoded(tensors | vectors, row_norms(x))
