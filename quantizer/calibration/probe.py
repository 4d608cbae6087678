"""Finds a layer's fused groups among transformers' modules, and watches what passes through them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model_registry import USED_BY_WEIGHT
from quantizer.checkpoint import Reader
from quantizer.core import QuantizeError
from quantizer.layerwise import InputRouted, Skeleton, WeightProducts, replaced_forward
from quantizer.model import Group, Model, is_transposed_linear


class Visit(NamedTuple):
    """The tokens that one expert was given."""

    expert: int
    routing: Tensor  # [tokens, 1]
    inputs: Tensor
    gate_up: Tensor
    inner: Tensor
    outputs: Tensor  # before the routing weight


class Probe:
    """One loaded layer. Groups that transformers runs in some other way are not found, and stay unmeasured."""

    def __init__(self, skeleton: Skeleton, layer: nn.Module, groups: list[Group]) -> None:
        modules = {skeleton.path(module): module for module in layer.modules()}
        self.linears: dict[Group, list[nn.Linear]] = {}
        self.expert_groups: dict[tuple[int, bool], Group] = {}  # by expert, and whether it is the down projection
        for group in groups:
            if group.target.expert is not None:
                self.expert_groups[group.target.expert, group.target.rule.part == "down"] = group
                continue
            keys = [skeleton.renamed.get(matrix.tensor.name, "").removesuffix(".weight") for matrix, _ in group.members]
            found: list[Any] = [module for key in dict.fromkeys(keys) if _is_linear(module := modules.get(key))]
            if found:
                self.linears[group] = found
        stacks: list[Any] = [module for module in modules.values() if _is_plain_experts(module)]
        stacks += [InputRouted(block.experts) for block in modules.values() if InputRouted.fits(block)]
        self.experts: Any = stacks[0] if len(stacks) == 1 and self.expert_groups else None

    @property
    def gate_up(self) -> Tensor:
        """The experts' first matrices [experts, N, K], which may have no gate."""
        return self.experts.gate_up_proj if hasattr(self.experts, "gate_up_proj") else self.experts.up_proj

    def inner(self, gate_up: Tensor) -> Tensor:
        if not hasattr(self.experts, "gate_up_proj"):
            return self.experts.act_fn(gate_up)
        return getattr(self.experts, "_apply_gate", partial(_gated, self.experts))(gate_up)

    def weights(self, group: Group, reader: Reader) -> list[Tensor] | None:
        """Each matrix's part of the loaded parameters. None if transformers holds the rows in another order."""
        if (expert := group.target.expert) is None:
            held = [weight_of(linear).data for linear in self.linears[group]]
        else:
            held = [(self.gate_up if group.shares_layer_input else self.experts.down_proj).data[expert]]
        rows = [matrix.rows for matrix in group.matrices]
        views = list(held[0].split(rows)) if len(held) == 1 and len(held[0]) == sum(rows) else held
        if [view.shape for view in views] != [(count, group.columns) for count in rows]:
            return None
        samples = (reader.rows(matrix, 1, 2) for matrix in group.matrices)
        # Not exactly equal: a quantized row that is decoded by itself may be rounded differently.
        alike = ((v[1:2] - row).norm() <= 0.01 * row.norm() for v, row in zip(views, samples, strict=True))
        return views if all(alike) else None

    @contextmanager
    def watching(
        self,
        on_linear: Callable[[Group, nn.Linear, Tensor, Tensor], None],
        on_expert: Callable[[Visit], None] | None = None,
        on_routing: Callable[[Tensor, Tensor, Tensor], None] | None = None,
        on_mixture: Callable[[Tensor], None] | None = None,
    ) -> Iterator[None]:
        """`on_routing` gets what goes into the experts, and `on_mixture` the weighted sum of their outputs."""

        def run_experts(*args: Tensor, **kwargs: Tensor) -> Tensor:
            mixture = self._run_experts(on_expert, on_routing, *args, **kwargs)
            if on_mixture:
                on_mixture(mixture)
            return mixture

        def hook(group: Group, module: nn.Linear, args: tuple[Tensor, ...], output: Tensor) -> None:
            on_linear(group, module, args[0].flatten(0, -2), output)

        with ExitStack() as stack:
            for group, linears in self.linears.items():
                for linear in linears:
                    stack.callback(linear.register_forward_hook(partial(hook, group)).remove)
            uncalled = (group for group in self.linears if group.name.endswith(USED_BY_WEIGHT))
            if hooks := {self.linears[group][0]: partial(hook, group) for group in uncalled}:
                stack.enter_context(WeightProducts(hooks))
            if self.experts is not None:
                self._check_experts()
            if isinstance(self.experts, InputRouted):
                stack.enter_context(replaced_forward(self.experts.module, self.experts.forward_through(run_experts)))
            elif self.experts is not None:
                stack.enter_context(replaced_forward(self.experts, run_experts))
            yield

    def _run_experts(
        self,
        on_expert: Callable[[Visit], None] | None,
        on_routing: Callable[[Tensor, Tensor, Tensor], None] | None,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
    ) -> Tensor:
        if on_routing:
            on_routing(hidden_states, top_k_index, top_k_weights)
        order = top_k_index.flatten().argsort(stable=True)
        counts = top_k_index.flatten().bincount().tolist()
        tokens, routings = (
            (order // top_k_index.shape[1]).split(counts),
            top_k_weights.flatten()[order, None].split(counts),
        )
        weighted = []
        for expert, inputs in enumerate(hidden_states[torch.cat(tokens)].split(counts)):
            if len(inputs):
                inner = self.inner(gate_up := F.linear(inputs, self.gate_up[expert]))
                outputs = F.linear(inner, self.experts.down_proj[expert])
                if on_expert:
                    on_expert(Visit(expert, routings[expert], inputs, gate_up, inner, outputs))
                weighted.append(outputs * routings[expert].to(outputs.dtype))
        # Gathered, not scattered: a GPU adds scattered values in no fixed order.
        return torch.cat(weighted)[order.argsort()].view(*top_k_index.shape, -1).sum(1)

    def _check_experts(self) -> None:
        down = self.experts.down_proj
        x = torch.linspace(-1, 1, 2 * down.shape[1], device=down.device).mul(997).sin().view(2, -1).to(down.dtype)
        routing = x.new_zeros(2, 1, dtype=torch.long), x.new_full((2, 1), 0.5)
        ours, theirs = self._run_experts(None, None, x, *routing).float(), self.experts(x, *routing).float()
        if (ours - theirs).norm() > 0.03 * theirs.norm():
            raise QuantizeError(
                f"{type(self.experts).__name__} works in a way that calibration does not know; use --imatrix"
            )


def _is_linear(module: Any) -> bool:
    """Falcon's differs only in how it adds its bias."""
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear" or is_transposed_linear(module)


def weight_of(linear: nn.Linear) -> Tensor:
    """[N, K]"""
    return linear.weight.T if is_transposed_linear(linear) else linear.weight


def _gated(experts: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return experts.act_fn(gate) * up


def _is_plain_experts(module: nn.Module) -> bool:
    weights = dict(module.named_parameters(recurse=False))
    usual = weights.keys() in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
    return usual and getattr(module, "is_transposed", None) is False


def groups_by_layer(model: Model) -> dict[int, list[Group]]:
    layers: dict[int, list[Group]] = defaultdict(list)
    for group in model.groups:
        if group.target.place.stack == "layers" and group.target.role != "mtp":
            layers[group.target.place.layer].append(group)
    return layers
