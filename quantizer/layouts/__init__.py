"""One adapter for each way of naming tensors and describing them in config.json."""

from collections.abc import Collection

from quantizer.core import QuantizeError
from quantizer.model import Assignment, Model
from schemes import get_scheme
from schemes.catalog import spelling_key

from .base import Layout
from .compressed_tensors import CompressedTensors
from .plugin import Plugin
from .quark import Quark

# In the order of preference. The last is reached only where a family's loader refuses the others.
LAYOUTS: tuple[Layout, ...] = (CompressedTensors(), Plugin(), Quark())


def get_layout(name: str) -> Layout:
    for layout in LAYOUTS:
        if spelling_key(layout.name) == spelling_key(name):
            return layout
    raise QuantizeError(f"unknown layout {name!r}; choose {', '.join(layout.name for layout in LAYOUTS)}")


def layout_to_fit(model: Model, name: str | None, named: Collection[str]) -> Layout:
    """The plug-in's, which has the most schemes, unless a standard scheme or another layout was named."""
    standard = bool(named) and all(LAYOUTS[0].serves(get_scheme(scheme)) for scheme in named)
    allowed = [layout for layout in LAYOUTS[0 if standard else 1 :] if layout.name not in model.family.refuses]
    return get_layout(name) if name else (allowed or LAYOUTS)[0]


def choose_layout(model: Model, assignment: Assignment, name: str | None) -> tuple[Layout, Assignment, list[str]]:
    """With the assignment as that layout can hold it, and notes."""
    refusals: list[str] = []
    for layout in [get_layout(name)] if name else LAYOUTS:
        if name:  # A layout that the user named is used even if kept tensors must be decoded for it.
            kept = (pair for pair in assignment.quantized() if not assignment.requested[pair[0]])
            assignment = assignment.decoding(group for group, scheme in kept if layout.group_refusal(group, scheme))
        refusal = model.family.refuses.get(layout.name) or layout.refusal(model, assignment)
        if refusal is None:
            unexpected = refusals and all(map(LAYOUTS[0].serves, filter(None, assignment.requested.values())))
            notes = [f"the {layout.name} layout is used, because {refusals[0]}"] if unexpected else []
            return layout, assignment, notes + layout.notes(model, assignment)
        refusals.append(refusal)
    remedy = "" if "plugin" in model.family.refuses else "; use --layout plugin"
    raise QuantizeError(f"the {name or 'default'} layout cannot serve this: {refusals[0]}{remedy}")
