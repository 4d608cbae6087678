"""The plug-in layout's `quantization_config`, as the source reader and the server see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from model_registry import compress, expand
from quantizer.core import QuantizeError, some
from schemes import Scheme
from schemes.builtin import FP8_BLOCK
from schemes.description import describe, from_description

from .documents import checked

PLUGIN_METHOD = "nibblewise"
FORMAT_VERSION = 3
# transformers only warns of an unknown quant_method, and runs with random weights. At this file name it stops.
WEIGHTS_KEY = "transformers_weights"
NEEDS_PACKAGE = "this model is quantized by nibblewise; install the wheel in kernels/ and call quantizer.load(folder)"


class ServedTable(BaseModel, frozen=True):
    module: str
    shape: tuple[int, ...]


class ServerNames(BaseModel, frozen=True):
    prefixes: dict[str, list[str]]  # each stack's spellings
    linears: dict[str, list[str]]  # a name within a layer -> the server's names for its module
    experts: dict[str, str | None]  # an expert's name within a layer, with {E} -> gate, up or down
    mtp_offset: int | None  # where the server numbers the MTP stack among the layers, if it does
    tables: dict[str, ServedTable] = {}  # the quantized ones of embedding and head
    draft_has_tables: bool = False  # whether the MTP layers bring their own


class _Entry(BaseModel):
    schemes: dict[str, dict[str, Any]]
    modules: dict[str, list[str]]
    server: ServerNames


@dataclass(frozen=True)
class PluginConfig:
    modules: dict[str, Scheme]  # by checkpoint name; a module that is not here is unquantized
    server: ServerNames


def plugin_suffix(scheme: Scheme, suffix: str) -> str:
    """Block FP8 keeps the name that vLLM's own FP8 method loads."""
    return "weight_scale_inv" if suffix == "weight_scale" and scheme == FP8_BLOCK else suffix


def rows_can_be_reordered(scheme: Scheme) -> bool:
    """Whether a loader may do so by reordering the rows of the stored tensors."""
    spans = (spec.row_span for spec in scheme.tensors(*scheme.codec.tile).values())
    return scheme.has_independent_rows and max(spans) == 1


def read_plugin_config(raw: Mapping[str, Any]) -> PluginConfig:
    name = "the quantization_config in config.json"
    entry = checked(_Entry, raw, name, FORMAT_VERSION, "restore it")
    if undescribed := entry.modules.keys() - entry.schemes.keys():
        raise QuantizeError(f"{name} does not describe {some(undescribed)}; restore it")
    try:
        schemes = {own: from_description(own, description) for own, description in entry.schemes.items()}
        modules = {module: schemes[own] for own, patterns in entry.modules.items() for module in expand(patterns)}
    except ValueError as error:
        raise QuantizeError(f"{name} cannot be read: {error}") from error
    return PluginConfig(modules, entry.server)


def plugin_entry(modules: Mapping[Scheme, Sequence[str]], server: ServerNames, adapted: bool) -> dict[str, Any]:
    """`adapted` says that a module is transposed, reordered or renamed on loading, which takes version 3."""
    names: dict[str, Scheme] = {}
    for scheme in modules:  # Two schemes share a name if a kept one has another --codebook.
        names[f"{scheme.name}_{len(names)}" if scheme.name in names else scheme.name] = scheme
    descriptions = {name: describe(scheme) for name, scheme in names.items()}
    old = not server.tables and all("rotation" in description for description in descriptions.values())
    return {
        "quant_method": PLUGIN_METHOD,
        # The oldest version that can describe them, so that an installed plug-in goes on serving what it can.
        "format_version": 3 if adapted else 1 if old else 2,
        "schemes": descriptions,
        "modules": {name: compress(modules[scheme]) for name, scheme in names.items()},
        "server": server.model_dump(mode="json", exclude_defaults=True),
    }
