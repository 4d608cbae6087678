"""Encodes rows, and sums the error that this leaves."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from schemes import Scheme
from schemes._search.encode import Guidance, encode
from schemes._search.feedback import Feedback

from .._plan.tasks import Convert
from .._source.reader import Reader
from .checks import bad_weights

_NORMS = "norms"


def encode_with_norms(
    scheme: Scheme, rows: Tensor, guidance: Mapping[str, Tensor], feedback: Feedback | None = None
) -> dict[str, Tensor]:
    """The scheme's tensors, and one more for `take_norms`."""
    sizes = torch.linalg.vector_norm(rows, dim=1)
    encoded, errors = encode(scheme, rows, Guidance(*map(guidance.get, Guidance._fields)), feedback=feedback)
    return {**encoded, _NORMS: torch.stack([errors, sizes])}


def take_norms(results: dict[str, np.ndarray]) -> np.ndarray:
    """Removes the norms of each row's error and weights from those tensors' bytes. A copy, since buffers are reused."""
    return np.frombuffer(results.pop(_NORMS).tobytes(), np.float32).reshape(2, -1)


def squared_sums(norms: np.ndarray, task: Convert, reader: Reader) -> tuple[float, float]:
    """From the norms of each row's error and weights, which any NaN or Inf has reached."""
    error, weights = np.einsum("ij,ij->i", norms, norms, dtype=np.float64).tolist()
    if not math.isfinite(error + weights):
        raise bad_weights(reader, task.matrix, task.scheme.name if task.scheme else "any scheme")
    return error, weights
