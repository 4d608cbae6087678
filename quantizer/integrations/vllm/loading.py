"""Checks on what arrives. vLLM itself reports no missing tensor of a quantized model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import set_weight_attrs

from quantizer.core import QuantizeError
from schemes import Scheme, SchemeError
from schemes.errors import BadTensor

_REMEDY = "run `quantize verify` on the folder, then download or quantize it again"


def loads_real_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format != "dummy")


def missing(module: str, what: Iterable[object]) -> QuantizeError:
    listed = sorted(map(str, what))
    more = f" and {len(listed) - 4} more" if len(listed) > 4 else ""
    return QuantizeError(f"the checkpoint lacks tensors of {module}: {', '.join(listed[:4])}{more}; {_REMEDY}")


def misshapen(name: str, tensor: Tensor, expected: str) -> QuantizeError:
    return QuantizeError(f"{name} is {tensor.dtype} {list(tensor.shape)}, but the model needs {expected}; {_REMEDY}")


@contextmanager
def named(tensor: str) -> Iterator[None]:
    try:
        yield
    except SchemeError as error:
        raise QuantizeError(f"{tensor} {error}" + (f"; {_REMEDY}" if isinstance(error, BadTensor) else "")) from error


def check_share(module: str, scheme: Scheme, share: int, whole: int, experts: bool = False) -> None:
    if share != whole and share % (multiple := scheme.column_alignment):
        raise QuantizeError(
            f"this tensor-parallel size cuts the {whole} inputs of {module} into {share}, and {scheme.name} needs a "
            f"multiple of {multiple}; {'pass --enable-expert-parallel or ' if experts else ''}choose another size"
        )


def add_placeholder(layer: Any, name: str, dtype: torch.dtype, loader: Callable[..., Any]) -> None:
    """vLLM finds a tensor's loader through a parameter of its name."""
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader})
    layer.register_parameter(name, parameter)
