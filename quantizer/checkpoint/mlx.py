"""Undoes what MLX changes in a model beyond quantizing it."""

from dataclasses import dataclass

from torch import Tensor

from model_registry import MLX_SHIFTED, MLX_TURNED

from .encodings import Encoding, Tensors
from .tensors import Logical


@dataclass(frozen=True)
class PlusOne(Encoding):
    def decode(self, tensors: Tensors) -> Tensor:
        return super().decode(tensors) - 1


def is_mlx(tensors: dict[str, Logical]) -> bool:
    return any("weight_bias" in tensor.parts for tensor in tensors.values())


def undo_conversion(tensors: dict[str, Logical]) -> dict[str, Logical]:
    turned = [t for name, t in tensors.items() if name.endswith(MLX_TURNED) and len(t.shape) == 3 and t.shape[2] == 1]
    undone = {tensor.name: tensor.reshaped(tensor.shape[0], 1, tensor.shape[1]) for tensor in turned}
    for name, tensor in tensors.items() if turned else ():
        if name.removesuffix(".weight").endswith(MLX_SHIFTED) and len(tensor.shape) == 1:
            undone[name] = tensor._replace(encoding=PlusOne("MLX norm, plus 1", tensor.encoding.bits))
    return tensors | undone
