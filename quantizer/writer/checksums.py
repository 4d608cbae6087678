"""Joins the CRC-32s of the pieces that workers wrote into one for each tensor."""

from collections.abc import Iterable
from pathlib import Path

from quantizer.core.crc import crc32, join
from quantizer.planning.tasks import Shard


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
