"""One adapter for each way of naming tensors and describing them in config.json."""

from quantizer.core.errors import QuantizeError
from quantizer.model.model import Inventory
from quantizer.planning.recipes import Recipe
from schemes import get_scheme
from schemes.catalog import spelling_key

from .base import Layout
from .compressed_tensors import CompressedTensors
from .plugin import Plugin
from .quark import Quark

__all__ = ["LAYOUTS", "Layout", "choose_layout", "layout_to_fit"]

# In the order of preference. The last is reached only where a family's loader refuses the others.
LAYOUTS: tuple[Layout, ...] = (CompressedTensors(), Plugin(), Quark())


def get_layout(name: str) -> Layout:
    for layout in LAYOUTS:
        if spelling_key(layout.name) == spelling_key(name):
            return layout
    raise QuantizeError(f"unknown layout {name!r}; choose {', '.join(layout.name for layout in LAYOUTS)}")


def layout_to_fit(inventory: Inventory, name: str | None, recipe: Recipe) -> Layout:
    """The plug-in's, which has the most schemes, unless a standard scheme or another layout was named."""
    standard = bool(recipe.roles) and all(LAYOUTS[0].serves(get_scheme(scheme)) for scheme in recipe.roles.values())
    allowed = [layout for layout in LAYOUTS[0 if standard else 1 :] if layout.name not in inventory.family.refuses]
    return get_layout(name) if name else (allowed or LAYOUTS)[0]


def choose_layout(inventory: Inventory, name: str | None) -> Layout:
    """Also settles the format that each group is held in."""
    refusals: list[str] = []
    for layout in [get_layout(name)] if name else LAYOUTS:
        for group in inventory.groups:
            group.held = group.wanted
            # A layout that the user named is used even if kept tensors must be decoded for it.
            if name and not group.asked and group.held and layout.group_refusal(group):
                group.held = None
        refusal = inventory.family.refuses.get(layout.name) or layout.refusal(inventory)
        if refusal is None:
            standard = all(LAYOUTS[0].serves(group.asked) for group in inventory.groups if group.asked)
            if refusals and standard:
                inventory.notes.append(f"the {layout.name} layout is used, because {refusals[0]}")
            return layout
        refusals.append(refusal)
    remedy = "" if "plugin" in inventory.family.refuses else "; use --layout plugin"
    raise QuantizeError(f"the {name or 'default'} layout cannot serve this: {refusals[0]}{remedy}")
