"""Finds and explains weights that are not numbers."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from schemes import Scheme
from schemes._search.encode import Guidance, encode
from schemes._search.feedback import Feedback

from .._errors import BadWeights
from .._plan.tasks import Convert
from .._source.reader import Reader, row_runs
from .._source.tensors import Matrix

NORMS = "norms"


def has_non_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return bool(tensor.view(torch.int8).max() == 127 or tensor.view(torch.uint8).max() == 255)
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32) or not tensor.numel():
        return False
    return not bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def encode_with_norms(
    scheme: Scheme, rows: Tensor, guidance: Mapping[str, Tensor], feedback: Feedback | None = None
) -> dict[str, Tensor]:
    """The scheme's tensors, and under NORMS what `squared_sums` needs."""
    sizes = torch.linalg.vector_norm(rows, dim=1)
    encoded, errors = encode(scheme, rows, Guidance(*map(guidance.get, Guidance._fields)), feedback=feedback)
    return {**encoded, NORMS: torch.stack([errors, sizes])}


def squared_sums(norms: np.ndarray, task: Convert, reader: Reader) -> tuple[float, float]:
    """From the norms of each row's error and weights, which any NaN or Inf has reached."""
    error, weights = np.einsum("ij,ij->i", norms, norms, dtype=np.float64).tolist()
    if not math.isfinite(error + weights):
        raise bad_weights(reader, task.matrix, task.scheme.name if task.scheme else "any scheme")
    return error, weights


def bad_weights(reader: Reader, matrix: Matrix, scheme_name: str = "any scheme") -> BadWeights:
    """Why arithmetic on this matrix gave no finite result."""
    largest = 0.0
    for start, stop in row_runs(matrix, 1 << 20):
        rows = reader.rows(matrix, start, stop)
        if has_non_finite(rows):
            row, column = (~rows.isfinite()).nonzero()[0].tolist()
            place = [matrix.first_row + start + row, column][:: -1 if matrix.transposed else 1]
            position = place if matrix.index is None else [matrix.index, *place]
            value = "NaN" if rows[row, column].isnan() else "Inf"
            return BadWeights(
                f"{matrix.tensor.name} holds {value} at {position}, in itself or its scale; the source is "
                "damaged, so download it again"
            )
        largest = max(largest, float(rows.abs().max()))
    return BadWeights(
        f"{matrix.tensor.name} reaches {largest:.3g}, which is too large for {scheme_name}; "
        f"pass --exclude '{matrix.name}'"
    )
