"""Linear layers. vLLM's own loader cuts and joins the matrices; it is handed only tensors with one entry a row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantizer.formats.plugin_config import plugin_suffix
from schemes import Scheme
from schemes.kernels import ops
from schemes.kernels.repack import by_rows, prepare

from . import loading
from .served import Served

_BALANCE = "weight_balance"
# Kimi K3 pads this fused matrix with fewer than 16 rows that no checkpoint holds, and clears them in `weight`.
_PADDED = "in_proj_qkvgfab"


class Coverage:
    """Which rows of a layer have been loaded, found by sending a column of ones through vLLM's loader."""

    def __init__(self, layer: Any, rows: int, loader: Any) -> None:
        self._layer, self._loader = layer, loader
        self._marks = nn.Parameter(torch.zeros(rows, 1, device="cpu"), requires_grad=False)
        self._marks.output_dim = 0  # type: ignore[attr-defined]

    def mark(self, name: str, codes: Tensor, shard: tuple[Any, ...]) -> None:
        sizes = getattr(self._layer, "output_sizes", [self._layer.output_size])
        ids: list[Any] = [
            {"q": 0, "k": 1, "v": 2}.get(one, one)
            for one in (shard[0] if shard and isinstance(shard[0], tuple) else shard)
        ]
        # Key and value heads may be replicated, so that a share is larger than the matrix, but never the reverse.
        most = sum(sizes[one] for one in ids) if ids and all(isinstance(one, int) for one in ids) else sum(sizes)
        try:
            if len(codes) > most:
                raise AssertionError
            self._loader(self._marks, torch.ones(len(codes), 1, device="cpu"), *shard)
        except (AssertionError, RuntimeError, IndexError):
            raise loading.misshapen(name, codes, f"{most} rows") from None

    @property
    def complete(self) -> bool:
        padding = 15 if self._layer.prefix.endswith(_PADDED) else 0
        return bool(self._marks[: len(self._marks) - padding].all())


class PackedLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, served: Served) -> None:
        self._scheme, self._served, self._counts = scheme, served, loading.loads_real_weights()
        self._waiting: dict[tuple[Any, ...], dict[str, Tensor]] = {}
        self._rows: dict[tuple[Any, ...], int] = {}
        self._arrived: set[tuple[tuple[Any, ...], str]] = set()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        loading.check_share(layer.prefix, self._scheme, input_size_per_partition, input_size)
        self._columns, self._all_columns, self._loader = input_size_per_partition, input_size, extra["weight_loader"]
        self._coverage = Coverage(layer, sum(output_partition_sizes), self._loader)
        self._specs = loading.row_specs(self._scheme, sum(output_partition_sizes), self._columns)
        whole = loading.row_specs(self._scheme, 1, input_size)
        for suffix, spec in self._specs.items():
            parameter = loading.empty_parameter(spec)
            axes = {} if suffix == _BALANCE else {"output_dim": 0}
            if spec.shape[-1] != whole[suffix].shape[-1]:
                axes["input_dim"] = len(spec.shape) - 1
            set_weight_attrs(parameter, {"weight_loader": partial(self._load, layer, suffix), **axes})
            layer.register_parameter(plugin_suffix(self._scheme, suffix), parameter)
        if layer.prefix.endswith(_PADDED) and not hasattr(layer, "weight"):
            layer.weight = torch.empty(0)

    def _load(self, layer: Any, suffix: str, _parameter: Tensor, loaded: Tensor, shard_id: Any = None) -> None:
        """A scale cannot be checked or spread over the rows before the codes say how many there are."""
        shard = () if shard_id is None else (shard_id,)
        if suffix == self._scheme._codes_name:
            self._coverage.mark(f"{layer.prefix}.{suffix}", loaded, shard)
            self._rows[shard] = len(loaded)
        if shard not in self._rows:
            self._waiting.setdefault(shard, {})[suffix] = loaded.clone()
            return
        for name, tensor in {suffix: loaded, **self._waiting.pop(shard, {})}.items():
            self._store(layer, name, tensor, shard)

    def _store(self, layer: Any, suffix: str, tensor: Tensor, shard: tuple[Any, ...]) -> None:
        rows, name = self._rows[shard], f"{layer.prefix}.{suffix}"
        loading.check_tensor(name, tensor, self._scheme._tensors(rows, self._all_columns)[suffix])
        parameter = getattr(layer, plugin_suffix(self._scheme, suffix))
        if suffix != _BALANCE:
            self._loader(parameter, by_rows(self._scheme, suffix, tensor, rows), *shard)
        elif any(earlier == _BALANCE for _, earlier in self._arrived):
            loading.check_balance(name, parameter.data, tensor)
        else:
            parameter.data.copy_(tensor.split(self._columns)[layer.tp_rank if len(tensor) > self._columns else 0])
        self._arrived.add((shard, suffix))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.prefix)
        absent = {suffix for shard in self._rows for suffix in self._specs if (shard, suffix) not in self._arrived}
        if self._counts and (absent or not self._coverage.complete):
            raise loading.missing(layer.prefix, absent or [self._scheme._codes_name])
        names = {suffix: plugin_suffix(self._scheme, suffix) for suffix in self._specs}
        packed = prepare(
            self._scheme, {suffix: getattr(layer, name).data[None] for suffix, name in names.items()}, self._columns
        )
        for name in names.values():
            delattr(layer, name)
        loading.hold(layer, "packed", packed)
        # vLLM's latent attention looks for this name, to learn the device.
        layer.register_buffer("weight_packed", packed.codes.new_empty(0), persistent=False)
        layer.register_buffer("arrivals", ops.new_arrivals(packed.codes.device), persistent=False)
        self._key = packed.scheme

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear(x, loading.held(layer, "packed", self._key, self._columns), bias, layer.arrivals)
