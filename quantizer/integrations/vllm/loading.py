"""Takes in a layer's tensors, and checks them. vLLM itself reports no missing tensor of a quantized model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import set_weight_attrs

from quantizer.core import QuantizeError, user_errors
from quantizer.core.arguments import read_activations
from schemes import Scheme, SchemeError
from schemes.checks import repack_checked
from schemes.errors import BadTensor
from schemes.nn import QuantizedExperts, QuantizedLinear, banks_of
from schemes.warmup import warm_up

ACTIVATIONS_KEY = "nibblewise_activations"
_REMEDY = "run `quantize verify` on the folder, then download or quantize it again"
Module = TypeVar("Module", QuantizedLinear, QuantizedExperts)


def loads_real_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format != "dummy")


def wants_int8() -> bool:
    """vLLM has its additional config in the key of its compile cache."""
    settings = get_current_vllm_config().additional_config
    return isinstance(settings, dict) and read_activations(settings.get(ACTIVATIONS_KEY)) == "int8"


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

    def load(param: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not param.is_meta:
            return loader(param, *args, **kwargs)
        # A reload first counts what each call copies. With some but never all, it replays the calls at its end.
        torch.zeros(1).copy_(torch.ones(1))
        return True

    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": load, "weight_loader_numel": 1 << 40})
    layer.register_parameter(name, parameter)


class Intake(Generic[Module]):
    """The first load fills the module that serves. A reload fills a new one, and copies that over the first."""

    def __init__(self, build: Callable[[], Module], dtype: torch.dtype, real: bool, layer: bool = True) -> None:
        """A table is no `layer`: it sees few tokens, and keeps its activations."""
        scheduler = get_current_vllm_config().scheduler_config
        self._most_tokens = scheduler.max_num_batched_tokens if layer else scheduler.max_num_seqs
        self._int8 = layer and wants_int8()
        self._build: Callable[[], Module] = build
        self._device, self._dtype, self.real = torch.get_default_device(), dtype, real
        self._open: Module | None = None
        self._serving: dict[str, Tensor] = {}
        offload = get_current_vllm_config().offload_config
        for bank in banks_of(self.module) if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size else ():
            bank.make_offloadable()
        for parameter in self.module.parameters():  # They are filled through the placeholders.
            set_weight_attrs(parameter, {"weight_loader_numel": 0})

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def module(self) -> Module:
        if self._open is None:
            with self._device:
                self._open = self._build()
        return self._open

    def close(self, top_k: int = 0, bias: Tensor | None = None, **checks: Any) -> None:
        module, self._open = self.module, None
        if self.real:
            with user_errors():
                repack_checked(module, self._dtype, top_k=top_k, int8=self._int8, **checks)
        else:
            module.repack(self._int8)
        # Some models add the bias later, or on one rank only.
        warm_up(module, self._dtype, self._most_tokens, top_k, (None,) if bias is None else (None, bias))
        for name, old in self._serving.items():
            old.data.copy_(module.get_parameter(name))  # CUDA graphs hold these addresses.
        self._serving = self._serving or dict(module.named_parameters())
