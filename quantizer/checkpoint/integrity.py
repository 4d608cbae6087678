"""Checks the shards of one of our outputs against its manifest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from quantizer.core import BadWeights, file_checksum, some
from quantizer.core.devices import cpu_count
from quantizer.formats import MANIFEST, Manifest, unpack_checksums

from .header import Stored

IF_ON_PURPOSE = f"if it was changed on purpose, delete {MANIFEST}"


class Integrity:
    """Reads each shard once. Without a manifest there is nothing to check."""

    def __init__(self, name: str, manifest: Manifest | None, stored: Iterable[Stored]) -> None:
        self._name, self._recorded = name, manifest.shards if manifest else {}
        self._unchecked: dict[str, list[Stored]] = defaultdict(list)
        for tensor in stored if manifest else ():
            self._unchecked[tensor.file].append(tensor)

    @property
    def pending(self) -> bool:
        return bool(self._unchecked)

    def faults(self, paths: Mapping[str, Path]) -> list[str]:
        if not (files := [file for file in paths if file in self._unchecked]):
            return []
        with ThreadPoolExecutor(min(8, cpu_count())) as pool:
            return list(filter(None, pool.map(self._fault, files, map(paths.__getitem__, files))))

    def require(self, paths: Mapping[str, Path]) -> None:
        if faults := self.faults(paths):
            raise BadWeights(f"{self._name} is damaged: {faults[0]}; {IF_ON_PURPOSE}")

    def _fault(self, file: str, path: Path) -> str | None:
        tensors, recorded = self._unchecked[file], self._recorded.get(file)
        if recorded is None:
            return f"{file} is not one of the shards that were written; remove it"
        if file_checksum(path, 0, tensors[0].offset) != recorded.header:
            return f"the header of {file} fails its checksum; download or copy the file again"
        # Empty tensors have no place in the file's order, and no bytes to check.
        tensors, sums = [tensor for tensor in tensors if tensor.nbytes], unpack_checksums(recorded.tensors)
        pairs = zip(tensors, sums, strict=False)
        bad = [tensor.name for tensor, crc in pairs if file_checksum(path, tensor.offset, tensor.nbytes) != crc]
        if bad or len(sums) != len(tensors):
            return f"{file} fails its checksum in {some(bad) or 'its length'}; download or copy the file again"
        del self._unchecked[file]
        return None
