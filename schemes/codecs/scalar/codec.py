"""The steps of the scale search: fit a scale, propose storable ones near it, pick the best."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from schemes.backends import implementation
from schemes.codecs.base import BlockQuantizer, Codec, Hints, KernelFormat, TensorSpec
from schemes.packing import pack

from .scales import E8M0Scales, GroupScales
from .values import Integers, Table

# LDLQ moves weights after their scales were fitted, so it tries more steps and leaves the row scales room.
_WIDER_STEPS, _HEADROOM = (-2, 3), 1.1


@dataclass(frozen=True)
class Search:
    """The bounds of the scale search.

    Each target maps a group's extreme weight to that fraction of the highest value (of the lowest, if
    negative), and the scale is refitted by least squares; with no target the extreme maps to the end of the
    range. The best scale is then rounded to its stored type, and each of `steps` from there is tried.
    """

    targets: tuple[float, ...] = ()
    steps: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class ScalarCodec(Codec):
    values: Table | Integers
    scales: GroupScales
    search: Search = field(compare=False)
    kind = "scalar"
    decodes_by_row = True

    @property
    def tile(self) -> tuple[int, int]:
        return 1, self.scales.group

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        codes = TensorSpec(torch.uint8, (rows, columns * self.values.bits // 8))
        return {"weight_packed": codes, **self.scales.tensors(rows, columns)}

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        groups = self.values.decode(tensors["weight_packed"]).unflatten(1, (-1, self.scales.group))
        return groups.mul_(self.scales.decode(tensors)[..., None]).flatten(1)

    def encode(self, x: Tensor, hints: Hints) -> dict[str, Tensor]:
        search = _ScaleSearch(self, hints)
        ideal = search.fit(x, hints.importance)
        outer = search.outer_scales(ideal)
        proposed, candidates = search.propose(ideal, outer, self.search.steps)
        choice, codes = search.backend.pick(x, hints.importance, self.values, candidates)
        return outer | {"weight_packed": pack(codes, self.values.bits), "weight_scale": _chosen(proposed, choice)}

    @property
    def gains_from_estimates(self) -> bool:
        return not isinstance(self.scales, E8M0Scales)

    def block_quantizer(self, x: Tensor, hints: Hints) -> BlockQuantizer:
        return _GroupQuantizer(self, x, hints)

    def column_order(self, power: Tensor) -> Tensor:
        """Largest first inside each group too."""
        order = super().column_order(power).view(-1, self.scales.group)
        return order.gather(1, power[order].argsort(descending=True, stable=True)).flatten()

    @property
    def kernel_format(self) -> KernelFormat:
        return KernelFormat(self.values.kind, self.bits, self.scales.kind, self.scales.group, self.values.entries)

    def kernel_scales(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        scales = tensors["weight_scale"]
        ones = scales.new_ones(*scales.shape[:2], 1, dtype=torch.float32)
        return scales, self.scales.scaled(ones, tensors)[..., 0] * self.values.unit


@cache
def _on_device(steps: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(steps, dtype=torch.int32, device=device).view(-1, 1, 1)


def _chosen(proposed: Tensor, choice: Tensor) -> Tensor:
    if len(proposed) == 1:
        return proposed[0]
    # float8 has no gather, so go through integers of the same width.
    as_integers = proposed.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[proposed.itemsize])
    return as_integers.gather(0, choice[None].long()).view(proposed.dtype)[0]


class _ScaleSearch:
    def __init__(self, codec: ScalarCodec, hints: Hints) -> None:
        self.values, self.scales, self._amax = codec.values, codec.scales, hints.amax
        self.backend = implementation(__package__, hints.backend)
        low, high = self.values.range
        self._end = low if self.scales.signed and -low > high else high
        self._targets = tuple(t * (high if t > 0 else -low) for t in codec.search.targets)

    def fit(self, x: Tensor, importance: Tensor) -> Tensor:
        ideal = self.backend.fit(x, importance, self.values, self.scales.group, self._targets)
        if self._targets:
            return ideal
        low, high = self.values.range
        if not self.scales.signed and -low > high:  # No sign can turn the longer side to the extreme.
            return torch.where(ideal < 0, ideal / low, ideal / high)
        return ideal.div_(self._end)

    def outer_scales(self, ideal: Tensor) -> dict[str, Tensor]:
        return self.scales.outer(ideal, None if self._amax is None else self._amax / abs(self._end))

    def propose(self, ideal: Tensor, outer: dict[str, Tensor], steps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Storable scales [steps, N, groups] near the ideal ones, as stored and as float32."""
        proposed = self.scales.propose(ideal, _on_device(steps, ideal.device), outer)
        return proposed, self.scales.decode(outer | {"weight_scale": proposed})


class _GroupQuantizer(BlockQuantizer):
    """Searches a group's scale with LDLQ inside the group too."""

    def __init__(self, codec: ScalarCodec, x: Tensor, hints: Hints) -> None:
        self._search = _ScaleSearch(codec, hints)
        self._outer = self._search.outer_scales(self._search.fit(x, hints.importance) * _HEADROOM)
        self._steps = tuple(dict.fromkeys(codec.search.steps + (_WIDER_STEPS if codec.search.targets else ())))
        self._scales, self._codes = list[Tensor](), list[Tensor]()

    def round(self, block: Tensor, within: Tensor, cost: Tensor) -> None:
        search = self._search
        proposed, candidates = search.propose(search.fit(block.T.contiguous(), cost), self._outer, self._steps)
        choice, codes = search.backend.pick_with_ldlq(block, within, cost, search.values, candidates[..., 0])
        self._scales.append(_chosen(proposed[..., 0], choice))
        self._codes.append(codes)

    def tensors(self, order: Tensor) -> dict[str, Tensor]:
        packed = pack(torch.cat(self._codes)[order.argsort()].T.contiguous(), self._search.values.bits)
        scales = torch.stack(self._scales).view(torch.uint8)[order[:: self._search.scales.group].argsort()]
        return self._outer | {
            "weight_packed": packed,
            "weight_scale": scales.view(self._scales[0].dtype).T.contiguous(),
        }
