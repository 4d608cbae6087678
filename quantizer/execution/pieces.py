"""Takes one or more runs of rows from the source to their encoded bytes, in one pass over the device."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from quantizer.checkpoint.reader import Reader
from quantizer.planning.tasks import Convert
from quantizer.writer.shard_writer import as_bytes
from schemes.encoding import Guidance

from .encoding import NORMS, encode_with_norms, take_norms
from .graphs import Lane

_CHECKSUM = ".crc"
_WORTH_THE_GPU = 4096  # bytes
Value = TypeVar("Value")


class Piece(NamedTuple):
    task: Convert
    start: int
    stop: int
    guidance: Guidance


class Result(NamedTuple):
    tensors: dict[str, np.ndarray]  # as bytes, valid until the reader is used again
    checksums: dict[str, int]  # of those that a GPU has summed
    norms: np.ndarray


def encode_pieces(pieces: Sequence[Piece], reader: Reader, lane: Lane | None) -> list[Result]:
    reader.release()
    stored = [piece.task.matrix.stored_rows(piece.start, piece.stop) for piece in pieces]
    read = iter(reader.hosts([part for parts, _ in stored for part in parts.values()]))
    inputs: dict[str, Tensor] = {}
    for number, (piece, (parts, _)) in enumerate(zip(pieces, stored, strict=True)):
        inputs |= {f"{number} {suffix}": next(read) for suffix in parts}
        inputs |= {f"{number} {name}": value for name, value in piece.guidance._asdict().items() if value is not None}

    def work(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for number, own in enumerate(_by_piece(tensors, len(pieces))):
            (task, start, stop, _), (parts, early) = pieces[number], stored[number]
            assert task.scheme is not None
            rows = task.matrix.decode({suffix: own[suffix] for suffix in parts}, early, stop - start)
            encoded = encode_with_norms(task.scheme, rows, own)
            encoded |= _checksums(encoded) if lane else {}
            results |= {f"{number} {name}": value for name, value in encoded.items()}
            del rows  # Before the next are decoded.
        return results

    key = tuple(
        (task.matrix.encoding, task.matrix.transposed, early, stop - start, task.scheme)
        for (task, start, stop, _), (_, early) in zip(pieces, stored, strict=True)
    )
    results = lane.run(key, work, inputs, reader.arena) if lane else {n: as_bytes(t) for n, t in work(inputs).items()}
    return list(map(_result, _by_piece(results, len(pieces))))


def _checksums(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from .gpu_crc import checksum

    return {
        name + _CHECKSUM: checksum(tensor)
        for name, tensor in tensors.items()
        if name != NORMS and tensor.nbytes >= _WORTH_THE_GPU and tensor.nbytes % 4 == 0
    }


def _result(tensors: dict[str, np.ndarray]) -> Result:
    summed = [name for name in tensors if name + _CHECKSUM in tensors]
    checksums = {name: int.from_bytes(tensors.pop(name + _CHECKSUM).data, "little") for name in summed}
    return Result(tensors, checksums, take_norms(tensors))


def _by_piece(values: Mapping[str, Value], count: int) -> list[dict[str, Value]]:
    split: list[dict[str, Value]] = [{} for _ in range(count)]
    for key, value in values.items():
        number, name = key.split()
        split[int(number)][name] = value
    return split
