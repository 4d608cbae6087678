"""Which of a transformers model's modules keep the checkpoint's packed weights, and how each is filled."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from quantizer.checkpoint import Checkpoint, Matrix, Reader, Restored
from quantizer.model import Group, read_model, routes
from schemes import Scheme
from schemes.checks import repack_checked
from schemes.int8 import LEAST_TOKENS
from schemes.kernels.moe import Activation
from schemes.nn import QuantizedExperts, QuantizedLinear, Rows

from .modules import activation_of


def stored(matrix: Matrix, reader: Reader) -> Mapping[str, torch.Tensor]:
    reader.release()
    parts, _ = matrix.stored_rows(0, matrix.rows)
    return matrix.encoding.as_scheme(dict(zip(parts, reader.hosts(list(parts.values())), strict=True)))


class Dense(NamedTuple):
    """A linear layer or an embedding."""

    names: tuple[str, ...]  # of the unquantized checkpoint's tensors that it stands for
    matrix: Matrix
    scheme: Scheme
    is_embedding: bool

    @property
    def nbytes(self) -> int:
        return self.scheme.nbytes(self.matrix.rows, self.matrix.columns)

    def build(self, reader: Reader, dtype: torch.dtype, device: torch.device, int8: bool) -> nn.Module:
        rows, columns = shape = self.matrix.rows, self.matrix.columns
        with device:
            module = QuantizedLinear(self.scheme, columns, rows)
        for suffix, tensor in stored(self.matrix, reader).items():
            module.bank.load(0, suffix, tensor, shape, [Rows(0, 0, rows)])
        repack_checked(module, dtype, (1, LEAST_TOKENS) if int8 else (1,), self.is_embedding, int8=int8)
        return module


class Routed(NamedTuple):
    names: tuple[str, ...]
    groups: list[Group]
    activation: Activation
    top_k: int

    @property
    def nbytes(self) -> int:
        return sum(group.bytes_in(group.source_scheme) for group in self.groups)

    def build(self, reader: Reader, dtype: torch.dtype, device: torch.device, int8: bool) -> nn.Module:
        members = {
            (target.expert or 0, str(target.rule.part)): (matrix, group.source_scheme)
            for group in self.groups
            for matrix, target in group.members
        }
        schemes = {place: scheme for place, (_, scheme) in members.items() if scheme}
        down, local = members[0, "down"][0], [True] * len({expert for expert, _ in members})
        with device:
            module = QuantizedExperts(schemes, local, down.rows, down.columns, self.activation, dtype)
        for place, (matrix, scheme) in members.items():
            tensors = stored(matrix, reader) if scheme else {"weight": reader.rows(matrix, 0, matrix.rows)}
            for suffix, tensor in tensors.items():
                module.load(*place, suffix, tensor)
        repack_checked(module, dtype, (1,), top_k=self.top_k, int8=int8)
        return module


def packed_modules(checkpoint: Checkpoint, model: Any, tensors: Mapping[str, Restored]) -> dict[str, Dense | Routed]:
    """By their paths in `model`, which has no weights. `tensors` are the checkpoint's, as if it were unquantized."""
    state, owners = model.state_dict(), dict[str, list[str]]()
    routed = {name: route for name, route in routes(model, tensors).items() if route.key in state}
    for name, route in routed.items():
        owners.setdefault(route.key.rpartition(".")[0], []).append(name)
    found: dict[str, Dense | Routed] = dict(_experts(checkpoint, model, tensors, owners))
    for name, (key, converter, _) in routed.items():
        path, _, leaf = key.rpartition(".")
        module, tensor = model.get_submodule(path), tensors[name].tensors[0]
        if converter or leaf != "weight" or tensor.shape != state[key].shape or not (scheme := tensor.encoding.scheme):
            continue
        is_embedding = isinstance(module, nn.Embedding) and scheme.has_independent_rows
        if is_embedding or type(module).forward is nn.Linear.forward:
            found[path] = Dense((name,), Matrix(name, tensor.shape[0], tensor.shape[1], tensor), scheme, is_embedding)
    return found


def _experts(
    checkpoint: Checkpoint, model: Any, tensors: Mapping[str, Restored], owners: Mapping[str, list[str]]
) -> Iterator[tuple[str, Routed]]:
    paths = {part.name: path for path, names in owners.items() for name in names for part in tensors[name].tensors}
    layers: dict[str | None, list[Group]] = defaultdict(list)
    for group in (group for groups in read_model(checkpoint).expert_layers().values() for group in groups):
        layers[paths.get(group.matrices[0].tensor.name)].append(group)
    for path, groups in layers.items():
        if path is None or not any(group.source_scheme for group in groups):
            continue
        module = model.get_submodule(path)
        whole = sum(group.weights for group in groups) == sum(value.numel() for value in module.parameters())
        if whole and (activation := activation_of(module, model.config.get_text_config())):
            yield path, Routed(tuple(owners[path]), groups, activation, checkpoint.sizes.top_k or 2)
