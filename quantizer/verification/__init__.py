"""Checks an output, since vLLM serves one with missing tensors without a word."""

from pathlib import Path

from quantizer.checkpoint import Checkpoint, open_checkpoint, read_manifest
from quantizer.core import QuantizeError, Verification
from quantizer.core.devices import one_device
from quantizer.formats import MANIFEST, Source

from .checksums import check_files, check_shards
from .comparison import compare
from .structure import check_structure


def verify_folder(folder: Path, source: str | Path | None, device: str | None) -> Verification:
    if not folder.is_dir():
        raise QuantizeError(f"{folder} is not a folder")
    try:
        checkpoint = open_checkpoint(folder)
        manifest = read_manifest(checkpoint.store)
        problems = check_structure(checkpoint, manifest)
    except QuantizeError as error:
        return Verification(problems=(str(error),))
    notes = [f"there is no {MANIFEST}, so no checksum was checked"]
    if manifest:
        damaged, notes = check_files(checkpoint, manifest)
        problems += check_shards(checkpoint, manifest) + damaged
    if source is None or problems:
        return Verification(problems=tuple(problems), notes=tuple(notes), tensors=len(checkpoint.stored))
    pinned = manifest.run.source if manifest else Source()
    revision = pinned.revision if source == pinned.repo and not Path(source).is_dir() else None
    problems, errors = compare(checkpoint, open_checkpoint(source, revision), manifest, one_device(device))
    return Verification(
        problems=tuple(problems),
        notes=tuple(notes),
        tensors=len(checkpoint.stored),
        relative_mse=errors.relative(),
        worst=errors.worst(),
    )


def require_intact(checkpoint: Checkpoint) -> None:
    """For commands that read an output of ours: whatever its headers reveal."""
    manifest = read_manifest(checkpoint.store)
    if manifest and (problems := check_structure(checkpoint, manifest)):
        raise QuantizeError(f"{checkpoint.store.name} is damaged: {problems[0]}")
