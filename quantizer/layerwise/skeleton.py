"""transformers' own model class, without weights until a part of it is needed."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantizer.checkpoint import Checkpoint, Reader, read_restored
from quantizer.core import QuantizeError, some
from quantizer.model import decoder_of, empty_model, plain_tensors, routes

_ELSEWHERE = "measure it with `quantize perplexity --server`, and calibrate it with --imatrix"


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        try:
            self.model, self.device, self.dtype = empty_model(checkpoint, dtype), device, dtype
            self.decoder, self.layers = decoder_of(self.model)
            if any(
                type(module) is type(self.decoder) and module is not self.decoder for module in self.model.modules()
            ):
                raise QuantizeError(f"{type(self.model).__name__} has several stacks of layers")
        except QuantizeError as error:
            raise QuantizeError(f"{error}; {_ELSEWHERE}") from error
        self._reader, self._tensors = Reader(checkpoint.paths(), device), plain_tensors(checkpoint)
        self._empty: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._paths = {module: name for name, module in self.model.named_modules()}
        self.trunk = self.decoder if self.model.base_model is self.model else self.model.base_model  # all but the head
        self._sources: dict[str, list[tuple[str, Any, str | None]]] = defaultdict(list)
        self.renamed: dict[str, str] = {}  # from the checkpoint's name to the model's
        self._route()
        for module in self.model.modules():
            for name in module._non_persistent_buffers_set:  # noqa: SLF001
                if (buffer := getattr(module, name)) is not None:
                    setattr(module, name, buffer.to(device))

    def _route(self) -> None:
        for name, (key, converter, pattern) in routes(self.model, self._tensors).items():
            self.renamed[name] = key
            self._sources[key].append((name, converter, pattern))
        for tied, owner in (self.model.all_tied_weights_keys or {}).items():  # A checkpoint may hold either.
            self._sources[tied] = self._sources[tied] or self._sources[owner]
            self._sources[owner] = self._sources[owner] or self._sources[tied]

    def path(self, module: nn.Module) -> str:
        return self._paths[module]

    @contextmanager
    def loaded(self, module: nn.Module, without: nn.Module | None = None) -> Iterator[None]:
        keys = [key for key in self._empty if key.startswith(f"{self.path(module)}.")]
        keys = [key for key in keys if without is None or not key.startswith(f"{self.path(without)}.")]
        try:
            filled = {target for key in keys if self._sources[key] for target in self._fill(key)}
            if missing := [key for key in keys if key not in filled]:
                raise QuantizeError(f"the checkpoint has nothing for {some(missing)}; it is incomplete")
            yield
        finally:
            for key in keys:
                self._set(key, self._empty[key])

    def _fill(self, key: str) -> list[str]:
        first, converter, _ = self._sources[key][0]
        dtype = self._empty[key].dtype if self._empty[key].is_floating_point() else self.dtype
        owner = self.model.get_submodule(key.rpartition(".")[0])
        if self._tensors[first].inputs_first and getattr(owner, "is_transposed", None) is False:
            # transformers would tell by the shape, and so leave a square stack as it is.
            values = {key: read_restored(self._reader, self._tensors[first], dtype).mT.contiguous()}
        elif converter is None:
            values = {key: read_restored(self._reader, self._tensors[first], dtype)}
        else:
            converter = copy.deepcopy(converter)
            for name, _, pattern in self._sources[key]:
                converter.add_tensor(
                    key, name, pattern, partial(read_restored, self._reader, self._tensors[name], dtype)
                )
            values = converter.convert(key, model=self.model, config=self.model.config)
        for target, value in values.items():
            value = value[0] if isinstance(value, list) else value
            if value.shape != self._empty[target].shape:
                raise QuantizeError(
                    f"config.json makes {target} {list(self._empty[target].shape)}, but the checkpoint's {first} "
                    f"gives {list(value.shape)}; mend the config"
                )
            self._set(target, value)
        return list(values)

    def _set(self, key: str, value: Tensor) -> None:
        owner, _, name = key.rpartition(".")
        is_parameter = isinstance(self._empty[key], nn.Parameter)
        setattr(
            self.model.get_submodule(owner), name, nn.Parameter(value, requires_grad=False) if is_parameter else value
        )
