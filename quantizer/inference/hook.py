"""What `from_pretrained` calls between building a model and loading it, and after.

A packed module first holds a placeholder of its packed size, so that transformers places and ties it like any other.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantizer.checkpoint import Reader
from quantizer.core import QuantizeError
from schemes.kernels.device import uses_triton

from .modules import install
from .packing import Dense, Routed

_METHOD = "nibblewise.load"  # Not the checkpoint's own, which a plain `from_pretrained` would then accept.


class Packing(QuantizationConfigMixin):
    def __init__(self, modules: Mapping[str, Dense | Routed], reader: Reader, dtype: torch.dtype, int8: bool) -> None:
        self.quant_method, self.modules, self.reader, self.dtype, self.int8 = _METHOD, modules, reader, dtype, int8

    def __deepcopy__(self, _: object) -> "Packing":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}

    def placeholders(self) -> dict[str, Tensor]:
        """By the names under which `from_pretrained` is given them."""
        return {self._key(path): torch.zeros((), dtype=self.dtype).expand(self.shape(path)) for path in self.modules}

    def _key(self, path: str) -> str:
        own = self.modules[path]
        return own.names[0] if isinstance(own, Dense) else f"{path}.packed"

    def shape(self, path: str) -> tuple[int, int]:
        own = self.modules[path]
        rows = own.matrix.rows if isinstance(own, Dense) else 1
        return rows, -(-own.nbytes // (rows * self.dtype.itemsize))


def _with_tied(model: Any, modules: Mapping[str, Dense | Routed]) -> dict[str, str]:
    """For each packed module, the one whose weights it uses."""
    pairs = [[key.removesuffix(".weight") for key in pair] for pair in model.all_tied_weights_keys.items()]
    tied = {one: other for pair in pairs for one, other in (pair, pair[::-1]) if other in modules}
    return tied | {path: path for path in modules}


@register_quantizer(_METHOD)
class Packer(HfQuantizer):
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        packing: Packing = self.quantization_config
        self._owners = _with_tied(model, packing.modules)
        for path, owner in self._owners.items():
            module = model.get_submodule(path)
            placeholder = nn.Parameter(torch.empty(packing.shape(owner), dtype=packing.dtype, device="meta"))
            if isinstance(packing.modules[owner], Dense):
                module.weight = placeholder
                continue
            for name, _parameter in list(module.named_parameters()):
                delattr(module, name)
                setattr(module, name, torch.empty(0, device="cpu"))  # The model still initializes it.
            module.packed = placeholder

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        packing: Packing = self.quantization_config
        built: dict[tuple[str, torch.device], nn.Module] = {}
        for path, owner in self._owners.items():
            module = model.get_submodule(path)
            like = next(value for name, value in module.named_parameters() if name != "bias").new_empty(0)
            if not uses_triton(like.device) or like.is_meta:
                raise QuantizeError(f"device_map offloads {path}, but packed weights must lie on a GPU")
            with torch.cuda.device(like.device if like.is_cuda else -1):
                if (owner, like.device) not in built:
                    int8 = packing.int8 and module not in (model.get_input_embeddings(), model.get_output_embeddings())
                    own = packing.modules[owner]
                    built[owner, like.device] = own.build(packing.reader, packing.dtype, like.device, int8)
            install(module, built[owner, like.device], like.to(packing.dtype))
        if any(path != owner for path, owner in self._owners.items()):  # There is no weight left to tie again.
            model.tie_weights = lambda *_, **__: None
