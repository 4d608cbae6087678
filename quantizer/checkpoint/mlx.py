"""Undoes what MLX changes in a model beyond quantizing it."""

from dataclasses import dataclass

from torch import Tensor

from .encodings import Encoding, Tensors
from .tensors import Logical

CONVOLUTION = "linear_attn.conv1d.weight"
_SHIFTED = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")


@dataclass(frozen=True)
class PlusOne(Encoding):
    def decode(self, tensors: Tensors) -> Tensor:
        return super().decode(tensors) - 1


def is_mlx(tensors: dict[str, Logical]) -> bool:
    return any("weight_bias" in tensor.parts for tensor in tensors.values())


def undo_conversion(tensors: dict[str, Logical]) -> None:
    """For Qwen3.5, MLX turns the convolutions and adds 1 to the norms. It tells by the former, and so do we."""
    turned = [t for name, t in tensors.items() if name.endswith(CONVOLUTION) and len(t.shape) == 3 and t.shape[2] == 1]
    tensors |= {tensor.name: tensor.reshaped(tensor.shape[0], 1, tensor.shape[1]) for tensor in turned}
    for name, tensor in tensors.items() if turned else ():
        if name.removesuffix(".weight").endswith(_SHIFTED) and len(tensor.shape) == 1:
            tensor.encoding = PlusOne("MLX norm, plus 1", tensor.encoding.bits)
