"""Encodes rows, and sums the error that this leaves."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from quantizer.checkpoint.reader import Reader
from quantizer.planning.tasks import Convert
from schemes import Scheme
from schemes.encoding import Guidance, encode
from schemes.ldlq import Feedback

from .checks import bad_weights

NORMS = "norms"


def encode_with_norms(
    scheme: Scheme, rows: Tensor, guidance: Mapping[str, Tensor], feedback: Feedback | None = None
) -> dict[str, Tensor]:
    """The scheme's tensors, and one more for `take_norms`."""
    sizes = torch.linalg.vector_norm(rows, dim=1)
    encoded, errors = encode(scheme, rows, Guidance(*map(guidance.get, Guidance._fields)), feedback=feedback)
    return {**encoded, NORMS: torch.stack([errors, sizes])}


def take_norms(results: dict[str, np.ndarray]) -> np.ndarray:
    """Removes the norms of each row's error and weights from those tensors' bytes. A copy, since buffers are reused."""
    return np.frombuffer(results.pop(NORMS).tobytes(), np.float32).reshape(2, -1)


def squared_sums(norms: Sequence[np.ndarray], tasks: Sequence[Convert], reader: Reader) -> list[tuple[float, float]]:
    """Of each task's error and weights, from the norms of its rows, which any NaN or Inf has reached."""
    starts = list(itertools.accumulate((own.shape[1] for own in norms[:-1]), initial=0))
    # Joined as bytes and summed in one call, since each call into numpy hands Python's lock to another thread.
    joined = np.frombuffer(b"".join(own[side].tobytes() for side in (0, 1) for own in norms), np.float32)
    squares = np.square(joined, dtype=np.float64).reshape(2, -1)
    sums = list(zip(*np.add.reduceat(squares, starts, 1).tolist(), strict=True))
    for task, (error, weights) in zip(tasks, sums, strict=True):
        if not math.isfinite(error + weights):
            raise bad_weights(reader, task.matrix, task.scheme.name if task.scheme else "any scheme")
    return sums
