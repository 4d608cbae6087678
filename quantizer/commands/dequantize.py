"""Writes any readable checkpoint as plain floats."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from quantizer.checkpoint import FLOATS, Checkpoint, matrices_of, open_checkpoint, side_files
from quantizer.core import Options, log, natural_key, parse_size, some
from quantizer.execution import Launcher, Scheduler, cut_units
from quantizer.formats import CARD, SOURCE_CARD, Run
from quantizer.model import plain_tensors, with_quantization
from quantizer.planning import Convert, Slot, Task, copy_of, decode_tasks, place
from quantizer.verification import require_intact
from quantizer.writer import Staging, check_output, write_side_files

DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def run(model: str | Path, output: Path, dtype: str | None, overwrite: bool, progress: bool) -> Path:
    checkpoint = open_checkpoint(model)
    check_output(output, checkpoint.store)
    require_intact(checkpoint)
    config = with_quantization(checkpoint.config, None)
    if dtype:
        for section in (config, config.get("text_config") or {}):
            section |= {key: dtype for key in ("dtype", "torch_dtype") if key in section}
    tasks = list(_tasks(checkpoint, DTYPES[dtype] if dtype else _usual_dtype(checkpoint), widen=dtype == "float32"))
    slots = [slot for task in tasks for slot in task.slots.values()]
    if dtype and (others := [slot.name for slot in slots if slot.dtype in FLOATS and slot.dtype != DTYPES[dtype]]):
        log.warning(
            f"--dtype {dtype} does not round tensors that were not quantized; these keep theirs: {some(others)}"
        )
    shards = place(tasks, parse_size(Options().shard_size))
    copied, skipped, notes, _ = side_files(checkpoint)
    for note in (*checkpoint.notes, *notes):
        log.warning(note)
    for file, reason in skipped.items():
        log.info("Skipped, as %s: %s", reason, file)
    files: dict[str, Path | bytes] = {file: checkpoint.store.path(file) for file in copied}
    if SOURCE_CARD in files:
        files[CARD] = files.pop(SOURCE_CARD)
    identity = {"the source": checkpoint.stamp(), "an option": str(dtype)}
    with closing(Launcher(Options(device="cpu"))) as launcher, Staging(output, identity, overwrite).held() as staging:
        if not staging.finished:
            scheduler = Scheduler(checkpoint, shards, cut_units(tasks, shards, {}), staging)
            results = scheduler.run([scheduler.pending], launcher, progress)
            write_side_files(staging.files, shards, results, config, files, {}, Run())
            staging.commit()
    return output


def _usual_dtype(checkpoint: Checkpoint) -> str:
    """That of the largest unquantized tensor, which is the embedding."""
    floats = [tensor for tensor in checkpoint.tensors.values() if tensor.encoding.label in FLOATS]
    return max(floats, key=lambda tensor: tensor.weights).encoding.label if floats else "BF16"


def _tasks(checkpoint: Checkpoint, dtype: str, widen: bool) -> Iterator[Task]:
    for name, restored in sorted(plain_tensors(checkpoint).items(), key=lambda pair: natural_key(pair[0])):
        tensor = restored.tensors[0]
        if tensor.name != name or not tensor.is_plain:
            yield from decode_tasks(name, restored, dtype)
        elif widen and tensor.encoding.label in ("BF16", "F16") and tensor.weights:
            (column,) = matrices_of(tensor.reshaped(tensor.weights, 1))
            yield Convert("decode", column, None, {"weight": Slot(name, dtype, tensor.shape)})
        else:
            yield copy_of(tensor.parts["weight"])
