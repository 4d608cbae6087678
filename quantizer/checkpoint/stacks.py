"""Cuts stacked experts into matrices, and puts them back together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from quantizer.core import QuantizeError
from quantizer.formats import Stack

from .reader import Reader, matrices_of
from .tensors import Logical, Matrix


def split(tensor: Logical, parts: Sequence[str], transposed: bool) -> list[Matrix]:
    """`parts` are the names, with {E}, of the matrices that share each expert's rows."""
    experts, rows, columns = tensor.shape
    if transposed:
        rows, columns = columns, rows
    if rows % len(parts):
        raise QuantizeError(f"{tensor.name} has {rows} rows an expert, which is not {len(parts)} equal matrices")
    rows //= len(parts)
    return [
        Matrix(part.replace("{E}", str(expert)), rows, columns, tensor, expert, number * rows, transposed)
        for expert in range(experts)
        for number, part in enumerate(parts)
    ]


class Restored(NamedTuple):
    """A tensor of the unquantized checkpoint: one logical tensor, or the matrices that it was cut into."""

    shape: tuple[int, ...]
    tensors: list[Logical]
    transposed: bool = False  # whether their matrices must be turned to make it
    inputs_first: bool = False  # whether it is a stack of [in_features, out_features]

    @classmethod
    def of(cls, tensor: Logical) -> "Restored":
        return cls(tensor.shape, [tensor])

    def matrices(self) -> list[Matrix]:
        """Expert by expert."""
        return [matrix for tensor in self.tensors for matrix in matrices_of(tensor)]


def read_restored(reader: Reader, restored: Restored, dtype: torch.dtype) -> torch.Tensor:
    if len(restored.tensors) == 1 and not restored.transposed:
        return reader.whole(restored.tensors[0], dtype)
    matrices = restored.matrices()
    out = torch.empty(len(matrices), matrices[0].rows, matrices[0].columns, dtype=dtype, device=reader.device)
    for target, matrix in zip(out, matrices, strict=True):
        reader.fill(target, matrix)
    out = out.view(*restored.shape[:-2], -1, matrices[0].columns)
    return out.mT if restored.transposed else out


def restore(tensors: Mapping[str, Logical], stacks: Mapping[str, Stack]) -> dict[str, Restored]:
    left, restored = dict(tensors), {}
    for name, stack in stacks.items():
        if not stack.experts:
            if name in left and not left[name].is_plain:
                restored[name] = Restored(left[name].shape[::-1], [left.pop(name)], True)
            continue
        try:
            cut = [
                left.pop(part.replace("{E}", str(expert)) + ".weight")
                for expert in range(stack.experts)
                for part in stack.parts
            ]
        except KeyError as error:
            raise QuantizeError(f"{error.args[0]} is missing; `quantize verify` lists all the damage") from None
        rows, columns = cut[0].shape[0] * len(stack.parts), cut[0].shape[1]
        shape = (stack.experts, *((columns, rows) if stack.transposed else (rows, columns)))
        restored[name] = Restored(shape, cut, stack.transposed, stack.transposed)
    return restored | {name: Restored.of(tensor) for name, tensor in left.items()}
