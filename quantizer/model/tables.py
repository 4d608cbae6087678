"""The embedding and the head, and what is left out of an output. Both concern a run only if it asks."""

from collections.abc import Collection
from dataclasses import replace

from model_registry import TABLES, Rule, is_tied, is_tower, module_name
from quantizer.checkpoint import FLOATS, Logical, Matrix
from quantizer.core import QuantizeError

from .model import Group, Member, Model

TEXT_ONLY = "of --text-only"
_COMPARED_BYTES = 4096


def _tensors(model: Model, role: str) -> list[Logical]:
    own = (model.checkpoint.tensors[name] for name, target in model.targets.items() if target.role == role)
    return [
        tensor
        for tensor in own
        if len(tensor.shape) == 2 and tensor.name.endswith(".weight") and "per_layer" not in tensor.name
        if not tensor.is_plain or tensor.encoding.label in FLOATS
    ]


def has_tied_tables(model: Model) -> bool:
    return is_tied(model.checkpoint.sizes) or not _tensors(model, "head")


def tables_of(model: Model) -> dict[str, Group]:
    """By role. A tied pair is its embedding."""
    found = {role: _tensors(model, role) for role in TABLES[: 1 if has_tied_tables(model) else 2]}
    last_role, tables = list(found)[-1], {}
    norms = [name for name, target in model.targets.items() if target.role == "norm" and not target.place.stack]
    for role, tensors in found.items():
        if len(tensors) == 1:
            (tensor,) = tensors
            final = [name for name in norms if model.checkpoint.tensors[name].shape == tensor.shape[1:]]
            norm = module_name(final[0]) if len(final) == 1 and role == last_role else None
            # Like q, it is cut by rows.
            target = model.targets[tensor.name]._replace(rule=Rule(role, "by_role", "q", norm=norm))  # type: ignore[arg-type]
            rows, columns = tensor.shape
            tables[role] = Group((Member(Matrix(module_name(tensor.name), rows, columns, tensor), target),))
    return tables


def head_of(model: Model) -> Group | None:
    """The matrix that makes the logits."""
    return tables_of(model).get("embedding" if has_tied_tables(model) else "head")


def with_tables(model: Model, roles: Collection[str]) -> Model:
    """Makes them fused groups. For a tied pair, either role means both."""
    tied = has_tied_tables(model)
    if not (groups := [group for role, group in tables_of(model).items() if role in roles or (tied and roles)]):
        return model
    repeated = _tensors(model, "head") if tied else []
    for head in repeated:
        if _ends(model, head) != _ends(model, groups[0].matrices[0].tensor):
            raise QuantizeError(
                f"config.json ties {head.name} to the embedding, but they differ; set tie_word_embeddings to false"
            )
    model = _without(model, [head.name for head in repeated], "it repeats the embedding, to which it is tied")
    return replace(model, groups=(*model.groups, *groups))


def _ends(model: Model, tensor: Logical) -> list[bytes]:
    stored = next(tensor.stored())
    count = min(stored.nbytes, _COMPARED_BYTES)
    starts = stored.offset, stored.offset + stored.nbytes - count
    return [model.checkpoint.store.read(stored.file, start, count)[0] for start in starts]


def without_towers(model: Model) -> Model:
    return _without(model, [name for name, target in model.targets.items() if is_tower(name, target)], TEXT_ONLY)


def _without(model: Model, names: list[str], reason: str) -> Model:
    left_out = {**model.left_out, **dict.fromkeys(names, reason)}
    return replace(
        model,
        targets={name: target for name, target in model.targets.items() if name not in left_out},
        groups=tuple(group for group in model.groups if group.members[0].matrix.tensor.name not in left_out),
        left_out=left_out,
    )
