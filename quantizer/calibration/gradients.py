"""What the gradients say about one layer: how much each token matters, and each output feature."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from quantizer.core import write_durably
from quantizer.model import Group
from schemes.encoding import Statistics
from schemes.importance import floored
from schemes.ldlq import OUTPUT_BLOCK

from .probe import Probe, Visit, weight_of

# An expert's outputs also count alike, for so many tokens and this share of its own: other text wakes other neurons.
_PRIOR_TOKENS, _LEAST_PRIOR = 32, 0.2
_DIAGONAL_SHARE, _DAMPING = 0.15, 0.1
_MIXTURE = "experts"


class Flow(NamedTuple):
    """One batch through one of a group's modules."""

    group: Group
    member: int
    weight: Tensor  # [N, K]
    inputs: Tensor  # [tokens, K]
    gradient: Tensor  # float32 [tokens, N], at the outputs
    squares: Tensor  # of the gradient


@contextmanager
def watching_gradients(
    probe: Probe, on_flow: Sequence[Callable[[Flow], None]], on_mixture: Callable[[Tensor], None] | None
) -> Iterator[None]:
    def watch(group: Group, member: int, weight: Tensor, inputs: Tensor, outputs: Tensor) -> None:
        def arrived(gradient: Tensor) -> None:
            gradient = gradient.flatten(0, -2).float()
            flow = Flow(group, member, weight, inputs.detach(), gradient, gradient.square())
            for add in on_flow:
                add(flow)

        if outputs.requires_grad:
            outputs.register_hook(arrived)

    def linear(group: Group, module: nn.Linear, inputs: Tensor, outputs: Tensor) -> None:
        watch(group, probe.linears[group].index(module), weight_of(module), inputs, outputs)

    def expert(visit: Visit) -> None:
        experts, groups, number = probe.experts, probe.expert_groups, visit.expert
        watch(groups[number, False], 0, probe.gate_up[number], visit.inputs, visit.gate_up)
        watch(groups[number, True], 0, experts.down_proj[number], visit.inner, visit.outputs)

    def mixture(outputs: Tensor) -> None:
        if on_mixture and outputs.requires_grad:
            outputs.register_hook(on_mixture)

    with probe.watching(linear, expert, on_mixture=mixture):
        yield


class GradientSums:
    def __init__(self) -> None:
        # By group and member.
        self._tokens: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._outputs: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        self._blocks: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        self._visits: dict[str, int] = defaultdict(int)

    def add(self, flow: Flow) -> None:
        name, power = flow.group.name, flow.squares.sum(1)
        # Each token counts by |g| |x|. By the square, a few would be all that counts.
        weights = torch.linalg.vector_norm(flow.inputs, dim=1, dtype=torch.float32) / power.sqrt().clamp(min=1e-20)
        self._outputs[name][flow.member] += weights @ flow.squares
        if flow.group.target.expert is not None:
            self._visits[name] += len(power)
            return
        self._tokens[name][flow.member].append(power)
        if len(flow.weight) % OUTPUT_BLOCK == 0:
            blocks = (flow.gradient * weights.sqrt()[:, None]).view(len(power), -1, OUTPUT_BLOCK).transpose(0, 1)
            self._blocks[name][flow.member] += blocks.mT @ blocks

    def add_mixture(self, gradient: Tensor) -> None:
        self._tokens[_MIXTURE][0].append(gradient.flatten(0, -2).float().square().sum(1))

    def save(self, path: Path) -> None:
        found = {}
        for name, members in self._tokens.items():
            if len({len(each) for each in map(torch.cat, members.values())}) == 1:
                found[f"tokens {name}"] = torch.stack([torch.cat(members[m]) for m in sorted(members)]).sum(0)
        for name, sums in self._outputs.items():
            found[f"outputs {name}"] = torch.cat([floored(sums[member]) for member in sorted(sums)])
            if visits := self._visits.get(name):
                found[f"outputs {name}"] += _LEAST_PRIOR + _PRIOR_TOKENS / visits
            if len(blocks := self._blocks[name]) == len(sums):
                found[f"blocks {name}"] = _damped(torch.cat([blocks[member] for member in sorted(blocks)]))
        usable = {key: tensor.cpu() for key, tensor in found.items() if tensor.isfinite().all() and tensor.any()}
        write_durably(path, safetensors.torch.save(usable))


def _damped(blocks: Tensor) -> Tensor:
    diagonals = blocks.diagonal(dim1=1, dim2=2)
    scale = diagonals.mean(1, keepdim=True).clamp(min=1e-30)
    added = _DIAGONAL_SHARE * diagonals / scale + (_DAMPING * diagonals.median(1, keepdim=True).values / scale) + 1e-4
    return blocks * ((1 - _DIAGONAL_SHARE) / scale[..., None]) + added.diag_embed()


class Gradients:
    """What `GradientSums` saved. Where that is nothing, all tokens and outputs count alike."""

    def __init__(self, path: Path, device: torch.device) -> None:
        saved = safetensors.torch.load(path.read_bytes()) if path.exists() else {}
        self._saved, self._device = {key: tensor.to(device) for key, tensor in saved.items()}, device

    def token_weights(self, group: Group | None, tokens: int) -> Tensor:
        """[tokens], with a mean of 1: the squared gradient at a group's outputs, or else at the experts' sum."""
        weights = self._saved.get(f"tokens {group.name if group else _MIXTURE}")
        if weights is None or len(weights) != tokens:
            return torch.ones(tokens, device=self._device)
        return weights / weights.mean()

    def with_outputs(self, group: Group, statistics: Statistics) -> Statistics:
        importance, blocks = (self._saved.get(f"{kind} {group.name}") for kind in ("outputs", "blocks"))
        if importance is None or len(importance) != sum(matrix.rows for matrix in group.matrices):
            return statistics
        return statistics._replace(output_importance=importance / importance.mean(), output_hessian=blocks)
