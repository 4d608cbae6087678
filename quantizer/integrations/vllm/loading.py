"""Checks on what arrives. vLLM itself reports no missing tensor of a quantized model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from quantizer.core.errors import QuantizeError
from quantizer.model.parallel import shard_multiples
from schemes import BlockScales, Scheme
from schemes.codecs.scalar.scales import TensorSpec
from schemes.kernels.repack import Packed

_REMEDY = "run `quantize verify` on the folder, then download or quantize it again"


def loads_real_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format != "dummy")


def missing(module: str, what: Iterable[object]) -> QuantizeError:
    listed = sorted(map(str, what))
    more = f" and {len(listed) - 4} more" if len(listed) > 4 else ""
    return QuantizeError(f"the checkpoint lacks tensors of {module}: {', '.join(listed[:4])}{more}; {_REMEDY}")


def misshapen(name: str, tensor: Tensor, expected: str) -> QuantizeError:
    return QuantizeError(f"{name} is {tensor.dtype} {list(tensor.shape)}, but the model needs {expected}; {_REMEDY}")


def check_tensor(name: str, tensor: Tensor, spec: TensorSpec) -> None:
    """Block scales and plain weights may come in any of the usual floats."""
    floats = (torch.float32, torch.bfloat16, torch.float16)
    converts = tensor.dtype in floats and spec.dtype in floats[:2]
    if tensor.shape != spec.shape or not (tensor.dtype == spec.dtype or converts):
        raise misshapen(name, tensor, f"{spec.dtype} {list(spec.shape)}")


def check_balance(name: str, held: Tensor, arrived: Tensor) -> None:
    if not torch.equal(held.cpu(), arrived.cpu()):
        raise QuantizeError(f"{name} differs between matrices that share an input; {_REMEDY}")


def check_share(module: str, scheme: Scheme, share: int, whole: int, experts: bool = False) -> None:
    if share != whole and share % (multiple := shard_multiples(scheme)[1]):
        raise QuantizeError(
            f"this tensor-parallel size cuts the {whole} inputs of {module} into {share}, and {scheme.name} needs a "
            f"multiple of {multiple}; {'pass --enable-expert-parallel or ' if experts else ''}choose another size"
        )


def row_specs(scheme: Scheme, rows: int, columns: int) -> dict[str, TensorSpec]:
    """The shapes of the scheme's tensors once they are `by_rows`."""
    specs = scheme._tensors(rows, columns)
    for suffix, spec in specs.items():
        if suffix == "weight_global_scale":
            specs[suffix] = spec._replace(shape=(rows, 1))
        elif suffix == "weight_scale" and isinstance(scheme.scales, BlockScales):
            specs[suffix] = spec._replace(shape=(rows, spec.shape[1]))
    return specs


def empty_parameter(spec: TensorSpec, *lead: int) -> nn.Parameter:
    # Ones, so that dummy weights divide by no zero.
    return nn.Parameter(torch.ones(*lead, *spec.shape, dtype=spec.dtype), requires_grad=False)


def hold(layer: Any, name: str, packed: Packed) -> None:
    """As parameters, so that vLLM can count, move and offload them."""
    for field, tensor in zip(Packed._fields, packed[:4], strict=False):
        layer.register_parameter(f"{name}_{field}", nn.Parameter(tensor, requires_grad=False))


def held(layer: Any, name: str, scheme: str, columns: int) -> Packed:
    codes, scales, factors, balance = (getattr(layer, f"{name}_{field}") for field in Packed._fields[:4])
    return Packed(codes, scales, factors, balance, scheme, columns)
