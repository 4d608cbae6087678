"""A scheme is a codec, with an optional transform on the input features and another on the output features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from torch import Tensor

from .codecs.base import Codec, TensorSpec
from .codecs.fp8 import BlockScales, Float8, Fp8Codec
from .codecs.scalar.codec import ScalarCodec, Search
from .codecs.scalar.scales import GroupScales
from .codecs.scalar.values import Integers, Table
from .codecs.trellis.codec import TrellisCodec
from .errors import SchemeError
from .transforms import BalancedHadamard, SignedHadamard, Transform

INPUT_VECTOR, OUTPUT_VECTOR = "weight_balance", "weight_output_balance"
_ROTATED = BalancedHadamard()


@dataclass(frozen=True)
class Scheme:
    """A weight format: from `values` and `scales`, or from a codec. Two are equal when their bytes mean the same."""

    name: str = field(compare=False)
    values: Table | Integers | Float8 | Codec = field(compare=False)
    scales: GroupScales | BlockScales | None = field(default=None, compare=False)
    _: KW_ONLY
    rotated: bool | None = field(default=None, compare=False)  # switches the built-in input transform
    search: Search = field(default=Search(), compare=False)
    summary: str = field(default="", compare=False)
    aliases: tuple[str, ...] = field(default=(), compare=False)
    input_transform: Transform | None = None
    output_transform: Transform | None = None
    codec: Codec = field(init=False, repr=False)

    def __post_init__(self) -> None:
        transform = self.input_transform
        if self.rotated is not None and transform in (None, _ROTATED):
            transform = _ROTATED if self.rotated else None
        elif self.rotated:
            raise SchemeError(f"{self.name}: pass `rotated` or an `input_transform`, not both")
        vars(self).update(codec=self._codec(), input_transform=transform, rotated=transform == _ROTATED)
        if self.codec.ragged and (transform or self.output_transform):
            raise SchemeError(f"{self.name}: FP8 and other codecs with ragged edges cannot be rotated")
        if self.codec.needs_amax and self.output_transform:
            raise SchemeError(f"{self.name}: a transform on the output side leaves no amax for a global scale")
        if not 1 <= len(self.search.steps) <= 255:
            raise SchemeError(f"{self.name}: the search needs 1 to 255 steps")

    def _codec(self) -> Codec:
        match self.values, self.scales:
            case Codec() as codec, None:
                return codec
            case Float8(), BlockScales() as blocks:
                return Fp8Codec(blocks)
            case (Table() | Integers()) as values, GroupScales() as scales:
                return ScalarCodec(values, scales, self.search)
        raise SchemeError(
            f"{self.name}: Float8 values and BlockScales only go with each other, a Table or Integers need group "
            "scales, and a codec takes no scales"
        )

    def __hash__(self) -> int:
        """Cheap, since planning asks for it millions of times."""
        return self.codec.bits << 16 | self.column_alignment

    def decode(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The float32 matrix [N, K] that a module's tensors, keyed by suffix, stand for."""
        weight = self.codec.decode(tensors)
        if self.input_transform:
            weight = self.input_transform.inverse(weight, tensors[INPUT_VECTOR])
        if self.output_transform:
            weight = self.output_transform.inverse(weight.T.contiguous(), tensors[OUTPUT_VECTOR]).T.contiguous()
        return weight

    def tensors(self, rows: int, columns: int) -> dict[str, TensorSpec]:
        specs = self.codec.tensors(rows, columns)
        if self.input_transform:
            specs[INPUT_VECTOR] = TensorSpec(self.input_transform.dtype, (columns,), row_span=0)
        if self.output_transform:
            specs[OUTPUT_VECTOR] = TensorSpec(self.output_transform.dtype, (rows,), by_column=False)
        return specs

    def nbytes(self, rows: int, columns: int) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.tensors(rows, columns).values())

    @property
    def nominal_bits(self) -> float:
        """For each weight of a very large matrix."""
        return self.nbytes(1 << 20, 1 << 20) * 8 / (1 << 40)

    @cached_property
    def row_alignment(self) -> int:
        """A matrix may be cut only at multiples of this many rows."""
        return math.lcm(self.codec.tile[0], self.output_transform.size if self.output_transform else 1)

    @cached_property
    def column_alignment(self) -> int:
        return math.lcm(self.codec.tile[1], self.input_transform.size if self.input_transform else 1)

    @cached_property
    def shape_multiple(self) -> tuple[int, int]:
        """What a whole matrix's rows and columns must divide by."""
        return (1, 1) if self.codec.ragged else (self.row_alignment, self.column_alignment)

    def takes(self, rows: int, columns: int) -> bool:
        return rows % self.shape_multiple[0] == columns % self.shape_multiple[1] == 0

    @property
    def has_independent_rows(self) -> bool:
        """Whether a row decodes without the others, as an embedding's must."""
        return self.codec.decodes_by_row and not self.output_transform

    @cached_property
    def codes_suffix(self) -> str:
        return next(iter(self.codec.tensors(*self.codec.tile)))

    def matrix_shape(self, codes_shape: Sequence[int]) -> tuple[int, int]:
        """[N, K], from the shape of the tensor that holds the codes."""
        rows, columns = self.codec.tile
        tile = self.codec.tensors(rows, columns)[self.codes_suffix]
        return codes_shape[0] * tile.row_span, codes_shape[-1] * columns // tile.shape[-1]

    @property
    def has_kernels(self) -> bool:
        """They know each codec with its built-in transforms only."""
        if isinstance(self.codec, TrellisCodec):
            return type(self.input_transform) is type(self.output_transform) is SignedHadamard
        fused = self.input_transform in (None, _ROTATED) and not self.output_transform
        return fused and self.codec.kernel_format is not None
