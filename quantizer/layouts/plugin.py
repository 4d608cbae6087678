"""Our own layout: self-describing, with any scheme for any fused group."""

from collections import defaultdict
from typing import Any

from model_registry.patterns import compress
from quantizer.formats.plugin_config import FORMAT_VERSION, PLUGIN_METHOD, plugin_suffix
from quantizer.model.model import Inventory
from schemes import Scheme
from schemes.scheme import describe

from .base import Layout


class Plugin(Layout):
    name = "plugin"
    needs_plugin = True

    def serves(self, scheme: Scheme) -> bool:
        return True

    def suffix(self, scheme: Scheme, suffix: str) -> str:
        return plugin_suffix(scheme, suffix)

    def config(self, inventory: Inventory) -> dict[str, Any]:
        modules: dict[Scheme, list[str]] = defaultdict(list)
        linears: dict[str, dict[str, None]] = defaultdict(dict)
        experts = {}
        for group in inventory.groups:
            if group.held is None:
                continue
            for matrix, target in group.members:
                modules[group.held].append(matrix.name)
                if target.expert is None:
                    linears[target.place.rest] |= dict.fromkeys(target.server_names)
                else:
                    experts[target.place.rest.replace(f".{target.expert}.", ".{E}.", 1)] = target.rule.part
        names: dict[str, Scheme] = {}
        for scheme in modules:  # Two schemes share a name if a kept one has another --codebook.
            names[f"{scheme.name}_{len(names)}" if scheme.name in names else scheme.name] = scheme
        family = inventory.family
        return {
            "quant_method": PLUGIN_METHOD,
            "format_version": FORMAT_VERSION,
            "schemes": {name: describe(scheme) for name, scheme in names.items()},
            "modules": {name: compress(modules[scheme]) for name, scheme in names.items()},
            "server": {
                "prefixes": {stack: list(spellings) for stack, spellings in family.prefixes.items()},
                "linears": {rest: list(served) for rest, served in linears.items()},
                "experts": experts,
                "mtp_offset": inventory.checkpoint.count("num_hidden_layers") if family.mtp_continues_layers else None,
            },
        }
