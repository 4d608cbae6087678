"""Names an output for what it holds."""

from collections import Counter
from pathlib import Path

from quantizer.core import Options, allocates, calibrates
from quantizer.formats import UNQUANTIZED
from quantizer.planning import FITTED, Plan


def provisional(plan: Plan, options: Options) -> bool:
    """Whether the schemes will be chosen again after calibration."""
    return allocates(options) and calibrates(options) and plan.measured is None


def scheme_label(plan: Plan, options: Options) -> str:
    """The name given to --scheme where that is true, and otherwise the schemes held, by their share of the weights."""
    if provisional(plan, options):
        return FITTED.name
    held = Counter[str]()
    for group, scheme in plan.assignment.quantized():
        held[scheme.name] += group.weights
    recipe = plan.recipe
    if recipe is not FITTED and (
        held.keys() == set(recipe.roles.values()) if allocates(options) else recipe.main in held
    ):
        return recipe.name
    return "+".join(name for name, _ in held.most_common()) or UNQUANTIZED


def default_output(plan: Plan, options: Options) -> Path:
    """An allocation is called `fit`, because a calibrated run needs its folder before it knows its schemes."""
    label = scheme_label(plan, options)
    allocated = allocates(options) and label != plan.recipe.name
    return Path(f"{plan.model.checkpoint.store.name}-{FITTED.name if allocated else label}")
