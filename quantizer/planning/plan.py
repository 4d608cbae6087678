"""The plan: a pure function of headers, config, options and measurements."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from quantizer.calibration.imatrix import unmeasured_note
from quantizer.core.errors import QuantizeError
from quantizer.core.messages import parse_size
from quantizer.core.options import Options
from quantizer.formats.statistics import Measurements
from quantizer.layouts import Layout, choose_layout, layout_to_fit
from quantizer.model.gaps import find_gaps
from quantizer.model.model import Group, Inventory
from quantizer.model.parallel import Splits

from .choices import check_widths, choose_schemes
from .conversion import Conversion, convert
from .experts import Expert, groups_of, super_expert_note, super_experts
from .fit.fit import Fit, fit
from .recipes import Recipe
from .tasks import Shard, place


@dataclass(frozen=True)
class Plan:
    inventory: Inventory
    recipe: Recipe
    layout: Layout
    conversion: Conversion
    shards: list[Shard]
    config: dict[str, Any]
    tensor_parallel: str
    fit: Fit


def make_plan(inventory: Inventory, recipe: Recipe, options: Options, measured: Measurements | None) -> Plan:
    """Leaves the inventory as it is, so that it can be planned again once measurements are there."""
    groups = [Group(group.members) for group in inventory.groups]
    inventory = replace(inventory, groups=groups, notes=[*inventory.notes, *find_gaps(inventory)])
    decided = choose_schemes(inventory, recipe, options) | _keep(inventory, list(options.keep_experts))
    supers = super_experts(measured.expert_peaks) if measured else []
    if options._allocates:
        layout = layout_to_fit(inventory, options.layout, recipe)
        decided |= _keep(inventory, supers if layout.needs_plugin else [])
        fitted = fit(inventory, decided, layout, options, measured.sensitivity if measured else {})
        check_widths(inventory)
        choose_layout(inventory, layout.name)
    else:
        if not any(group.asked for group in groups):
            cause = f" ({inventory.notes[-1]})" if inventory.notes else ""
            raise QuantizeError(f"no matrix would be quantized{cause}; name some with --set, or pass --family")
        check_widths(inventory)
        layout, fitted = choose_layout(inventory, options.layout), Fit()
        _keep(inventory, supers if layout.needs_plugin else [])
    inventory.notes += [super_expert_note(inventory, supers, layout.needs_plugin)] if supers else []
    inventory.notes += unmeasured_note(inventory, measured) if measured else []
    splits = Splits(inventory)
    if tp := fitted.tp or options.tp:
        splits.require(tp, fitted.expert_parallel or options.expert_parallel)
    conversion = convert(inventory, layout)
    shards = place(conversion.tasks, parse_size(options.shard_size))
    config = with_quantization(inventory.checkpoint.config, layout.config(inventory))
    return Plan(inventory, recipe, layout, conversion, shards, config, splits.summary(), fitted)


def _keep(inventory: Inventory, experts: list[Expert]) -> set[Group]:
    groups = groups_of(inventory, experts) if experts else []
    for group in groups:
        group.asked, group.held = None, group.source_scheme
    return set(groups)


def with_quantization(config: dict[str, Any], entry: dict[str, Any] | None) -> dict[str, Any]:
    """The config with the source's quantization entries replaced, and nothing else changed."""
    config = copy.deepcopy(config)
    text_config = config.get("text_config")
    for section in (config, text_config) if isinstance(text_config, dict) else (config,):
        section.pop("quantization", None)  # MLX's
        section.pop("compression_config", None)
        if entry is None or section is not config:
            section.pop("quantization_config", None)
    if entry is not None:
        config["quantization_config"] = entry
    return config
