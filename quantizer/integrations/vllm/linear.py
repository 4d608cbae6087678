"""Linear layers."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from model_registry import padded_rows
from quantizer.formats import plugin_suffix
from schemes import Scheme
from schemes.nn import QuantizedLinear, Rows

from . import adapters, loading
from .served import Served


class RowMap:
    """Where vLLM puts a matrix's rows in a fused, sharded layer, found by sending row numbers through its loader."""

    def __init__(self, layer: Any, rows: int, loader: Any) -> None:
        self._layer, self._loader, self._covered = layer, loader, torch.zeros(rows, dtype=torch.bool, device="cpu")

    def runs(self, name: str, codes: Tensor, rows: int, shard: tuple[Any, ...]) -> list[Rows]:
        sizes = getattr(self._layer, "output_sizes", [self._layer.output_size])
        ids: list[Any] = [
            {"q": 0, "k": 1, "v": 2}.get(one, one)
            for one in (shard[0] if shard and isinstance(shard[0], tuple) else shard)
        ]
        # Key and value heads may be replicated, so that a share is larger than the matrix, but never the reverse.
        most = sum(sizes[one] for one in ids) if ids and all(isinstance(one, int) for one in ids) else sum(sizes)
        marks = nn.Parameter(torch.zeros(len(self._covered), 1, dtype=torch.float32, device="cpu"), requires_grad=False)
        set_weight_attrs(marks, {"output_dim": 0})
        try:
            if rows > most:
                raise AssertionError
            self._loader(marks, torch.arange(1, rows + 1, device="cpu").float()[:, None], *shard)
        except (AssertionError, RuntimeError, IndexError):
            raise loading.misshapen(name, codes, f"{most} rows") from None
        targets = marks[:, 0].nonzero()[:, 0]
        sources = marks[targets, 0].long() - 1
        self._covered[targets] = True
        ends = [*((sources.diff().ne(1) | targets.diff().ne(1)).nonzero()[:, 0] + 1).tolist(), len(targets)]
        return [Rows(int(sources[a]), int(targets[a]), b - a) for a, b in itertools.pairwise([0, *ends]) if b > a]

    def clear(self) -> None:
        self._covered.zero_()

    @property
    def complete(self) -> bool:
        return bool(self._covered[: len(self._covered) - padded_rows(self._layer.prefix)].all())


class PackedLinearMethod(LinearMethodBase):
    def __init__(self, scheme: Scheme, served: Served) -> None:
        self._scheme, self._served = scheme, served
        self._waiting: dict[tuple[Any, ...], dict[str, Tensor]] = {}
        self._shards: dict[tuple[Any, ...], tuple[int, list[Rows]]] = {}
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
        self._in_features, self._rows = input_size, RowMap(layer, sum(output_partition_sizes), extra["weight_loader"])
        build = partial(QuantizedLinear, self._scheme, input_size_per_partition, sum(output_partition_sizes))
        self._intake = loading.Intake(build, params_dtype, loading.loads_real_weights())
        layer.quantized = self._intake.module
        self._names = {suffix: plugin_suffix(self._scheme, suffix) for suffix in layer.quantized.bank.staged}
        for suffix, name in self._names.items():
            dtype = layer.quantized.bank.staged[suffix].dtype
            loading.add_placeholder(layer, name, dtype, partial(self._load, layer, suffix))
            by_row = self._scheme.tensors(*self._scheme.codec.tile)[suffix].row_span > 0
            adapters.let_rows_be_reordered(getattr(layer, name), name, by_row)
        if padded_rows(layer.prefix) and not hasattr(layer, "weight"):
            layer.weight = torch.empty(0)

    def _load(self, layer: Any, suffix: str, _parameter: Tensor, loaded: Tensor, shard_id: Any = None) -> None:
        """A scale cannot be checked or placed before the codes say how many rows there are."""
        shard = () if shard_id is None else (shard_id,)
        if suffix == self._scheme.codes_suffix:
            rows = self._scheme.matrix_shape(loaded.shape)[0]
            self._shards[shard] = rows, self._rows.runs(f"{layer.prefix}.{suffix}", loaded, rows, shard)
        if shard not in self._shards:
            self._waiting.setdefault(shard, {})[suffix] = loaded.clone()
            return
        rows, runs = self._shards[shard]
        for own, tensor in {suffix: loaded, **self._waiting.pop(shard, {})}.items():
            with loading.named(f"{layer.prefix}.{own}"):
                self._intake.module.bank.load(0, own, tensor, (rows, self._in_features), runs, layer.tp_rank)
            self._arrived.add((shard, own))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.prefix)
        absent = {suffix for shard in self._shards for suffix in self._names if (shard, suffix) not in self._arrived}
        if self._intake.real and (absent or not self._rows.complete):
            raise loading.missing(layer.prefix, absent or [self._scheme.codes_suffix])
        for name in self._names.values():
            delattr(layer, name)
        # Latent attention and LoRA look for this name, to learn the device.
        layer.register_buffer(
            "weight_packed", torch.empty(0, dtype=torch.int32, device=self._intake.module.bank.device), persistent=False
        )
        self._intake.close(bias=getattr(layer, "bias", None))
        for seen in (self._shards, self._arrived, self._rows):
            seen.clear()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.quantized(x, bias)
