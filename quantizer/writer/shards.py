"""Creates the shards at their full size, or finds those of an earlier run."""

import os
import shutil
from pathlib import Path

from quantizer.core import QuantizeError, size, sync_file
from quantizer.planning import Shard

from .journal import Journal
from .staging import Staging

_SIDE_FILE_ROOM = 1 << 20


def open_shards(shards: list[Shard], staging: Staging, download_bytes: int) -> Journal:
    _check_disk(shards, staging.files, download_bytes)
    staging.begin()
    _create(shards, staging.files, staging.work / "journal")
    return Journal(staging.work / "journal", staging.files)


def _check_disk(shards: list[Shard], folder: Path, downloads: int) -> None:
    written = sum(path.stat().st_blocks * 512 for path in folder.parent.rglob("*") if path.is_file())
    needed = sum(shard.size for shard in shards) + downloads + _SIDE_FILE_ROOM - written
    if needed > (free := shutil.disk_usage(folder).free):
        raise QuantizeError(
            f"the output needs {size(needed)} more disk space, and {folder.parents[2]} has {size(free)} free; "
            "free some space or choose another --output"
        )


def _create(shards: list[Shard], folder: Path, journal: Path) -> None:
    """Makes the shards that are not there. A journal cannot vouch for those."""
    missing = [s for s in shards if not (folder / s.file).exists() or (folder / s.file).stat().st_size != s.size]
    if missing:
        journal.unlink(missing_ok=True)
    for shard in missing:
        with (folder / shard.file).open("wb") as stream:
            stream.write(shard.header)
            stream.flush()
            os.fsync(stream.fileno())
            stream.truncate(shard.size)  # Last, so that the right size implies a header.
    sync_file(folder)
