"""What transformers' own model shows about each of a checkpoint's tensors."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from model_registry import Description, Evidence, derive_family, module_name
from quantizer.checkpoint import Checkpoint, Restored

from .architecture import Route, decoder_of, empty_model, routes
from .plain import plain_tensors
from .tracing import Trace, adds_one, is_experts, is_norm, is_transposed_linear

_LATER_EXPERT = re.compile(r"experts\.[1-9]\d*\.")


def derived_description(checkpoint: Checkpoint) -> Description:
    """Raises a QuantizeError if transformers cannot build the model."""
    tensors = {name: tensor for name, tensor in plain_tensors(checkpoint).items() if not _LATER_EXPERT.search(name)}
    observer = _Observer(empty_model(checkpoint, torch.float32), tensors)
    evidence = [observer.evidence(name, route) for name, route in observer.routes.items()]
    return derive_family(checkpoint.sizes, evidence, observer.layers_path, observer.norm_offset())


class _Observer:
    def __init__(self, model: Any, tensors: Mapping[str, Restored]) -> None:
        self._model, self._tensors, state = model, tensors, model.state_dict()
        self._paths = {module: path for path, module in model.named_modules()}
        self._decoder, layers = decoder_of(model)
        self.layers_path = self._paths[layers]
        self.routes = {name: route for name, route in routes(model, tensors).items() if route.key in state}
        self._on_disk = {self._owner(route): module_name(name) for name, route in self.routes.items()}
        self._tables = {model.get_input_embeddings(): "embedding", model.get_output_embeddings(): "head"}
        self._plan = model.config.get_text_config().base_model_tp_plan or {}
        self._trace = Trace(model)
        self._order = {module: number for number, module in enumerate(self._trace.inputs)}

    def _owner(self, route: Route) -> Any:
        return self._model.get_submodule(route.key.rpartition(".")[0])

    def norm_offset(self) -> int:
        """Of the norms that feed matrices."""
        norms: Any = (self._trace.norms.get(source) for source in self._trace.inputs.values())
        norm = next((n for n in norms if n in self._on_disk and n.weight.ndim == 1), None)
        return int(norm is not None and adds_one(norm))

    def evidence(self, name: str, route: Route) -> Evidence:
        module, shape = self._owner(route), self._tensors[name].shape
        path, leaf = self._paths[module], route.key.rpartition(".")[2]
        if not path.startswith(f"{self.layers_path}."):
            inside = path.startswith(self._paths[self._decoder])
            kind = self._tables.get(module) or ("outside" if not inside else "norm" if is_norm(module) else "other")
            return Evidence(name, shape, kind)
        words = path.removeprefix(f"{self.layers_path}.").split(".")
        owners = [self._model.get_submodule(".".join([self.layers_path, *words[:n]])) for n in range(1, len(words) + 1)]
        source = self._trace.inputs.get(module)
        found = Evidence(
            name,
            shape,
            "norm" if is_norm(module) else "other",
            layer=int(words[0]),
            classes=tuple(type(owner).__name__ for owner in owners),
            source=source,
            norm=self._on_disk.get(self._trace.norms.get(source or 0)),
            order=self._order.get(module, len(self._order)),
        )
        if is_experts(module) and leaf.endswith("_proj"):
            return self._of_experts(found, module, leaf, route)
        if isinstance(module, nn.Linear) and len(shape) == 2:
            styles = (style for pattern, style in self._plan.items() if fnmatch.fnmatch(path, f"*{pattern}"))
            return found._replace(kind="linear", row_parallel="rowwise" in str(next(styles, "")))
        if is_transposed_linear(module) and len(shape) == 2:
            # Its class is named like a convolution, which would make its block a linear attention.
            return found._replace(kind="linear", shape=shape[::-1], transposed=True, classes=found.classes[:-1])
        if len(shape) > 1 and not isinstance(module, nn.Embedding | nn.Conv1d):
            return found._replace(kind="matrix")
        return found

    def _of_experts(self, found: Evidence, module: Any, leaf: str, route: Route) -> Evidence:
        alternating, shared = not getattr(module, "is_concatenated", True), "shared" in self._paths[module]
        if alternating or shared or getattr(module, "has_bias", False):
            return found._replace(kind="matrix")
        parts = tuple(leaf.removesuffix("_proj").split("_"))
        sources = route.converter.source_patterns if route.converter else [None]
        if len(sources) == len(parts) > 1:
            parts = (parts[sources.index(route.pattern)],)
        turned = any(type(step).__name__ == "Transpose" for step in getattr(route.converter, "operations", ()))
        return found._replace(kind="experts", parts=parts, transposed=turned != getattr(module, "is_transposed", False))
