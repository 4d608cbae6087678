"""Takes rows from the source to their encoded bytes, in one pass over the device."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantizer.checkpoint import Matrix, Reader
from quantizer.writer import as_bytes
from schemes import Scheme
from schemes.encoding import Statistics, encode, row_norms
from schemes.ldlq import BlockLDL

from .graphs import GraphStream

_NORMS = "norms"


class EncodeCall(NamedTuple):
    """Rows that are encoded as one matrix."""

    scheme: Scheme
    ranges: Sequence[tuple[Matrix, int, int]]  # each with its first row and its end
    statistics: Statistics
    ldl: BlockLDL | None = None


class EncodedRows(NamedTuple):
    tensors: dict[str, np.ndarray]  # as bytes, valid until the reader is used again
    norms: np.ndarray  # float32 [2, N]: of each row's error, and of its weights


def encode_rows(calls: Sequence[EncodeCall], reader: Reader, stream: GraphStream | None) -> list[EncodedRows]:
    """With a `stream`, as one CUDA graph."""
    reader.release()
    stored = [[matrix.stored_rows(start, stop) for matrix, start, stop in call.ranges] for call in calls]
    read = iter(reader.hosts([part for own in stored for parts, _ in own for part in parts.values()]))
    inputs: dict[Hashable, Tensor] = {}
    for n, call in enumerate(calls):
        inputs |= {(n, r, suffix): next(read) for r, (parts, _) in enumerate(stored[n]) for suffix in parts}
        named = call.statistics._asdict() | (call.ldl._asdict() if call.ldl else {})
        inputs |= {(n, name): tensor for name, tensor in named.items() if tensor is not None}

    def work(tensors: Mapping[Hashable, Tensor]) -> dict[Any, Tensor]:
        results: dict[Any, Tensor] = {}
        for n, call in enumerate(calls):
            decoded = [
                matrix.decode({suffix: tensors[n, r, suffix] for suffix in parts}, early, stop - start)
                for r, ((matrix, start, stop), (parts, early)) in enumerate(zip(call.ranges, stored[n], strict=True))
            ]
            x = torch.cat(decoded) if len(decoded) > 1 else decoded[0]
            del decoded
            sizes = row_norms(x)
            statistics = Statistics(*(tensors.get((n, name)) for name in Statistics._fields))
            ldl = BlockLDL(*(tensors[n, name] for name in BlockLDL._fields)) if call.ldl else None
            encoded, errors = encode(call.scheme, x, statistics, ldl)
            results |= {(n, name): t for name, t in {**encoded, _NORMS: torch.stack([errors, sizes])}.items()}
            del x  # Before the next is decoded.
        return results

    if stream:
        key = tuple(
            (call.scheme, matrix.encoding, matrix.transposed, early, stop - start)
            for call, own in zip(calls, stored, strict=True)
            for (matrix, start, stop), (_, early) in zip(call.ranges, own, strict=True)
        )
        results = stream.run(key, work, inputs, reader.arena)
    else:
        results = {key: as_bytes(t) for key, t in work({key: t.to(reader.device) for key, t in inputs.items()}).items()}
    by_call: list[dict[str, np.ndarray]] = [{} for _ in calls]
    for (n, name), data in results.items():
        by_call[n][name] = data
    # The norms are copied, since they outlive the buffer.
    return [EncodedRows(own, np.frombuffer(own.pop(_NORMS).tobytes(), np.float32).reshape(2, -1)) for own in by_call]


def squared_sums(norms: Sequence[np.ndarray]) -> list[tuple[float, float]]:
    """Of each entry's error and weights. Any NaN or Inf in the rows has reached these."""
    starts = list(itertools.accumulate((own.shape[1] for own in norms[:-1]), initial=0))
    # Joined as bytes and summed in one call, since each call into numpy releases the GIL.
    joined = np.frombuffer(b"".join(own[side].tobytes() for side in (0, 1) for own in norms), np.float32)
    squares = np.square(joined, dtype=np.float64).reshape(2, -1)
    return list(zip(*np.add.reduceat(squares, starts, 1).tolist(), strict=True))
