"""Turns the groups' formats into tasks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from quantizer.checkpoint.header import DTYPE_NAMES, FLOATS
from quantizer.checkpoint.stacks import Restored
from quantizer.checkpoint.tensors import Logical, Matrix
from quantizer.core.messages import some
from quantizer.core.results import TensorChoice
from quantizer.layouts import Layout
from quantizer.model.model import Group, Inventory
from schemes import BlockScales, Scheme

from .tasks import Convert, Slot, Task, copy_of

KEEP, DECODED = "keep", "bf16"
_choice = lru_cache(TensorChoice)  # Half a million tensors share a handful.


@dataclass
class Conversion:
    tasks: list[Task] = field(default_factory=list)
    stacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    choices: dict[str, TensorChoice] = field(default_factory=dict)  # by stored source name
    # By role and scheme.
    weights: Counter[TensorChoice] = field(default_factory=Counter)
    output_bytes: Counter[TensorChoice] = field(default_factory=Counter)
    encoded: dict[str, TensorChoice] = field(default_factory=dict)  # by matrix name


def convert(inventory: Inventory, layout: Layout) -> Conversion:
    pieces: dict[str, list[tuple[Matrix, Group]]] = defaultdict(list)
    for group in inventory.groups:
        for matrix, _ in group.members:
            pieces[matrix.tensor.name].append((matrix, group))
    quantized_layers = {g.target.place.prefix for g in inventory.groups if g.held and g.target.expert is not None}
    moved = {g for g in inventory.groups if g.held and g.source_scheme == g.held} - _sharing_a_new_balance(inventory)
    result = Conversion()
    for name, target in inventory.targets.items():
        tensor, own = inventory.checkpoint.tensors[name], pieces.get(name, [])
        cut = bool(target.rule.split) and (target.rule.foreign or target.place.prefix in quantized_layers)
        if own and (cut or any(group.held for _, group in own)):
            made = [(_matrix_task(m, g, layout, g in moved), _label(m, g), m.weights) for m, g in own]
            if target.rule.split and not target.rule.foreign:
                parts = [target.place.prefix + part for part in target.rule.split]
                result.stacks[name] = {"experts": tensor.shape[0], "parts": parts, "transposed": target.rule.transposed}
        else:
            made = list(_whole_tensor(tensor, target.rule.transposed))
        for task, label, weights in made:
            choice = _choice(target.role, label)
            result.tasks.append(task)
            result.weights[choice] += weights
            stacked = isinstance(task, Convert) and task.first_element
            result.output_bytes[choice] += 0 if stacked else sum(slot.nbytes for slot in task.slots.values())
            if isinstance(task, Convert) and task.action == "encode":
                result.encoded[task.matrix.name] = choice
        if len(made) != 1:
            choice = TensorChoice(target.role, "+".join(sorted({label for _, label, _ in made})))
        for stored in tensor.stored():
            result.choices[stored.name] = choice
    inventory.notes += _notes(inventory, result, layout)
    return result


def _sharing_a_new_balance(inventory: Inventory) -> set[Group]:
    """A layer's experts share one balancing vector, so moved and searched ones cannot be mixed."""
    return {
        group
        for groups in inventory.expert_layers().values()
        for scheme in {g.held for g in groups if g.held and g.held.rotated and g.source_scheme != g.held}
        for group in groups
        if group.held == scheme
    }


def _label(matrix: Matrix, group: Group) -> str:
    if group.asked:
        return group.asked.name
    return KEEP if group.held or matrix.tensor.is_plain else DECODED


@lru_cache(maxsize=256)
def _stored_form(
    layout: Layout, scheme: Scheme, rows: int, columns: int
) -> list[tuple[str, str, str, tuple[int, ...]]]:
    specs = scheme._tensors(rows, columns).items()
    return [(suffix, layout.suffix(scheme, suffix), DTYPE_NAMES[spec.dtype], spec.shape) for suffix, spec in specs]


def _matrix_task(matrix: Matrix, group: Group, layout: Layout, moves: bool) -> Task:
    scheme = group.held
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
    if isinstance(scheme.scales, BlockScales) and (dtype := matrix.tensor.parts["weight_scale"].dtype) in FLOATS:
        slots["weight_scale"].dtype = dtype
    task = Convert("move", matrix, scheme, slots)
    if "weight_global_scale" in slots and not layout.needs_plugin:
        stored = [sibling.stored_rows(0, 1)[0] for sibling, _ in group.members]
        task.must_agree = tuple(parts.get("weight_global_scale") or parts["weight_scale_2"] for parts in stored)
    return task


def _whole_tensor(tensor: Logical, transposed: bool) -> Iterator[tuple[Task, str, int]]:
    if tensor.is_plain:
        yield copy_of(tensor.parts["weight"]), KEEP, tensor.weights
    else:
        for task in decode_tasks(tensor.name, Restored.of(tensor, transposed), "BF16"):
            yield task, DECODED, task.matrix.weights


def decode_tasks(name: str, restored: Restored, dtype: str) -> Iterator[Convert]:
    slots, first = {"weight": Slot(name, dtype, restored.shape)}, 0
    for matrix in restored.matrices():
        yield Convert("decode", matrix, None, slots, first, restored.transposed)
        first += matrix.weights


def _notes(inventory: Inventory, result: Conversion, layout: Layout) -> list[str]:
    tensors, notes = inventory.checkpoint.tensors.values(), []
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
    if dropped := [extra.name for tensor in tensors for extra in tensor.extras]:
        notes.append(f"left out, because they only serve the source's format: {some(dropped)}")
    return notes
