"""Turns the groups' formats into tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from model_registry import module_name
from quantizer.checkpoint import DTYPE_NAMES, FLOATS, Logical, Matrix, Restored
from quantizer.core import TensorChoice, some
from quantizer.formats import Stack
from quantizer.layouts import Layout
from quantizer.model import Assignment, Group, Model, Schemes
from schemes import Scheme

from .tasks import SHAPE, Convert, Slot, Task, copy_of

KEEP, DECODED, LEFT_OUT = "keep", "bf16", "left out"
_choice = lru_cache(TensorChoice)  # Half a million tensors share a handful.


@dataclass(frozen=True)
class Conversion:
    tasks: Sequence[Task]
    stacks: Mapping[str, Stack]
    choices: Mapping[str, TensorChoice]  # by stored source name
    encoded: Mapping[str, TensorChoice]  # by matrix name
    # By role and scheme.
    weights: Counter[TensorChoice]
    output_bytes: Counter[TensorChoice]


def convert(model: Model, assignment: Assignment, layout: Layout) -> Conversion:
    stored, matrices = assignment.stored, defaultdict[str, list[tuple[Matrix, Group]]](list)
    for group in model.groups:
        for matrix, _ in group.members:
            matrices[matrix.tensor.name].append((matrix, group))
    quantized_layers = {g.target.place.prefix for g, _ in assignment.quantized() if g.target.expert is not None}
    moved = {g for g, scheme in assignment.quantized() if g.source_scheme == scheme} - _with_a_new_vector(model, stored)
    tasks, stacks, choices, encoded = [], {}, {}, {}
    weights, output_bytes = Counter[TensorChoice](), Counter[TensorChoice]()
    for name, target in model.targets.items():
        tensor, own, rule = model.checkpoint.tensors[name], matrices.get(name, []), target.rule
        cut = bool(rule.split) and (rule.foreign or target.place.prefix in quantized_layers)
        if own and (cut or any(stored[group] for _, group in own)):
            made = [
                (_matrix_task(m, g, stored[g], layout, g in moved), _label(m, g, assignment), m.weights) for m, g in own
            ]
            if rule.split and not rule.foreign:
                parts = tuple(target.place.prefix + part for part in rule.split)
                stacks[name] = Stack(experts=tensor.shape[0], parts=parts, transposed=model.stacks[name].plain)
            elif rule.inputs_first:
                stacks[name] = Stack(experts=0, parts=(), transposed=True)
        else:
            made = list(_whole_tensor(tensor, model.restored(name)))
        for task, label, count in made:
            choice = _choice(target.role, label)
            tasks.append(task)
            weights[choice] += count
            stacked = isinstance(task, Convert) and task.first_element
            output_bytes[choice] += 0 if stacked else sum(slot.nbytes for slot in task.slots.values())
            if isinstance(task, Convert) and task.action == "encode":
                encoded[task.matrix.name] = choice
        if len(made) != 1:
            choice = TensorChoice(target.role, "+".join(sorted({label for _, label, _ in made})))
        for part in tensor.stored():
            choices[part.name] = choice
    for name in model.left_out:
        choice = _choice(model.classify(module_name(name)).role, LEFT_OUT)
        choices |= {part.name: choice for part in model.checkpoint.tensors[name].stored()}
    return Conversion(tasks, stacks, choices, encoded, weights, output_bytes)


def _with_a_new_vector(model: Model, stored: Schemes) -> set[Group]:
    """A layer's experts share their input transform's vector, so moved and searched ones cannot be mixed."""
    return {
        group
        for groups in model.expert_layers().values()
        for scheme in {stored[g] for g in groups if g.source_scheme != stored[g]}
        if scheme and scheme.input_transform
        for group in groups
        if stored[group] == scheme
    }


def _label(matrix: Matrix, group: Group, assignment: Assignment) -> str:
    if scheme := assignment.requested[group]:
        return scheme.name
    return KEEP if assignment.stored[group] or matrix.tensor.is_plain else DECODED


@lru_cache(maxsize=256)
def _stored_form(
    layout: Layout, scheme: Scheme, rows: int, columns: int
) -> list[tuple[str, str, str, tuple[int, ...]]]:
    specs = scheme.tensors(rows, columns).items()
    form = [(suffix, layout.suffix(scheme, suffix), DTYPE_NAMES[spec.dtype], spec.shape) for suffix, spec in specs]
    if layout.packs_words(scheme):
        form[0] = (*form[0][:2], "I32", (rows, form[0][3][1] // 4))
        form.append((SHAPE, SHAPE, "I64", (2,)))
    return form


def _matrix_task(matrix: Matrix, group: Group, scheme: Scheme | None, layout: Layout, moves: bool) -> Task:
    if scheme is None:
        dtype = matrix.encoding.label if matrix.tensor.is_plain else "BF16"
        slot = Slot(f"{matrix.name}.weight", dtype, (matrix.rows, matrix.columns))
        return Convert("decode", matrix, None, {"weight": slot})
    slots = {
        suffix: Slot(f"{matrix.name}.{on_disk}", dtype, shape)
        for suffix, on_disk, dtype, shape in _stored_form(layout, scheme, matrix.rows, matrix.columns)
    }
    if not moves:
        return Convert("encode", matrix, scheme, slots)
    scales = slots.get("weight_scale")
    if scales and scales.dtype == "F32" and (dtype := matrix.tensor.parts["weight_scale"].dtype) in FLOATS:
        slots["weight_scale"] = scales._replace(dtype=dtype)
    fused = group.matrices if "weight_global_scale" in slots and not layout.needs_plugin else ()
    stored = (sibling.stored_rows(0, 1)[0] for sibling in fused)
    global_scales = tuple(parts.get("weight_global_scale") or parts["weight_scale_2"] for parts in stored)
    return Convert("move", matrix, scheme, slots, must_agree=global_scales)


def _whole_tensor(tensor: Logical, restored: Restored) -> Iterator[tuple[Task, str, int]]:
    if tensor.is_plain:
        yield copy_of(tensor.parts["weight"]), KEEP, tensor.weights
    else:
        for task in decode_tasks(tensor.name, restored, "BF16"):
            yield task, DECODED, task.matrix.weights


def decode_tasks(name: str, restored: Restored, dtype: str) -> Iterator[Convert]:
    slots, first, matrices = {"weight": Slot(name, dtype, restored.shape)}, 0, restored.matrices()
    step = len(matrices) // restored.shape[0] if restored.transposed and len(restored.shape) > 2 else 1
    for start in range(0, len(matrices), step):
        matrix, *beside = matrices[start : start + step]
        yield Convert("decode", matrix, None, slots, first, restored.transposed, beside=tuple(beside))
        first += step * matrix.weights


def conversion_notes(model: Model, result: Conversion, layout: Layout) -> list[str]:
    tensors, notes = model.checkpoint.tensors.values(), []
    if decoded := [t for t in tensors if DECODED in result.choices[next(t.stored()).name].scheme.split("+")]:
        formats = ", ".join(sorted({tensor.encoding.label for tensor in decoded}))
        notes.append(
            f"decoded to BF16, because the {layout.name} layout cannot serve them as they are ({formats}): "
            + some(tensor.name for tensor in decoded)
        )
    encoded = [task.matrix for task in result.tasks if isinstance(task, Convert) and task.action == "encode"]
    if coarse := {matrix.encoding.label for matrix in encoded if matrix.encoding.bits < 8}:
        notes.append(
            f"the source is already quantized ({', '.join(sorted(coarse))}), so requantizing is a double loss; "
            "start from the BF16 or FP8 model if there is one"
        )
    for reason in dict.fromkeys(model.left_out.values()):
        notes.append(f"left out, because {reason}: {some(n for n, own in model.left_out.items() if own == reason)}")
    rewritten = {task.slots[SHAPE].name for task in result.tasks if SHAPE in task.slots}
    if dropped := [extra.name for tensor in tensors for extra in tensor.extras if extra.name not in rewritten]:
        notes.append(f"left out, because they only serve the source's format: {some(dropped)}")
    return notes
