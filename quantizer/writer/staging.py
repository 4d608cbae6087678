"""Work happens in `OUTPUT/.partial/`. Finished files move up from there, config.json last."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from quantizer.checkpoint import Folder, Store, read_manifest
from quantizer.core import VERSION, BadWeights, QuantizeError, sync_file, write_durably
from quantizer.formats import CONFIG, MANIFEST, TUNING, digest, json_bytes

PARTIAL = ".partial"
_RUN, _COMMIT = "run.json", "commit.json"


def check_output(output: Path, source: Store) -> None:
    if output.exists() and not output.is_dir():
        raise QuantizeError(f"the output {output} is a file; choose a new folder with --output")
    if output.is_symlink() and not output.exists():
        raise QuantizeError(f"the output {output} is a broken link; remove it, or choose another --output")
    if isinstance(source, Folder):
        root, target = source.root.resolve(), Path(os.path.realpath(output))
        if root.is_relative_to(target) or target.is_relative_to(root):
            relation = "is" if root == target else "holds" if root.is_relative_to(target) else "lies inside"
            raise QuantizeError(f"the output {output} {relation} the source; choose another folder with --output")


class Staging:
    """`identity` holds what the bytes depend on, each under the words that name it to the user."""

    def __init__(self, output: Path, identity: Mapping[str, str], overwrite: bool) -> None:
        self.output, self._overwrite = output, overwrite
        self._identity = {**identity, "the version of nibblewise": VERSION}
        self._root = output / PARTIAL
        # Named after the run, so that a straggler from another run cannot write into this one.
        self.work = self._root / digest(self._identity)[:16]
        self.files, self.downloads = self.work / "files", self.work / "downloads"
        self.finished = False

    @contextmanager
    def held(self) -> Iterator["Staging"]:
        """Locks the folder. Leaving without an error removes the working files."""
        if not self._root.exists():
            self._replaced_files()
        created = not self.output.exists()
        self._root.mkdir(parents=True, exist_ok=True)
        with (self._root / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QuantizeError(
                    f"another run is writing {self.output}; wait for it, or choose another --output"
                ) from None
            try:
                self._enter()
                yield self
            except BaseException as error:
                if isinstance(error, BadWeights) or not (self._root / _RUN).exists():
                    self._discard(created)
                raise
            self._discard(False)

    def _enter(self) -> None:
        earlier = json.loads((self._root / _RUN).read_bytes()) if (self._root / _RUN).exists() else None
        if earlier is not None and (self._root / _COMMIT).exists():
            self._move_up(self._root / digest(earlier)[:16] / "files")
            self.finished = earlier == self._identity
            if self.finished:
                return
            earlier = None
        elif earlier is not None and earlier != self._identity and not self._overwrite:
            changed = [what for what, value in self._identity.items() if earlier.get(what) != value]
            raise QuantizeError(
                f"{self.output} holds an unfinished run, but {' and '.join(changed)} changed since; restore "
                "that to continue, or pass --overwrite to start again"
            )
        if earlier != self._identity:
            self._clear()
        self._replaced_files()
        self.files.mkdir(parents=True, exist_ok=True)

    def begin(self) -> None:
        """From here on, an interrupted run leaves its work for the next one."""
        write_durably(self._root / _RUN, json_bytes(self._identity))

    def _replaced_files(self) -> list[str]:
        """The earlier output that this run replaces. Refuses a folder that holds anything else."""
        present = [path for path in self.output.iterdir() if path.name != PARTIAL] if self.output.exists() else []
        if not [path for path in present if path.name != "lost+found"]:
            return []
        folder = Folder(self.output) if (self.output / MANIFEST).is_file() else None
        manifest = folder and read_manifest(folder)
        if not folder or not manifest:
            raise QuantizeError(
                f"{self.output} is not empty (it holds {present[0].name}) and is no output of nibblewise, so it "
                "is never replaced; choose another folder with --output"
            )
        if not self._overwrite:
            raise QuantizeError(f"{self.output} already holds a finished output; pass --overwrite to replace it")
        return [file for file in folder.files if file in {MANIFEST, TUNING, *manifest.shards, *manifest.files}]

    def commit(self) -> None:
        replaced = self._replaced_files()
        for file in Folder(self.files).files:
            if (self.output / file).exists() and file not in replaced:
                raise QuantizeError(f"{self.output / file} is not ours and is in the way; move it and run again")
        write_durably(self._root / _COMMIT, json_bytes(replaced))
        self._move_up(self.files)
        self.finished = True

    def _move_up(self, files: Path) -> None:
        """Can be repeated after a kill at any point."""
        if replaced := json.loads((self._root / _COMMIT).read_bytes()):
            for file in sorted(replaced, key=lambda name: name != CONFIG):
                (self.output / file).unlink(missing_ok=True)
                for parent in PurePosixPath(file).parents[:-1]:
                    with suppress(OSError):  # It still holds something.
                        (self.output / parent).rmdir()
            write_durably(self._root / _COMMIT, json_bytes([]))
        for file in sorted(Folder(files).files if files.exists() else [], key=lambda name: name == CONFIG):
            (self.output / file).parent.mkdir(parents=True, exist_ok=True)
            if file == CONFIG:
                sync_file(self.output)
            os.replace(files / file, self.output / file)
        sync_file(self.output)

    def _clear(self) -> None:
        """The bulk goes first: without it, a run whose commit is recorded still counts as finished."""
        if not (self._root / _COMMIT).exists():
            (self._root / _RUN).unlink(missing_ok=True)
        for path in self._root.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
        for name in (_RUN, _COMMIT):
            (self._root / name).unlink(missing_ok=True)

    def _discard(self, with_output: bool) -> None:
        self._clear()
        shutil.rmtree(self._root, ignore_errors=True)
        if with_output:
            with suppress(OSError):
                self.output.rmdir()
