"""The quantized linear and experts modules, which an integration wraps. Each is loaded, repacked, then run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .codecs.base import TensorSpec
from .errors import BadTensor, SchemeError
from .kernels import ops
from .kernels.device import uses_triton
from .kernels.moe import Activation, Experts
from .kernels.repack import Packed, prepare, scheme_key
from .scheme import INPUT_VECTOR, Scheme

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_PACKED = Packed._fields[2:]  # its tensors


class Rows(NamedTuple):
    """A run of a checkpoint matrix's rows, and where it starts in the module's fused matrix."""

    source: int
    target: int
    length: int


def stored_specs(scheme: Scheme | None, rows: int, columns: int) -> dict[str, TensorSpec]:
    """No scheme means plain floats."""
    return scheme.tensors(rows, columns) if scheme else {"weight": TensorSpec(torch.bfloat16, (rows, columns))}


class Bank(nn.Module):
    """`count` matrices [N, K] of one scheme. With `shared_input` they have one input vector between them."""

    def __init__(
        self, scheme: Scheme | None, count: int, shape: tuple[int, int], dtype: torch.dtype, shared_input: bool = False
    ) -> None:
        super().__init__()
        self.scheme, self.shape, self._key, self._columns = scheme, shape, scheme_key(scheme), shape[1]
        self._specs, self._seen = stored_specs(scheme, *shape), set[tuple[str, int]]()
        self._repacked = False
        self.staged: dict[str, Tensor] = {}
        for suffix, spec in self._specs.items():
            if scheme and scheme.codec.decodes_by_row and spec.row_span != 1 and suffix != INPUT_VECTOR:
                spec = self._specs[suffix] = spec._replace(shape=(shape[0], spec.shape[-1]), row_span=1)
            slots = 1 if shared_input and suffix == INPUT_VECTOR else count
            # Ones, so that dummy weights divide by no zero.
            self.staged[suffix] = torch.ones(slots, *spec.shape, dtype=spec.dtype if scheme else dtype)
        # The bulk keeps its names when it is repacked, since a server offloads parameters by name.
        self._names = {suffix: suffix for suffix in self._specs} | {next(iter(self._specs)): "codes"}
        self._names |= {"weight_scale": "scales"} if "weight_scale" in self._specs else {}

    @property
    def device(self) -> torch.device:
        """Until it is repacked."""
        return next(iter(self.staged.values())).device

    def make_offloadable(self) -> None:
        """Registers the bulk as parameters before it is loaded. Some loaders would then take those for missing."""
        for suffix in (suffix for suffix, name in self._names.items() if name in _PACKED):
            self.staged[suffix] = nn.Parameter(self.staged[suffix], requires_grad=False)
            setattr(self, self._names[suffix], self.staged[suffix])

    def load(
        self, slot: int, suffix: str, tensor: Tensor, shape: tuple[int, int], runs: Iterable[Rows], rank: int = 0
    ) -> None:
        """Takes one tensor of a checkpoint's matrix of that `shape`. If that is wider, `rank` picks the columns."""
        stored = stored_specs(self.scheme, *shape).get(suffix)
        # Block scales and plain weights may come in any of the usual floats.
        dtypes = () if stored is None else _FLOATS if stored.dtype in _FLOATS[:2] else (stored.dtype,)
        if stored is None or tensor.shape != stored.shape or tensor.dtype not in dtypes:
            needed = f"{stored.dtype} {list(stored.shape)}" if stored else "no such tensor"
            raise BadTensor(f"is {tensor.dtype} {list(tensor.shape)}, but the model needs {needed}")
        slot %= len(self.staged[suffix])
        target, span = self.staged[suffix][slot], self._specs[suffix].row_span
        if stored.by_column and shape[1] != self._columns:
            tensor = tensor.narrow(-1, rank * target.shape[-1], target.shape[-1])
        if not span:
            if (suffix, slot) in self._seen and not torch.equal(target.cpu(), tensor.cpu()):
                raise BadTensor("differs between matrices that share an input")
            self._seen.add((suffix, slot))
            target.copy_(tensor)
            return
        if span != stored.row_span:
            tensor = tensor.view(len(tensor), -1).repeat_interleave(stored.row_span or shape[0], 0)[: shape[0]]
        multiple = math.lcm(span, self.scheme.shape_multiple[0] if self.scheme else 1)
        for source, first, length in runs:
            if source % multiple or first % multiple:
                raise SchemeError(f"is cut or fused inside a run of {multiple} rows; choose another parallel size")
            count = -(-length // span)
            target.narrow(0, first // span, count).copy_(tensor.narrow(0, source // span, count))

    def decoded(self, slot: int, rows: int) -> Tensor:
        """float32: the first rows of a matrix that has been loaded and is not yet repacked."""
        own = {suffix: tensor[slot % len(tensor)] for suffix, tensor in self.staged.items()}
        own = {s: t[: -(-rows // span)] if (span := self._specs[s].row_span) else t for s, t in own.items()}
        return self.scheme.decode(own) if self.scheme else own["weight"].to(torch.float32, copy=True)

    def repack(self, int8: bool = False) -> None:
        """As parameters, so that a server can count, move and offload them. `int8` is for the activations."""
        on_kernels = uses_triton(self.device)
        tensors, self.staged = {suffix: tensor.data for suffix, tensor in self.staged.items()}, {}
        self._repacked = self.scheme is None or (on_kernels and self.scheme.has_kernels)
        if self._repacked:
            tensors = dict(zip(_PACKED, prepare(self.scheme, tensors, self._columns, int8).tensors(), strict=True))
        for name, tensor in tensors.items():
            self.register_parameter(self._names.get(name, name), nn.Parameter(tensor, requires_grad=False))

    def packed(self, x: Tensor) -> Packed:
        """What multiplies `x`. Without a kernel for the scheme, that is decoded for each use."""
        if self._repacked:
            return Packed(self._key, self._columns, *[getattr(self, name) for name in _PACKED])
        tensors = [getattr(self, name) for name in self._names.values()]
        dtype = x.dtype if uses_triton(x.device) else torch.float32
        return prepare(None, {"weight": ops.decode(tensors, self._key, self._columns, dtype)}, self._columns)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """[ids, K] of the first matrix, if the scheme's rows are independent."""
        if self._repacked:
            return ops.rows(ids, [getattr(self, name) for name in _PACKED], self._key, self._columns, dtype)
        own = [getattr(self, name) for name in self._names.values()]
        own = [
            tensor[:, ids] if spec.row_span else tensor for tensor, spec in zip(own, self._specs.values(), strict=True)
        ]
        return ops.decode(own, self._key, self._columns, dtype)[0]


class QuantizedLinear(nn.Module):
    """One rank's share of a fused matrix, which is loaded through `bank`."""

    def __init__(self, scheme: Scheme, in_features: int, out_features: int) -> None:
        super().__init__()
        self.bank = Bank(scheme, 1, (out_features, in_features), torch.float32)
        self.counters: Tensor

    def repack(self, int8: bool = False) -> None:
        self.bank.repack(int8)
        self.register_buffer("counters", ops.split_k_counters(next(self.parameters()).device), persistent=False)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.bank.packed(x), bias, self.counters)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """[..., K]: the matrix as an embedding."""
        return self.bank.rows(ids.flatten(), dtype).view(*ids.shape, self.bank.shape[1])


class QuantizedExperts(nn.Module):
    """One rank's share of a layer's routed experts: for each of the two GEMMs, a bank for each scheme."""

    def __init__(
        self,
        schemes: Mapping[tuple[int, str], Scheme],  # by expert, and gate, up or down; any other is plain floats
        local: Sequence[bool],  # for each of the layer's experts, whether this rank holds it
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        dtype: torch.dtype,
        tp_size: int = 1,
        tp_rank: int = 0,
    ) -> None:
        super().__init__()
        self.activation, self.experts, self._local, self._rank = activation, len(local), local, tp_rank
        self._sizes, self._share = (hidden_size, intermediate_size), intermediate_size // tp_size
        self.places: dict[tuple[int, str], tuple[Bank, int]] = {}
        self.awaited: set[tuple[int, str, str]] = set()  # expert, part and suffix
        self.gate_up: Any = nn.ModuleList()
        self.down: Any = nn.ModuleList()
        self.local: Tensor
        first = ("gate", "up") if activation.gated else ("up",)
        for banks, parts, shape in (
            (self.gate_up, first, (len(first) * self._share, hidden_size)),
            (self.down, ("down",), (hidden_size, self._share)),
        ):
            members: dict[Scheme | None, list[int]] = defaultdict(list)
            for expert in itertools.compress(itertools.count(), local):
                members[schemes.get((expert, parts[0]))].append(expert)
            for scheme, experts in members.items():
                banks.append(bank := Bank(scheme, len(experts), shape, dtype, shared_input=banks is self.gate_up))
                self.places |= {(e, part): (bank, slot) for slot, e in enumerate(experts) for part in parts}
                self.awaited.update(itertools.product(experts, parts, bank.staged))

    def load(self, expert: int, part: str, suffix: str, tensor: Tensor) -> bool:
        """Takes a tensor of a whole matrix. False if another rank holds that expert."""
        if (place := self.places.get((expert, part))) is None:
            return False
        (hidden, intermediate), share = self._sizes, self._share
        first = share if part == "up" and self.activation.gated else 0
        shape, run = (intermediate, hidden), Rows(self._rank * share, first, share)
        if part == "down":
            shape, run = (hidden, intermediate), Rows(0, 0, hidden)
        place[0].load(place[1], suffix, tensor, shape, [run], self._rank)
        self.awaited.discard((expert, part, suffix))
        return True

    def repack(self, int8: bool = False) -> None:
        for bank in (*self.gate_up, *self.down):
            bank.repack(int8)
            own = {expert: slot for (expert, _), (holder, slot) in self.places.items() if holder is bank}
            device = next(bank.parameters()).device
            slots = torch.tensor([own.get(e, -1) for e in range(self.experts)], dtype=torch.int32, device=device)
            bank.register_buffer("slots", slots, persistent=False)
        self.register_buffer("local", slots.new_tensor(self._local) - 1, persistent=False)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        gate_up, down = [[(bank.packed(x), bank.slots) for bank in banks] for banks in (self.gate_up, self.down)]
        return ops.routed_experts(x, topk_weights, topk_ids, Experts(gate_up, down, self.local, self.activation))


def banks_of(module: nn.Module) -> list[Bank]:
    return [bank for bank in module.modules() if isinstance(bank, Bank)]
