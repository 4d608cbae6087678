"""Fills the shards, continuing wherever an earlier run stopped."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from quantizer.checkpoint.checkpoint import Checkpoint
from quantizer.core.errors import QuantizeError
from quantizer.core.files import sync_file
from quantizer.core.messages import log, size
from quantizer.core.progress import progress_bar
from quantizer.execution.executors import Workforce
from quantizer.execution.prefetcher import Supply
from quantizer.execution.scheduler import drive
from quantizer.execution.units import Outcome, Unit
from quantizer.planning.tasks import Shard

from .journal import Journal
from .staging import Staging

Record = Callable[[list[Outcome]], None]
# Does the given units, and records each.
Executor = Callable[[Sequence[Unit], Supply, Record], None]

_SIDE_FILE_ROOM = 1 << 20


def with_workforce(workforce: Workforce, staging: Staging) -> Executor:
    def execute(units: Sequence[Unit], supply: Supply, record: Record) -> None:
        with closing(workforce.start(supply.paths, staging.files, sum(unit.weights for unit in units))) as pool:
            drive(units, pool, supply, record)

    return execute


def fill_shards(
    checkpoint: Checkpoint, shards: list[Shard], units: list[Unit], staging: Staging, execute: Executor, progress: bool
) -> list[Outcome]:
    """One outcome for each unit, in their order."""
    supply = Supply(checkpoint, staging.downloads)
    _check_disk(shards, staging.files, supply.disk_needed)
    staging.begin()
    journal_path = staging.work / "journal"
    _create(shards, staging.files, journal_path)

    def sync(outcomes: list[Outcome]) -> None:
        for file in {units[outcome.number].output_file for outcome in outcomes}:
            sync_file(staging.files / file)

    with closing(Journal(journal_path, sync)) as journal:
        left = [unit for unit in units if unit.number not in journal.outcomes]
        total = sum(unit.weights for unit in units)
        done = total - sum(unit.weights for unit in left)
        if done:
            log.info("continuing the earlier run, of which %.0f%% is done", 100 * done / total)
        with progress_bar(total=total, initial=done, unit=" weights", unit_scale=True, shown=progress) as bar:

            def record(outcomes: list[Outcome]) -> None:
                journal.record(outcomes)
                bar.update(sum(units[outcome.number].weights for outcome in outcomes))

            execute(left, supply, record)
    return [journal.outcomes[unit.number] for unit in units]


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
