"""Joins the CRC-32s of the spans that workers wrote into one for each tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from quantizer.core import crc32, join
from quantizer.formats import ShardChecksums, pack_checksums
from quantizer.planning import Shard

from .journal import UnitResult
from .shard_writer import Span


def shard_checksums(shards: Iterable[Shard], results: Iterable[UnitResult]) -> dict[str, ShardChecksums]:
    spans: dict[str, list[Span]] = defaultdict(list)
    for result in results:
        spans[result.file] += result.spans
    return {
        shard.file: ShardChecksums(
            header=crc32(shard.header), tensors=pack_checksums(_joined(shard, spans[shard.file]))
        )
        for shard in shards
    }


def _joined(shard: Shard, spans: Iterable[Span]) -> Iterator[int]:
    """Also proves that every byte of the shard was written, once."""
    pending, position = sorted(spans, reverse=True), len(shard.header)
    for slot in (slot for slot in shard.slots if slot.nbytes):
        end, checksum = position + slot.nbytes, 0
        while position < end and pending and pending[-1][0] == position:
            _, length, own = pending.pop()
            position, checksum = position + length, join(checksum, own, length)
        if position != end:
            raise RuntimeError(f"the writes to {slot.name} do not cover it exactly")
        yield checksum
