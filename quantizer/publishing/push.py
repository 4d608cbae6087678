"""Uploads a verified output. A repository without config.json is visibly unfinished, so that goes last."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from quantizer.checkpoint import Folder, read_manifest
from quantizer.checkpoint.hub import parse_reference
from quantizer.checkpoint.hub_calls import hub_call
from quantizer.core import QuantizeError, log, some
from quantizer.formats import CARD, CONFIG, MANIFEST, TUNING, Manifest, parse_json, parse_manifest
from quantizer.verification import verify_folder

_ATTRIBUTES = ".gitattributes"
_SHARDS_PER_COMMIT = 25


class _Repository:
    def __init__(self, name: str, private: bool) -> None:
        reference = parse_reference(name)
        if reference is None:
            raise QuantizeError(f"{name} is not a Hub repository name; write it as ORG/NAME")
        if get_token() is None:
            raise QuantizeError(
                f"pushing to {name} needs a token with write access; run `hf auth login` or set HF_TOKEN"
            )
        self.name, self.api = reference[0], HfApi()
        hub_call(self.name, partial(self.api.create_repo, self.name, private=private, exist_ok=True))
        # Only a write reveals write access, and announcing an upload is one that changes nothing.
        hub_call(self.name, lambda: self.api.preupload_lfs_files(self.name, [CommitOperationAdd(CONFIG, b"{}")]))
        info = hub_call(self.name, partial(self.api.model_info, self.name))
        if private and not info.private:
            raise QuantizeError(f"{self.name} exists and is public; make it private on the Hub, or drop --private")
        self.files = {file.rfilename for file in info.siblings or ()} - {_ATTRIBUTES}

    def manifest(self) -> Manifest | None:
        if MANIFEST not in self.files:
            return None
        with TemporaryDirectory() as folder:
            path = hub_call(self.name, partial(self.api.hf_hub_download, self.name, MANIFEST, local_dir=folder))
            try:
                return parse_manifest(parse_json(Path(str(path)).read_bytes(), MANIFEST))
            except QuantizeError:
                return None

    def refuse_unless_vacant(self) -> None:
        if others := self.files - {CARD, "LICENSE"}:
            raise QuantizeError(f"{self.name} holds another model ({some(others, 3)}); pass --overwrite to replace it")

    def commit(self, message: str, folder: Path, add: list[str], delete: list[str]) -> None:
        def attempt() -> None:
            # Made anew each time: the client refuses operations that it has tried to commit.
            additions = [CommitOperationAdd(file, folder / file) for file in add]
            present = set(self.api.list_repo_files(self.name)) if delete else set()
            deletions = [CommitOperationDelete(file) for file in delete if file in present]
            self.api.create_commit(self.name, [*deletions, *additions], commit_message=message)

        hub_call(self.name, attempt)


def check_destination(name: str, private: bool, overwrite: bool, command: str) -> None:
    """Before the work starts, so only the command can tell whether the repository holds this same model."""
    repository = _Repository(name, private)
    manifest = repository.manifest()
    if not overwrite and not (manifest and manifest.run.command == command):
        repository.refuse_unless_vacant()


def push_folder(folder: Path, name: str, private: bool, overwrite: bool) -> str:
    """Returns the repository's address. The Hub skips the files that an earlier attempt uploaded."""
    verification = verify_folder(folder, None, None)
    if not verification.ok:
        raise QuantizeError(f"{folder} does not verify, so nothing was pushed: {verification.problems[0]}")
    store = Folder(folder)
    if (manifest := read_manifest(store)) is None:
        raise QuantizeError(f"{folder} has no {MANIFEST}, so it is no output of nibblewise; use `hf upload`")
    repository = _Repository(name, private)
    same = (theirs := repository.manifest()) is not None and theirs.shards == manifest.shards
    if not same and not overwrite:
        repository.refuse_unless_vacant()
    ours = {MANIFEST, TUNING, *manifest.files, *manifest.shards} - {_ATTRIBUTES}
    files = [file for file in store.files if file in ours]
    if left := [file for file in store.files if file not in ours and not file.startswith(".")]:
        log.warning("not part of the model, so not pushed: %s", some(left))
    shards = list(manifest.shards)
    # The manifest goes first, so that the next attempt knows the repository for its own.
    stale = [] if same else sorted(repository.files - {MANIFEST, CARD, "LICENSE"})
    repository.commit("Start the upload", folder, [MANIFEST], stale)
    for first in range(0, len(shards), _SHARDS_PER_COMMIT):
        repository.commit("Add weights", folder, shards[first : first + _SHARDS_PER_COMMIT], [])
    repository.commit("Add the config, tokenizer and card", folder, [f for f in files if f not in shards], [])
    return f"{repository.api.endpoint}/{repository.name}"
