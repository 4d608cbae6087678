"""Finds the bytes that changed after they were written."""

from concurrent.futures import ThreadPoolExecutor

from quantizer.checkpoint import Checkpoint
from quantizer.core import some
from quantizer.core.devices import cpu_count
from quantizer.formats import CARD, CONFIG, INDEX, Manifest, unpack_checksums
from quantizer.writer import file_checksum

# People adjust these on purpose; what in them bears on the weights is checked by its meaning.
_SETTINGS = (CONFIG, INDEX, "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_FREE_TO_CHANGE = (CARD, ".gitattributes")


def check_shards(checkpoint: Checkpoint, manifest: Manifest) -> list[str]:
    by_file: dict[str, list[tuple[str, int, int]]] = {file: [] for file in manifest.shards}
    for stored in checkpoint.stored.values():
        by_file.setdefault(stored.file, []).append((stored.name, stored.offset, stored.nbytes))

    def check(file: str) -> str | None:
        tensors, recorded = by_file[file], manifest.shards.get(file)
        if not tensors or recorded is None:
            return f"{file} is not one of the shards that were written, or holds none of their tensors"
        path = checkpoint.store.path(file)
        if file_checksum(path, 0, tensors[0][1]) != recorded.header:
            return f"the header of {file} fails its checksum; download or copy the file again"
        # Empty tensors have no place in the file's order, and no bytes to check.
        sums = unpack_checksums(recorded.tensors)
        pairs = zip([tensor for tensor in tensors if tensor[2]], sums, strict=False)
        bad = [name for (name, offset, length), expected in pairs if file_checksum(path, offset, length) != expected]
        if bad or len(sums) != sum(tensor[2] > 0 for tensor in tensors):
            return f"{file} fails its checksum in {some(bad) or 'its length'}; download or copy the file again"
        return None

    with ThreadPoolExecutor(min(8, cpu_count())) as pool:
        return list(filter(None, pool.map(check, by_file)))


def check_files(checkpoint: Checkpoint, manifest: Manifest) -> tuple[list[str], list[str]]:
    """Problems, and notes."""
    problems, notes = [], []
    for file, expected in manifest.files.items():
        if file in _FREE_TO_CHANGE:
            continue
        if file not in checkpoint.store.files:
            problems.append(f"{file} is missing")
        elif file_checksum(checkpoint.store.path(file)) != expected:
            if file in _SETTINGS:
                notes.append(f"{file} was changed after it was written")
            else:
                problems.append(f"{file} fails its checksum; download or copy it again")
    return problems, notes
