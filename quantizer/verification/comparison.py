"""Decodes an output and measures it against its source."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from model_registry import expand
from quantizer.checkpoint import Checkpoint, Logical, Matrix, Reader, Restored, row_runs, split
from quantizer.core import file_checksum, some
from quantizer.formats import Manifest, Run
from quantizer.model import plain_tensors

from .errors import Errors, error_limit

_RUN_WEIGHTS = 2 << 20
_BF16_ROUNDING = 2.0**-16
_SLACK = 1.05  # on an error that was recorded
_FLOAT32_ROUNDING = 1e-10


def compare(
    output: Checkpoint, source: Checkpoint, manifest: Manifest | None, device: torch.device
) -> tuple[list[str], Errors]:
    ours, theirs = plain_tensors(output), plain_tensors(source)
    problems, sums = [], dict[str, tuple[float, float]]()
    if lost := theirs.keys() - ours.keys() - set(expand(manifest.run.left_out if manifest else ())):
        problems.append(f"the source's {some(lost)} did not reach the output")
    if added := ours.keys() - theirs.keys():
        problems.append(f"{some(added)} is not in the source")
    if reshaped := [name for name in ours.keys() & theirs.keys() if ours[name].shape != theirs[name].shape]:
        problems.append(f"{some(reshaped)} has another shape in the source")
    if problems:
        return problems, Errors()
    readers = Reader(output.paths(), device), Reader(source.paths(), device)
    explained = _moved_by_ldlq(manifest)
    changed: list[str] = []
    far: list[str] = []
    for name, restored in ours.items():
        mine, original = restored.tensors[0], theirs[name].tensors[0]
        if mine.name == original.name == name and mine.is_plain and original.is_plain:
            changed += [] if _same_values(mine, original, readers) else [name]
            continue
        for after, before in _pairs(restored, theirs[name]):
            error, weights = _sums(after, before, readers)
            own = after.name.removesuffix(".weight")
            lossy = max(error_limit(after.encoding.bits), _SLACK * explained(own))
            limit = _BF16_ROUNDING if after.tensor.is_plain else lossy
            if not error <= limit * weights:
                (changed if after.tensor.is_plain else far).append(after.name)
            # As in the run, a matrix that was encoded counts even if that was exact, and one that was moved does not.
            moved = not error and before.moves_as_it_is and before.encoding.scheme == after.encoding.scheme
            if math.isfinite(error) and not moved and not after.tensor.is_plain:
                earlier = sums.get(own, (0.0, 0.0))  # A stack's experts may share a name.
                sums[own] = earlier[0] + error, earlier[1] + weights
    if changed:
        problems.append(f"{some(changed)} should equal the source, and does not")
    if far:
        problems.append(f"{some(far)} is further from the source than its scheme explains")
    errors = Errors(sums)
    measured, recorded = errors.relative(), manifest.run.relative_mse if manifest else None
    if measured and recorded is not None and measured > _SLACK * recorded + _FLOAT32_ROUNDING and not problems:
        problems.append(f"the relative MSE is {measured}, but was {recorded} when written; is this the right source?")
    return problems, errors


def _moved_by_ldlq(manifest: Manifest | None) -> Callable[[str], float]:
    """A bound on the error that a calibrated run recorded for a matrix: it names the worst, and the rest lie below."""
    run = manifest.run if manifest else Run()
    worst = dict(run.worst) if run.options.keys() & {"calibrate", "calibrate_text"} else {}
    return lambda name: worst.get(name, min(worst.values(), default=0.0))


def _same_values(mine: Logical, original: Logical, readers: tuple[Reader, Reader]) -> bool:
    if mine.encoding != original.encoding:  # A copy that `dequantize` widened.
        return torch.equal(readers[0].whole(mine), readers[1].whole(original))
    parts = mine.parts["weight"], original.parts["weight"]
    return len({file_checksum(r.paths[p.file], p.offset, p.nbytes) for r, p in zip(readers, parts, strict=True)}) == 1


def _pairs(after: Restored, before: Restored) -> Iterator[tuple[Matrix, Matrix]]:
    """Cuts whichever side is still stacked as the other one was cut."""
    count = max(len(side.matrices()) for side in (after, before))
    turned = after.transposed or before.transposed

    def matrices(side: Restored) -> list[Matrix]:
        if len(side.shape) == 2 and turned and not side.transposed:
            return [Matrix(side.tensors[0].name, side.shape[1], side.shape[0], side.tensors[0], transposed=True)]
        if len(side.tensors) > 1 or len(side.tensors[0].shape) != 3:
            return side.matrices()
        stack = side.tensors[0]
        return split(stack, [f"{stack.name}[{{E}}]"] * (count // stack.shape[0]), turned and not side.transposed)

    return zip(matrices(after), matrices(before), strict=True)


def _sums(after: Matrix, before: Matrix, readers: tuple[Reader, Reader]) -> tuple[float, float]:
    error = weights = 0.0
    norms = partial(torch.linalg.vector_norm, dim=1, dtype=torch.float64)  # Squares leave float32's range.
    for start, stop in row_runs(after, after.weights if before.transposed else _RUN_WEIGHTS):
        original = readers[1].rows(before, start, stop)
        error += float(norms(readers[0].rows(after, start, stop).sub_(original)).square().sum())
        weights += float(norms(original).square().sum())
    return error, weights
