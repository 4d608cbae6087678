"""A scheme is data: values x scales x an optional input transform."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

import torch
from torch import Tensor

from .codecs.scalar.scales import BlockScales, Scales, TensorSpec
from .codecs.scalar.values import Float8, Values
from .errors import SchemeError
from .hadamard.reference import ROTATION, rotate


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
class Scheme:
    """A weight format. Two schemes are equal when their bytes mean the same."""

    name: str = field(compare=False)
    values: Values
    scales: Scales
    rotated: bool = field(default=False, kw_only=True)
    search: Search = field(default=Search(), compare=False, kw_only=True)
    summary: str = field(default="", compare=False, kw_only=True)
    aliases: tuple[str, ...] = field(default=(), compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.values, Float8) != isinstance(self.scales, BlockScales):
            raise SchemeError(f"{self.name}: Float8 values and BlockScales only go with each other")
        if self.rotated and isinstance(self.values, Float8):
            raise SchemeError(f"{self.name}: Float8 values cannot be rotated")
        if not 1 <= len(self.search.steps) <= 255:
            raise SchemeError(f"{self.name}: the search needs 1 to 255 steps")

    def __hash__(self) -> int:
        """Cheap, since planning asks for it millions of times."""
        return self.values.bits << 16 | self.scales.group << 1 | self.rotated

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The float32 matrix that a module's tensors, keyed by suffix, stand for."""
        weight = self.values._decode(tensors[self._codes_name])
        scales = self.scales._decode(tensors)
        columns = weight.shape[1]
        group = self.scales.group or columns
        if columns % group:
            weight *= scales.repeat_interleave(group, 1)[:, :columns]
        else:
            weight.unflatten(1, (-1, group)).mul_(scales[..., None])
        if self.rotated:
            weight = rotate(weight) / tensors["weight_balance"].float()
        return weight

    @property
    def _codes_name(self) -> str:
        return "weight" if isinstance(self.values, Float8) else "weight_packed"

    @property
    def _column_multiple(self) -> int:
        """What a matrix's width must divide by."""
        if isinstance(self.scales, BlockScales):
            return 1
        return math.lcm(self.scales.group, ROTATION if self.rotated else 1)

    @property
    def _nominal_bits(self) -> float:
        rows = columns = 1 << 20
        return self._bytes(rows, columns) * 8 / (rows * columns)

    def _bytes(self, rows: int, columns: int) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self._tensors(rows, columns).values())

    def _tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        dtype = torch.float8_e4m3fn if isinstance(self.values, Float8) else torch.uint8
        specs = {self._codes_name: TensorSpec(dtype, (rows, columns * self.values.bits // 8))}
        specs |= self.scales._tensors(rows, columns)
        if self.rotated:
            specs["weight_balance"] = TensorSpec(torch.float16, (columns,), 0)
        return specs


def describe(scheme: Scheme) -> dict[str, Any]:
    """All that a reader needs to decode the scheme, as JSON."""
    return {
        "values": {"kind": scheme.values.kind, **asdict(scheme.values)},
        "scales": {"kind": scheme.scales.kind, **asdict(scheme.scales)},
        "rotation": ROTATION if scheme.rotated else 0,
    }


def from_description(name: str, description: Mapping[str, Any]) -> Scheme:
    def build(part: str, kinds: Any) -> Any:
        fields = dict(description[part])
        return {kind.kind: kind for kind in get_args(kinds)}[fields.pop("kind")](**fields)

    try:
        rotated = {0: False, ROTATION: True}[description["rotation"]]
        return Scheme(name, build("values", Values), build("scales", Scales), rotated=rotated)
    except (KeyError, TypeError, ValueError) as error:
        raise SchemeError(f"the description of scheme {name!r} is not understood ({error})") from error
