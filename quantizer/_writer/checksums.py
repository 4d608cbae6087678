"""Joins the CRC-32s of the pieces that workers wrote into one for each tensor."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from .._crc import crc32
from .._plan.tasks import Shard

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # Polynomials are stored with x^0 in the top bit.


def _times(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


@lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """x^(8 * length), modulo the polynomial."""
    if length < 2:
        return _ONE >> 8 * length
    half = _shift(length // 2)
    return _times(_times(half, half), _shift(length % 2))


def join(first: int, second: int, second_length: int) -> int:
    """The CRC-32 of two runs of bytes, from theirs."""
    return _times(first, _shift(second_length)) ^ second if first else second


def tensor_checksums(shard: Shard, spans: Iterable[tuple[int, int, int]]) -> list[int]:
    """Also proves that every byte of the shard was written, once."""
    pending, checksums = sorted(spans, reverse=True), []
    for slot in (slot for slot in shard.slots if slot.nbytes):
        position, end, checksum = slot.offset, slot.offset + slot.nbytes, 0
        while position < end and pending and pending[-1][0] == position:
            _, length, piece = pending.pop()
            position, checksum = position + length, join(checksum, piece, length)
        if position != end:
            raise RuntimeError(f"the writes to {slot.name} do not cover it exactly")
        checksums.append(checksum)
    return checksums


def file_checksum(path: Path, offset: int = 0, length: int | None = None) -> int:
    checksum, left = 0, path.stat().st_size - offset if length is None else length
    with path.open("rb", buffering=0) as stream:
        stream.seek(offset)
        while left and (chunk := stream.read(min(left, 4 << 20))):
            checksum, left = crc32(chunk, checksum), left - len(chunk)
    return checksum
