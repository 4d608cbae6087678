"""CRC-32 and its arithmetic. It is several times faster with zlib-ng, which a server's environment need not have."""

from functools import lru_cache
from pathlib import Path

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:
    from zlib import crc32

__all__ = ["crc32", "file_checksum", "join"]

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


def file_checksum(path: Path, offset: int = 0, length: int | None = None) -> int:
    checksum, left = 0, path.stat().st_size - offset if length is None else length
    with path.open("rb", buffering=0) as stream:
        stream.seek(offset)
        while left and (chunk := stream.read(min(left, 4 << 20))):
            checksum, left = crc32(chunk, checksum), left - len(chunk)
    return checksum
