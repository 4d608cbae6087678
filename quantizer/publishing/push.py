"""Uploads a verified output. A repository without config.json is visibly unfinished, so that goes last."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.lfs import UploadInfo, post_lfs_batch_info

from quantizer.checkpoint import Folder, Store, read_manifest
from quantizer.checkpoint.hub import parse_reference
from quantizer.checkpoint.hub_calls import OverQuota, ask, hub_call
from quantizer.core import QuantizeError, log, some, write_durably
from quantizer.formats import CARD, CONFIG, MANIFEST, TUNING, Manifest, Source, parse_json, parse_manifest
from quantizer.verification import verify_folder

from .card import front_matter, with_repository

_ATTRIBUTES, _IGNORE = ".gitattributes", ".gitignore"
_SHARDS_PER_COMMIT = 25


class _Repository:
    def __init__(self, name: str, private: bool) -> None:
        reference = parse_reference(name)
        if reference is None:
            raise QuantizeError(f"{name} is not a Hub repository name; write it as ORG/NAME")
        if reference[1] not in (None, "main"):
            raise QuantizeError(f"{name} names a revision, but a push goes to the main branch; write {reference[0]}")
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

    def check_card(self, card: str) -> None:
        asked = {"content": card, "repoType": "model"}
        hub_call(self.name, partial(ask, "POST", f"{self.api.endpoint}/api/validate-yaml", asked))

    def check_quota(self, sizes: Mapping[str, int], same: bool) -> None:
        """Announces the shards that the Hub lacks, without sending any. Their hashes are not known yet."""
        absent = [size for file, size in sizes.items() if not (same and file in self.files)]
        new = [UploadInfo(sha256=os.urandom(32), size=size, sample=b"") for size in absent]
        if not new:
            return
        questions: list[Callable[[], object]] = [partial(post_lfs_batch_info, new, None, "model", self.name)]
        if not constants.HF_HUB_DISABLE_XET:
            questions.append(partial(ask, "GET", f"{self.api.endpoint}/api/models/{self.name}/xet-write-token/main"))
        for question in questions:
            try:
                hub_call(self.name, question)
            except OverQuota:
                raise
            except QuantizeError:
                pass  # A server may have only one of the two protocols, and the upload reports any other fault.

    def commit(self, message: str, folder: Path, add: list[str], delete: list[str]) -> None:
        def attempt() -> None:
            # Made anew each time: the client refuses operations that it has tried to commit.
            additions = [CommitOperationAdd(file, folder / file) for file in add]
            present = set(self.api.list_repo_files(self.name)) if delete else set()
            deletions = [CommitOperationDelete(file) for file in delete if file in present]
            self.api.create_commit(self.name, [*deletions, *additions], commit_message=message)

        hub_call(self.name, attempt)
        # The client leaves out, without a word, whatever a .gitignore matches.
        if ignored := set(add) - set(hub_call(self.name, partial(self.api.list_repo_files, self.name))):
            raise QuantizeError(
                f"the Hub did not take {some(ignored)}; delete the .gitignore in {self.name}, then run the same "
                "command again"
            )


def check_destination(
    name: str, private: bool, overwrite: bool, command: str, source: Store, shard_sizes: Mapping[str, int]
) -> None:
    """Before the work starts, so only the command can tell whether the repository holds this same model."""
    repository = _Repository(name, private)
    manifest = repository.manifest()
    same = manifest is not None and manifest.run.command == command
    if not same and not overwrite:
        repository.refuse_unless_vacant()
    source_card = source.path(CARD).read_bytes() if CARD in source.files else None
    repository.check_card(front_matter(Source(name=source.name, repo=source.repo, revision=None), source_card))
    repository.check_quota(shard_sizes, same)


def push_folder(folder: Path, name: str, private: bool, overwrite: bool) -> str:
    """Returns the repository's address. The Hub skips the files that an earlier attempt uploaded."""
    verification = verify_folder(folder, None, None, with_strays=False)  # Those are not pushed.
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
    if CARD in files:
        card = store.path(CARD).read_bytes()
        if (named := with_repository(card, repository.name)) != card and os.access(folder, os.W_OK):
            write_durably(folder / CARD, named)
        try:
            repository.check_card(store.path(CARD).read_bytes().decode())
        except UnicodeDecodeError as error:
            raise QuantizeError(f"{folder / CARD} is not UTF-8, which the Hub needs; save it as UTF-8") from error
    repository.check_quota({file: store.path(file).stat().st_size for file in shards}, same)
    stale = [] if same else sorted(repository.files - {MANIFEST, CARD, "LICENSE"})
    # The manifest lets the next attempt know the repository for its own. The card and one shard go early, because
    # the Hub has its last word on them only at a commit.
    first = [file for file in files if file in (MANIFEST, CARD)]
    repository.commit("Start the upload", folder, first, stale)
    for start, end in pairwise([0, *range(1, len(shards), _SHARDS_PER_COMMIT), len(shards)]):
        repository.commit("Add weights", folder, shards[start:end], [])
    rest = [file for file in files if file not in (*shards, *first, _IGNORE)]
    repository.commit("Add the config and tokenizer", folder, rest, [])
    if _IGNORE in files:  # Any earlier, and it would hide the files that it matches.
        repository.commit(f"Add the source's {_IGNORE}", folder, [_IGNORE], [])
    return f"{repository.api.endpoint}/{repository.name}"
