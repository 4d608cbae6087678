"""Runs a quantized model layer by layer with the rounding of the kernels' int8 path, on any device."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantizer.calibration.probe import Probe, groups_by_layer
from quantizer.checkpoint import Checkpoint, Reader
from quantizer.core import QuantizeError
from quantizer.inference.packing import stored
from quantizer.layerwise import LoadedLayer, Runner
from quantizer.model import Group, read_model
from schemes import Scheme
from schemes.int8 import NO_SCHEME, rounded_inputs, rounded_weights, takes_int8
from schemes.scheme import INPUT_VECTOR


class _RoundedInputs(TorchFunctionMode):
    """It knows a matrix by its address, since an expert's is a view and no module."""

    def __init__(self) -> None:
        super().__init__()
        self.matrices: dict[int, tuple[Scheme, Tensor]] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and (own := self.matrices.get(args[1].data_ptr())):
            args = rounded_inputs(own[0], args[0].flatten(0, -2), own[1]).view(args[0].shape), *args[1:]
        return func(*args, **kwargs or {})


class Int8Runner(Runner):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, progress: bool) -> None:
        super().__init__(checkpoint, device, dtype, progress)
        self._reader, self._groups = Reader(checkpoint.paths(), device), groups_by_layer(read_model(checkpoint))
        if not any(_scheme(group) for groups in self._groups.values() for group in groups):
            raise QuantizeError(f"{NO_SCHEME}, and {checkpoint.store.name} has none; drop --activations")

    def layers(self, *args: Any, **kwargs: Any) -> Generator[LoadedLayer, None, None]:
        with closing(super().layers(*args, **kwargs)) as layers:
            for layer in layers:
                groups, inputs = list(filter(_scheme, self._groups[layer.number])), _RoundedInputs()
                probe = Probe(self.skeleton, layer.module, groups)
                for group in groups:
                    self._round(probe, group, inputs)
                with probe.watching(lambda *_: None), inputs:
                    yield layer

    def _round(self, probe: Probe, group: Group, inputs: _RoundedInputs) -> None:
        found = group in probe.linears or (group.target.expert is not None and probe.experts is not None)
        if not (found and (scheme := _scheme(group)) and (views := probe.weights(group, self._reader))):
            raise QuantizeError(
                f"transformers does not run {group.matrices[0].name} as a plain linear layer, so --activations int8 "
                "cannot round its inputs; measure the model with --server"
            )
        for view, matrix in zip(views, group.matrices, strict=True):
            tensors = {name: own.to(view.device, copy=True) for name, own in stored(matrix, self._reader).items()}
            view.copy_(rounded_weights(scheme, tensors))
            inputs.matrices[view.data_ptr()] = scheme, tensors[INPUT_VECTOR]


def _scheme(group: Group) -> Scheme | None:
    return scheme if (scheme := group.source_scheme) and takes_int8(scheme) else None
