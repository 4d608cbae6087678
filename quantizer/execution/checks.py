"""Finds and explains weights that are not numbers, and an encoder that is wrong."""

import math
import threading

import torch
from torch import Tensor

from quantizer.checkpoint import Matrix, Reader, row_runs
from quantizer.core import BadWeights, user_errors
from schemes import Scheme
from schemes.checks import check_encoder
from schemes.codecs.fp8 import holds_nan

_checking = threading.Lock()


def check_first_block(reader: Reader, matrix: Matrix, scheme: Scheme) -> None:
    def block() -> Tensor:
        rows, columns = math.lcm(16, scheme.row_alignment), math.lcm(128, scheme.column_alignment)
        return reader.rows(matrix, 0, min(rows, matrix.rows))[:, :columns]

    with _checking, user_errors():
        check_encoder(scheme, reader.device, block)


def has_non_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return holds_nan(tensor)
    if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32) or not tensor.numel():
        return False
    return not bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def bad_weights(reader: Reader, matrix: Matrix, scheme_name: str = "any scheme") -> BadWeights:
    """Why arithmetic on this matrix gave no finite result."""
    largest = 0.0
    for start, stop in row_runs(matrix, 1 << 20):
        rows = reader.rows(matrix, start, stop)
        if has_non_finite(rows):
            row, column = (~rows.isfinite()).nonzero()[0].tolist()
            place = [matrix.first_row + start + row, column][:: -1 if matrix.transposed else 1]
            position = place if matrix.expert is None else [matrix.expert, *place]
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
