"""Our own layout: self-describing, with any scheme for any fused group."""

from collections import defaultdict
from typing import Any

from quantizer.formats import ServerNames, plugin_entry, plugin_suffix
from quantizer.model import Assignment, Model
from schemes import Scheme

from .base import Layout


class Plugin(Layout):
    name = "plugin"
    needs_plugin = True
    suffix = staticmethod(plugin_suffix)

    def serves(self, scheme: Scheme) -> bool:
        return True

    def config(self, model: Model, assignment: Assignment) -> dict[str, Any]:
        modules: dict[Scheme, list[str]] = defaultdict(list)
        linears: dict[str, dict[str, None]] = defaultdict(dict)
        experts: dict[str, str | None] = {}
        for group, scheme in assignment.quantized():
            for matrix, target in group.members:
                modules[scheme].append(matrix.name)
                if target.expert is None:
                    linears[target.place.rest] |= dict.fromkeys(target.server_names)
                else:
                    experts[target.place.rest.replace(f".{target.expert}.", ".{E}.", 1)] = target.rule.part
        server = ServerNames(
            prefixes={stack: list(spellings) for stack, spellings in model.family.prefixes.items()},
            linears={rest: list(served) for rest, served in linears.items()},
            experts=experts,
            mtp_offset=model.checkpoint.sizes.layers if model.family.mtp_continues_layers else None,
        )
        return plugin_entry(modules, server)
