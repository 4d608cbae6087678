"""Shows modules that transformers runs in a way of their own as the usual linear layers and experts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MATMULS = (Tensor.matmul, Tensor.__matmul__, torch.matmul)


class WeightProducts(TorchFunctionMode):
    """Gives `weight @ x` to the forward hook of the weight's module, as if that had been called."""

    def __init__(self, hooks: Mapping[nn.Linear, Callable[..., None]]) -> None:
        super().__init__()
        self._hooks = {id(linear.weight): (linear, hook) for linear, hook in hooks.items()}

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS or id(args[0]) not in self._hooks:
            return func(*args, **(kwargs or {}))
        (linear, hook), x = self._hooks[id(args[0])], args[1].mT
        hook(linear, (x,), output := F.linear(x, linear.weight))
        return output.mT


class InputRouted:
    """Llama 4's experts. Each is given every token, times its routing weight, which is 0 for all but one."""

    def __init__(self, module: Any) -> None:
        self.module, self.act_fn = module, module.act_fn

    @staticmethod
    def fits(block: Any) -> bool:
        return type(getattr(block, "experts", None)).__name__ == "Llama4TextExperts" and block.top_k == 1

    @property
    def gate_up_proj(self) -> Tensor:
        return self.module.gate_up_proj.mT

    @property
    def down_proj(self) -> Tensor:
        return self.module.down_proj.mT

    def _spread(self, x: Tensor, experts: Tensor) -> Tensor:
        """From [tokens, K] to [experts * tokens, K]."""
        return (F.one_hot(experts[:, 0], len(self.down_proj)).T[..., None] * x).flatten(0, 1)

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """The module's own forward, with the usual arguments."""
        return self.module(self._spread(x, experts)).view(-1, *x.shape).sum(0) * weights

    def forward_through(self, usual: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def forward(routed: Tensor) -> Tensor:
            routed = routed.view(len(self.down_proj), -1, routed.shape[-1])
            experts = routed.detach().abs().amax(2).argmax(0)[:, None]
            return self._spread(usual(routed.sum(0), experts, routed.new_ones(experts.shape)), experts)

        return forward
