"""What the source's layer computes, kept as the target for the quantized one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quantizer.layerwise import LoadedLayer
from quantizer.model import Group

from .probe import Probe

# A fused group, or one projection of all the routed experts.
Site = Group | Literal["gate_up", "down"]
_MISFIT = 0.1  # of a layer's update, up to which it counts as the sum of its blocks' outputs


class Event(NamedTuple):
    """A batch has reached a site."""

    site: Site
    inputs: Tensor  # [tokens, K]; for the experts, what goes into their gate and up
    outputs: Tensor | None  # [tokens, N], if the site is a block's last: an output or a down projection
    routing: tuple[Tensor, Tensor] | None = None  # each token's experts and their weights


@contextmanager
def tapped(probe: Probe, on_event: Callable[[Event], None]) -> Iterator[None]:
    routed: list[Event] = []

    def linear(group: Group, module: nn.Linear, inputs: Tensor, outputs: Tensor) -> None:
        if module is probe.linears[group][0]:
            last = group.target.rule.part in ("o", "down") and len(probe.linears[group]) == 1
            on_event(Event(group, inputs, outputs.flatten(0, -2) if last else None))

    def routing(inputs: Tensor, experts: Tensor, weights: Tensor) -> None:
        routed[:] = [Event("gate_up", inputs, None, (experts, weights))]
        on_event(routed[0])

    def mixture(outputs: Tensor) -> None:
        on_event(routed.pop()._replace(site="down", outputs=outputs))

    with probe.watching(linear, on_routing=routing, on_mixture=mixture):
        yield


class Trace:
    """Making it passes the source's batches through the layer."""

    def __init__(self, probe: Probe, source: LoadedLayer) -> None:
        self.layer_inputs = [call.args[0] for call in source.calls()]
        self.batch_tokens = [inputs.shape[:2].numel() for inputs in self.layer_inputs]
        # By batch, on the CPU: the outputs of a block's last site, and the inputs of the others.
        self.values: dict[Site, list[Tensor]] = defaultdict(list)
        self.last_in_block: list[Site] = []
        self._first_inputs: dict[Site, Tensor] = {}
        with tapped(probe, self._record):
            outputs = source.run()
        # The sites in the order of their use. Those that read the same input are one stage.
        stages: dict[object, list[Site]] = defaultdict(list)
        for site, inputs in self._first_inputs.items():
            stages[site if site in self.last_in_block else inputs.data_ptr()].append(site)
        self.stages = list(stages.values())
        self._first_inputs.clear()
        # A site that does not see each token once has no counterpart to compare with.
        self.values = {site: own for site, own in self.values.items() if list(map(len, own)) == self.batch_tokens}
        self.residual_gain = self._residual_gain(tree_leaves(outputs[0])[0])

    def _record(self, event: Event) -> None:
        if event.site not in self._first_inputs:
            self._first_inputs[event.site] = event.inputs
            self.last_in_block += [] if event.outputs is None else [event.site]
        self.values[event.site].append((event.inputs if event.outputs is None else event.outputs).to("cpu", copy=True))

    def _residual_gain(self, output: Tensor) -> float | None:
        """What the blocks' outputs are multiplied by as they join the residual stream. None if more happens to them."""
        first = self.layer_inputs[0]
        blocks = [self.values[site][0] for site in self.last_in_block if site in self.values]
        if not blocks or any(block.shape != (self.batch_tokens[0], *first.shape[2:]) for block in blocks):
            return None
        added, update = torch.stack(blocks).float().sum(0), (output.float() - first.float()).flatten(0, 1).cpu()
        gain = ((added * update).sum(1) / added.square().sum(1)).nanmedian()
        misfit = ((update - gain * added).norm(dim=1) / update.norm(dim=1)).nanmedian()
        return float(gain) if misfit < _MISFIT else None
