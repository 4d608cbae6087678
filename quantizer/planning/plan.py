"""The plan: a pure function of headers, config, options and measurements."""

from dataclasses import dataclass
from typing import Any

from model_registry import text_only_config
from quantizer.checkpoint import side_files
from quantizer.core import Options, QuantizeError, allocates, parse_size, some
from quantizer.formats import Measurements
from quantizer.layouts import Layout, choose_layout, layout_to_fit
from quantizer.model import (
    TEXT_ONLY,
    Assignment,
    Model,
    Splits,
    check_sizes,
    expert_count,
    find_gaps,
    split_fault,
    with_quantization,
)

from .choices import check_shapes, choose_schemes
from .conversion import Conversion, conversion_notes, convert
from .experts import groups_of, super_expert_note, super_experts
from .fit.fit import Fit, fit
from .recipes import Recipe, precision_of, with_precision
from .tasks import Shard, place
from .unquantized import unserved_notes


@dataclass(frozen=True)
class Plan:
    model: Model
    recipe: Recipe
    measured: Measurements | None
    layout: Layout
    assignment: Assignment
    conversion: Conversion
    shards: list[Shard]
    config: dict[str, Any]
    tensor_parallel: str
    expert_parallel: bool
    fit: Fit
    serve_flags: tuple[str, ...]  # that vLLM needs
    notes: tuple[str, ...]


def make_plan(model: Model, recipe: Recipe, options: Options, measured: Measurements | None) -> Plan:
    selection, by_hand = choose_schemes(model, recipe, options), groups_of(model, options.keep_experts)
    free = {g for g in model.groups if g not in selection.pinned} if allocates(options) else set()
    chosen = {m.tensor.name for g in model.groups if selection.schemes.get(g) or g in free for m in g.matrices}
    notes = [*check_sizes(model, chosen, bool(options.family)), *model.notes, *find_gaps(model), *selection.notes]
    precision = precision_of(model)
    schemes = {g: scheme and with_precision(scheme, precision, g) for g, scheme in selection.schemes.items()}
    assignment = Assignment.keeping(model).requesting({**schemes, **dict.fromkeys(by_hand)})
    supers = super_experts(measured.expert_peaks) if measured else []
    fitted, name = Fit(), options.layout
    # These are taken only where that costs neither the layout nor the tensor parallel size that was asked for.
    optional = [g for g in model.groups if g.target.rule.quantize == "with_plugin" and g not in selection.pinned]
    if allocates(options):
        layout = layout_to_fit(model, name, recipe.roles.values())
        kept = dict.fromkeys(groups_of(model, supers) if layout.needs_plugin else optional)
        pinned, sensitivity = {*selection.pinned, *by_hand, *kept}, measured.sensitivity if measured else {}
        assignment, fitted = fit(model, assignment.requesting(kept), pinned, layout, recipe, options, sensitivity)
        name = layout.name
    elif not any(assignment.requested.values()):
        if {group.target.rule.quantize for group in model.groups} == {"with_plugin"} and not options.exclude:
            raise QuantizeError(
                "no matrix would be quantized: vLLM loads this model in few schemes; use one like rfa_s"
            )
        cause = f" ({notes[-1]})" if notes else ""
        raise QuantizeError(f"no matrix would be quantized{cause}; name some with --set, or pass --family")
    elif uncut := {g: fault for g in optional if (fault := split_fault(model, g, schemes.get(g), options.tp or 1))}:
        assignment = assignment.requesting(dict.fromkeys(uncut))
        notes.append(f"{some(g.name for g in uncut)} stay unquantized: {next(iter(uncut.values()))}")
    check_shapes(assignment)
    layout, assignment, layout_notes = choose_layout(model, assignment, name)
    if supers and layout.needs_plugin:
        assignment = assignment.requesting(dict.fromkeys(groups_of(model, supers)))
    splits = Splits(model, assignment.quantized())
    expert_parallel = fitted.expert_parallel if fitted.tp else options.expert_parallel and expert_count(model) > 0
    if tp := fitted.tp or options.tp:
        splits.require(tp, expert_parallel)
    conversion = convert(model, assignment, layout)
    notes += [*side_files(model.checkpoint).notes, *fitted.notes, *layout_notes]
    notes += unserved_notes(model, assignment, layout.needs_plugin)
    notes += [super_expert_note(model, assignment, supers, layout.needs_plugin)] if supers else []
    notes += [*_unmeasured_note(assignment, measured), *conversion_notes(model, conversion, layout)]
    shards = place(conversion.tasks, parse_size(options.shard_size))
    config, serve_flags = model.checkpoint.config, fitted.serve_flags
    if options.text_only and TEXT_ONLY in model.left_out.values():
        config = text_only_config(config) or config
        serve_flags += ("--language-model-only",) if config is model.checkpoint.config else ()
    return Plan(
        model,
        recipe,
        measured,
        layout,
        assignment,
        conversion,
        shards,
        with_quantization(config, layout.config(model, assignment)),
        splits.summary(),
        expert_parallel,
        fitted,
        serve_flags,
        tuple(notes),
    )


def _unmeasured_note(assignment: Assignment, measured: Measurements | None) -> list[str]:
    fed = (group for group, scheme in assignment.requested.items() if scheme and group.target.role != "embedding")
    absent = [group.name for group in fed if measured and group.name not in measured.importance]
    return [f"no importance was measured for {some(absent)}, so the default applies there"] if absent else []
