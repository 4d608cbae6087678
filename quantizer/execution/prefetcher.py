"""Has each source shard on disk while it is needed. Of a Hub model, only a few are there at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from quantizer.checkpoint import Checkpoint
from quantizer.checkpoint.hub import HubStore
from quantizer.core import BadWeights

from .units import Unit

AHEAD = 2


class Prefetcher:
    def __init__(self, checkpoint: Checkpoint, folder: Path) -> None:
        self._store, self._folder, self._integrity = checkpoint.store, folder, checkpoint.integrity
        store, shards = checkpoint.store, checkpoint.shards
        self.remote = {file for file in shards if isinstance(store, HubStore) and not store.cached(file)}
        self.paths = {file: folder / file if file in self.remote else store.path(file) for file in shards}
        ends = {tensor.file: tensor.offset + tensor.nbytes for tensor in checkpoint.stored.values()}
        self._sizes = sorted((ends[file] for file in self.remote), reverse=True)
        self._uses: Counter[str] = Counter()
        self._downloads: dict[str, Future[Path]] = {}

    @property
    def disk_needed(self) -> int:
        """The shard in use, the one before it that is being finished, and those fetched ahead."""
        return sum(self._sizes[: AHEAD + 2])

    @contextmanager
    def running(self) -> Iterator[None]:
        """After bad weights the folder is deleted, so no download may still write to it."""
        try:
            yield
        except BadWeights:
            wait(self._downloads.values())
            raise

    def expect(self, batches: Iterable[list[Unit]]) -> None:
        if not self._downloads:
            # The Hub client never continues what a killed run left, so each attempt would take more disk.
            for partial in self._folder.rglob("*.incomplete"):
                partial.unlink()
        if self.remote:
            self._uses.update(file for batch in batches for file in self._files(batch))

    def _files(self, batch: list[Unit]) -> list[str]:
        return sorted({file for unit in batch for file in unit.files} & self.remote) if self.remote else []

    def has_room(self, batch: list[Unit]) -> bool:
        """Whether its shards fit in `disk_needed`, beside those that slower batches still hold."""
        new = set(self._files(batch)) - self._downloads.keys()
        return not new or len(self._downloads) + len(new) <= AHEAD + 2

    def request(self, batch: list[Unit]) -> list[Future[Path]]:
        """The downloads that the batch waits for."""
        needed = self._files(batch)
        new = [file for file in needed if file not in self._downloads]
        if new:
            ahead = [file for file in self._uses if file not in self._downloads and file not in new]
            idle = sum(file not in needed for file in self._downloads)
            for file in new + ahead[: max(0, AHEAD - idle)]:
                self._start(file)
        return [self._downloads[file] for file in needed]

    def _start(self, file: str) -> None:
        done = self._downloads[file] = Future()

        def download() -> None:
            assert isinstance(self._store, HubStore)
            try:
                done.set_result(self._store.download(file, self._folder))
            except BaseException as error:
                done.set_exception(error)

        # A daemon, so that Ctrl-C need not wait for a shard.
        Thread(target=download, daemon=True).start()

    def check(self, batch: list[Unit]) -> None:
        """If the source is an output of ours, checks each shard just before its first use, which finds it cached."""
        if self._integrity.pending:
            self._integrity.require({file: self.paths[file] for unit in batch for file in unit.files})

    def finish(self, batch: list[Unit]) -> None:
        for file in self._files(batch):
            self._uses[file] -= 1
            if not self._uses[file]:
                del self._uses[file], self._downloads[file]
                self.paths[file].unlink()
                if ahead := next((file for file in self._uses if file not in self._downloads), None):
                    self._start(ahead)
