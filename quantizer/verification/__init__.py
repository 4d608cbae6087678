"""Checks an output, since vLLM serves one with missing tensors without a word."""

from pathlib import Path

from quantizer.checkpoint import IF_ON_PURPOSE, Checkpoint, open_checkpoint, read_manifest, side_files
from quantizer.core import BadWeights, QuantizeError, Verification
from quantizer.core.devices import one_device
from quantizer.formats import MANIFEST, Source

from .comparison import compare
from .files import check_files, stray_weights
from .settings import check_settings
from .structure import check_structure


def verify_folder(
    folder: Path, source: str | Path | None, device: str | None, with_strays: bool = True
) -> Verification:
    if not folder.is_dir():
        raise QuantizeError(f"{folder} is not a folder")
    try:
        checkpoint = open_checkpoint(folder)
        manifest = read_manifest(checkpoint.store)
        problems = check_structure(checkpoint, manifest)
        misfits, notes = check_settings(checkpoint, manifest)
    except QuantizeError as error:
        return Verification(problems=(str(error),))
    problems += [misfit for misfit in misfits if misfit not in problems]
    problems += stray_weights(checkpoint, manifest) if with_strays else []
    if manifest:
        damaged, changed = check_files(checkpoint, manifest, manifest.files)
        problems += checkpoint.integrity.faults({file: folder / file for file in checkpoint.shards}) + damaged
        notes += changed
    else:
        notes.append(f"there is no {MANIFEST}, so no checksum was checked")
    if source is None or problems:
        return Verification(problems=tuple(problems), notes=tuple(notes), tensors=len(checkpoint.stored))
    pinned = manifest.run.source if manifest else Source()
    revision = pinned.revision if source == pinned.repo and not Path(source).is_dir() else None
    original = open_checkpoint(source, revision)
    try:
        problems, errors = compare(checkpoint, original, manifest, one_device(device))
    except BadWeights as error:
        return Verification(problems=(f"the source {error}",), notes=tuple(notes), tensors=len(checkpoint.stored))
    return Verification(
        problems=tuple(problems),
        notes=tuple(notes),
        tensors=len(checkpoint.stored),
        relative_mse=errors.relative(),
        worst=errors.worst(),
    )


def require_intact(checkpoint: Checkpoint) -> None:
    """For commands that read an output of ours. Its shards are checked later, as each is needed."""
    if (manifest := read_manifest(checkpoint.store)) is None:
        return
    used = [file for file in side_files(checkpoint).copied if file in manifest.files]
    if problems := check_structure(checkpoint, manifest) or check_files(checkpoint, manifest, used)[0]:
        raise QuantizeError(f"{checkpoint.store.name} is damaged: {problems[0]}; {IF_ON_PURPOSE}")
