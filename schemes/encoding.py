"""From float rows to a scheme's tensors: the transforms, then the codec, through LDLQ if there is a Hessian."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import Backend
from .codecs.base import Hints
from .ldlq import BlockLDL, block_ldl, ldlq
from .scheme import INPUT_VECTOR, OUTPUT_VECTOR, Scheme
from .transforms import Transform


class Statistics(NamedTuple):
    """What is known about a matrix beyond the rows in hand."""

    importance: Tensor | None = None  # float32 [K]: the mean square of each input
    input_vector: Tensor | None = None  # [K]: the input transform's, which fused matrices share
    amax: Tensor | None = None  # the largest magnitude in the matrix and those fused with it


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


def factorize(scheme: Scheme, hessian: Tensor, statistics: Statistics) -> BlockLDL | None:
    """What `encode` needs of the Hessian [K, K]. Apart from it, because this synchronizes with the GPU."""
    if transform := scheme.input_transform:
        hessian = transform.hessian(hessian, _input_vector(transform, statistics, hessian), _backend_for(hessian))
    return block_ldl(hessian, scheme.codec.column_order(hessian.diagonal()), scheme.codec.tile[1])


def encode(
    scheme: Scheme, x: Tensor, statistics: Statistics, ldl: BlockLDL | None = None, backend: Backend | None = None
) -> Encoded:
    """Encodes contiguous float32 [N, K], and leaves the residual in `x`."""
    importance = x.new_ones(x.shape[1]) if statistics.importance is None else statistics.importance
    hints, vectors = Hints(importance, statistics.amax, {}, backend or _backend_for(x)), {}
    on_inputs, on_outputs = scheme.input_transform, scheme.output_transform
    if on_outputs:
        vectors[OUTPUT_VECTOR] = on_outputs.fit(x.new_ones(len(x)), _row_power(x, scheme.column_alignment))
        on_outputs.forward_(turned := x.T.contiguous(), vectors[OUTPUT_VECTOR], hints.backend)
        x.copy_(turned.T)
    if on_inputs:
        vectors[INPUT_VECTOR] = _input_vector(on_inputs, statistics, x)
        on_inputs.forward_(x, vectors[INPUT_VECTOR], hints.backend)
        hints = on_inputs.hints(hints, vectors[INPUT_VECTOR])
    tensors = scheme.codec.encode(x, hints) if ldl is None else ldlq(scheme.codec, x, ldl, hints)
    if on_inputs:
        on_inputs.inverse_(x, vectors[INPUT_VECTOR], hints.backend)
    if on_outputs:
        on_outputs.inverse_(turned.copy_(x.T), vectors[OUTPUT_VECTOR], hints.backend)
        x.copy_(turned.T)
    return Encoded(tensors | vectors, row_norms(x))
