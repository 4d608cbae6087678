"""Shows what the registry makes of a checkpoint."""

from collections import defaultdict

from model_registry import compress, draft_family
from quantizer.core import table
from quantizer.model import Model


def describe(model: Model) -> str:
    kinds: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for name, target in model.targets.items():
        tensor = model.checkpoint.tensors[name]
        role = "UNRECOGNISED" if target.role == "unknown" else target.role
        kinds[" x ".join(map(str, tensor.shape)), tensor.encoding.label, role].append(name)
    rows = sorted((pattern, *kind) for kind, names in kinds.items() for pattern in compress(names))
    unknown = sum(len(names) for kind, names in kinds.items() if kind[2] == "UNRECOGNISED")
    advice = "; `quantize inspect MODEL --draft > family.toml` drafts rules for them" if unknown else ""
    summary = f"{len(model.targets):,} tensors by the rules of: {model.family.title}. {unknown:,} are unrecognised"
    return f"{table([('NAME', 'SHAPE', 'FORMAT', 'ROLE'), *rows])}\n\n{summary}{advice}."


def draft(model: Model) -> str:
    tensors = model.checkpoint.tensors
    unknown = {name: (t, len(tensors[name].shape)) for name, t in model.targets.items() if t.role == "unknown"}
    known = model.derived or {"title": str(model.checkpoint.config.get("model_type")), "extends": model.family.name}
    return draft_family(known, unknown)
