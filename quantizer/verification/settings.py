"""Whether config.json still describes the weights."""

from collections.abc import Iterator

from model_registry import defining_settings, is_tied
from quantizer.checkpoint import Checkpoint
from quantizer.core import file_checksum
from quantizer.formats import CONFIG, Manifest
from quantizer.model import Reading, find_misfits, read_tensors


def edited_settings(checkpoint: Checkpoint, manifest: Manifest) -> Iterator[str]:
    layers, now, written = checkpoint.sizes.layers, defining_settings(checkpoint.config), manifest.settings or {}
    if "layers" in manifest.run.model_fields_set and layers != manifest.run.layers:
        yield f"config.json announces {layers} layers, and was written with {manifest.run.layers}"
        return
    # Saving a config through transformers renames some settings, and drops some that are off.
    renamed = [value for key, value in now.items() if key not in written]
    if edited := [
        k for k, value in written.items() if now.get(k) != value and (k in now or value not in [0, *renamed])
    ]:
        yield from (f"config.json gives {k} as {now.get(k)!r}, and was written with {written[k]!r}" for k in edited)
    elif _was_edited(checkpoint, manifest):
        yield from (misfit.message for misfit in find_misfits(read_tensors(checkpoint)) if misfit.suspect)


def check_settings(checkpoint: Checkpoint, manifest: Manifest | None) -> tuple[list[str], list[str]]:
    """Problems, and notes for what may be as the source had it."""
    misfits = find_misfits(reading := read_tensors(checkpoint))
    described = manifest is not None and "family" in manifest.run.options
    problems = [m.message for m in misfits if (m.fatal and not described) or (m.suspect and manifest is None)]
    notes = [m.message for m in misfits if m.message not in problems]
    if is_tied(checkpoint.sizes) and _has_its_own_head(reading):
        (problems if manifest is None or _was_edited(checkpoint, manifest) else notes).append(
            "tie_word_embeddings in config.json makes a server ignore the head, which differs from the embedding"
        )
    return problems, notes


def _was_edited(checkpoint: Checkpoint, manifest: Manifest) -> bool:
    if manifest.settings is None:  # Version 1 cannot tell one edit from another.
        return file_checksum(checkpoint.store.path(CONFIG)) != manifest.files.get(CONFIG)
    return defining_settings(checkpoint.config) != manifest.settings


def _has_its_own_head(reading: Reading) -> bool:
    checkpoint = reading.checkpoint
    tables = [checkpoint.tensors[name] for name, t in reading.targets.items() if t.role in ("embedding", "head")]
    if len(tables) != 2 or len({(t.shape, t.encoding) for t in tables}) > 1 or not tables[0].is_plain:
        return False
    stored = [table.parts["weight"] for table in tables]
    return len({file_checksum(checkpoint.store.path(s.file), s.offset, s.nbytes) for s in stored}) > 1
