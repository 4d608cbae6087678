"""Our own layout: self-describing, with any scheme for any fused group."""

from collections import defaultdict
from typing import Any

from model_registry import TABLES, is_draft_table
from quantizer.formats import ServedTable, ServerNames, plugin_entry, plugin_suffix
from quantizer.model import Assignment, Model, has_tied_tables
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
        tables: dict[str, ServedTable] = {}
        for group, scheme in assignment.quantized():
            for matrix, target in group.members:
                modules[scheme].append(matrix.name)
                if target.role in TABLES:
                    roles = TABLES if has_tied_tables(model) else (target.role,)
                    tables |= dict.fromkeys(roles, ServedTable(module=matrix.name, shape=matrix.tensor.shape))
                elif target.expert is None:
                    linears[target.place.rest] |= dict.fromkeys(target.server_names)
                else:
                    experts[target.place.rest.replace(f".{target.expert}.", ".{E}.", 1)] = target.rule.part
        server = ServerNames(
            prefixes={stack: list(spellings) for stack, spellings in model.family.prefixes.items()},
            linears={rest: list(served) for rest, served in linears.items()},
            experts=experts,
            mtp_offset=model.checkpoint.sizes.layers if model.family.mtp_continues_layers else None,
            tables=tables,
            draft_has_tables=bool(tables) and any(map(is_draft_table, model.targets.values())),
        )
        rules = (group.target.rule for group, _ in assignment.quantized())
        adapted = any(rule.quantize == "with_plugin" or rule.inputs_first or rule.reordered for rule in rules)
        return plugin_entry(modules, server, adapted)
