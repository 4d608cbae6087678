"""Sends a few tokens through a model without weights, to see which matrices share an input and what feeds them."""

import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_TOKENS, _VALUE = 4, 0.01


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [in_features, out_features]."""
    return type(module).__name__ == "Conv1D"


def is_experts(module: nn.Module) -> bool:
    return any(value.ndim == 3 and name.endswith("_proj") for name, value in module.named_parameters(recurse=False))


class Trace:
    """Making it spoils the model. No GEMM is computed, so any size of model takes a moment."""

    def __init__(self, model: Any) -> None:
        self.inputs: dict[nn.Module, int] = {}  # in the order of their use; equal for those that share one
        self.norms: dict[int, nn.Module] = {}  # by the input that each produces
        self._alive: list[Tensor] = []  # or an address would be used again
        module: Any
        for module in model.modules():
            for name, value in module.named_parameters(recurse=False):
                stand_in = torch.full((), _VALUE if value.is_floating_point() else 0, dtype=value.dtype)
                setattr(module, name, nn.Parameter(stand_in.expand(value.shape), requires_grad=False))
            is_linear = isinstance(module, nn.Linear) and "router" not in type(module).__name__.lower()
            if is_linear or is_transposed_linear(module) or is_experts(module):
                module.forward = partial(self._matrix, module)
            elif isinstance(module, nn.Embedding):
                module.forward = partial(self._embedding, module)  # type: ignore[method-assign]
            elif is_norm(module):
                module.register_forward_hook(self._norm)
        # What was seen up to a failure still holds.
        with suppress(Exception), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model(input_ids=torch.arange(3, 3 + _TOKENS)[None], use_cache=False)

    def _address(self, x: Tensor) -> int:
        self._alive.append(x)
        return x.data_ptr()

    def _embedding(self, module: nn.Embedding, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((*ids.shape, module.embedding_dim), _VALUE)

    def _matrix(self, module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x = (*args, *kwargs.values())[0]
        self.inputs.setdefault(module, self._address(x))
        width = module.nf if is_transposed_linear(module) else getattr(module, "out_features", x.shape[-1])
        return x.new_full((*x.shape[:-1], width), _VALUE)

    def _norm(self, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.norms[self._address(output)] = module


def adds_one(norm: Any) -> bool:
    """Whether a traced norm multiplies by 1 plus its weight."""
    return bool(norm(torch.linspace(-1, 1, len(norm.weight))[None, None]).abs().max() > 0.5)
