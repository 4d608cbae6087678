"""Applies the recipe, then `--set`, then `--exclude`. The last that matches a fused group decides it."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from model_registry import FEED_FORWARD, ROLES, TABLES, Target, module_name
from quantizer.core import Options, QuantizeError, allocates, some
from quantizer.layouts import LAYOUTS, layout_to_fit
from quantizer.model import Assignment, Group, Member, Model, Schemes, has_tied_tables
from schemes import IQ4_NL, Scheme, get_scheme

from .recipes import Recipe, with_codebook

_ALIASES = {
    "experts": ("routed_expert",),
    "routed_experts": ("routed_expert",),
    "shared_experts": ("shared_expert",),
    "mlp": ("dense_mlp",),
    "feed_forward": FEED_FORWARD,
    "lm_head": ("head",),
    "embeddings": ("embedding",),
}


@dataclass(frozen=True)
class _Choice:
    flag: str | None  # None for the recipe's own
    roles: tuple[str, ...]
    glob: Callable[[str], object] | None
    scheme: Scheme | None

    def names(self, tensor: str, target: Target) -> bool:
        if self.glob is None:
            return target.role in self.roles
        return bool(self.glob(tensor) or self.glob(module_name(tensor)))

    def takes(self, member: Member, group: Group) -> bool:
        matrix, target = member
        if self.glob is None:
            return target.role in self.roles and (self.scheme is None or _by_role(target, group, self.scheme))
        if target.role in TABLES and self.scheme:  # A glob like `*` has always meant the layers.
            return False
        stacked = matrix.expert is not None
        return self.names(matrix.tensor.name, target) or (stacked and self.names(f"{matrix.name}.weight", target))


def _by_role(target: Target, group: Group, scheme: Scheme) -> bool:
    """A matrix that only the plug-in can serve must not cost a standard scheme its stock server."""
    if target.rule.quantize == "with_plugin":
        return not LAYOUTS[0].serves(scheme) and not group.loader_fault(scheme)
    return target.rule.quantize == "by_role"


def _choice(flag: str | None, selector: str, scheme: Scheme | None) -> _Choice:
    role = selector.strip().lower().replace("-", "_")
    if role in ROLES or role in _ALIASES:
        return _Choice(flag, _ALIASES.get(role, (role,)), None, scheme)
    return _Choice(flag, (), re.compile(fnmatch.translate(selector.strip())).match, scheme)


def _choices(recipe: Recipe, options: Options) -> list[_Choice]:
    named: list[Scheme] = []

    def scheme_of(name: str) -> Scheme | None:
        word = name.strip().lower()
        if word == "keep":
            return None
        named.append(get_scheme(recipe.main if word == "same" else name))
        return with_codebook(named[-1], options.codebook)

    choices = [_choice(None, role, scheme_of(name)) for role, name in recipe.roles.items()]
    choices += [_choice(f"--set {key}={name}", key, scheme_of(name)) for key, name in options.set.items()]
    choices += [_choice(f"--exclude {pattern}", pattern, None) for pattern in options.exclude]
    if options.codebook and not allocates(options) and all(scheme.values != IQ4_NL for scheme in named):
        raise QuantizeError(f"--codebook replaces the table of mxfp4_16 and its kin; {recipe.name} has none to replace")
    return choices


def wanted_tables(model: Model, recipe: Recipe, options: Options) -> set[str]:
    """The roles of embedding and head that --set gives a scheme, or that a size may choose one for."""
    named = (key for key, name in options.set.items() if name.strip().lower() != "keep")
    roles = {role for key in named for role in _choice(None, key, None).roles if role in TABLES}
    sized = options.fit or options.target_size
    return roles | layout_to_fit(model, options.layout, recipe.roles.values()).tables(model) if sized else roles


def _tied(choices: list[_Choice]) -> list[_Choice]:
    """Either role then means the one table."""
    own = [choice for choice in choices if set(choice.roles) & set(TABLES)]
    if len({choice.scheme for choice in own}) > 1 and len({choice.roles for choice in own}) > 1:
        flags = " and ".join(str(choice.flag) for choice in own)
        raise QuantizeError(f"this model's head is tied to its embedding, so {flags} contradict each other; drop one")
    return [replace(choice, roles=TABLES) if choice in own else choice for choice in choices]


class Selection(NamedTuple):
    schemes: Schemes
    pinned: frozenset[Group]  # by a flag, so that --fit leaves them alone
    notes: list[str]


def choose_schemes(model: Model, recipe: Recipe, options: Options) -> Selection:
    choices = _choices(recipe, options)
    choices = _tied(choices) if has_tied_tables(model) else choices
    winners, used, obeyed, dragged = dict[Group, _Choice](), set[int](), set[int](), list[str]()
    for group in model.groups:
        last = []
        for member in group.members:
            used.update(taken := [index for index, choice in enumerate(choices) if choice.takes(member, group)])
            obeyed.update(i for i in taken if i == taken[-1] or choices[i].scheme == choices[taken[-1]].scheme)
            last.append(taken[-1] if taken else -1)
        if max(last) >= 0:
            winner = winners[group] = choices[max(last)]
            own = [choices[index].scheme if index >= 0 else None for index in last]
            dragged += [m.matrix.name for m, scheme in zip(group.members, own, strict=True) if scheme != winner.scheme]
    for index, choice in enumerate(choices):
        if choice.flag and index not in used:
            _check_unused(choice, model)
    overridden = [choices[index].flag for index in sorted(used - obeyed) if choices[index].flag]
    notes = [f"{flag} has no effect: a later --set or an --exclude decides all that it matches" for flag in overridden]
    notes += [f"vLLM fuses {some(dragged)} with matrices that you named, so they follow those"] if dragged else []
    return Selection(
        {group: choice.scheme for group, choice in winners.items()},
        frozenset(group for group, choice in winners.items() if choice.flag),
        notes,
    )


def _check_unused(choice: _Choice, model: Model) -> None:
    named = [name for name, target in model.targets.items() if choice.names(name, target)]
    if not named:
        roles = ", ".join(sorted({target.role for target in model.targets.values()}))
        raise QuantizeError(
            f"{choice.flag} matches nothing; this model's roles are {roles}, and a glob must match a whole "
            "name, like '*.layers.0.*' (`quantize inspect` lists the names)"
        )
    if choice.scheme is not None and any(model.targets[name].rule.quantize == "with_plugin" for name in named):
        raise QuantizeError(f"{choice.flag} matches only matrices that vLLM loads in few schemes; use one like rfa_rot")
    if choice.scheme is not None:
        raise QuantizeError(
            f"{choice.flag} matches only tensors that must stay unquantized or that no rule describes "
            f"({some(named, 3)}); drop it, or describe them with --family"
        )


def check_shapes(assignment: Assignment) -> None:
    for group, scheme in assignment.requested.items():
        if scheme and group.target.role == "embedding" and not scheme.has_independent_rows:
            raise QuantizeError(
                f"{scheme.name} codes rows together, and {group.name} is read a row at a time; use one like rfi6"
            )
        if scheme and group.target.rule.inputs_first and (reason := group.loader_fault(scheme)):
            raise QuantizeError(f"{group.name} cannot be served, since {reason}; use a scheme like rfa_rot or rfi8")
        for matrix, _ in group.members:
            if scheme and not scheme.takes(matrix.rows, matrix.columns):
                pattern, (rows, columns) = re.sub(r"(?<=\.)\d+(?=\.)", "*", matrix.name), scheme.shape_multiple
                fault = f"is {matrix.columns} wide" if matrix.columns % columns else f"has {matrix.rows} rows"
                pattern = group.target.role if group.target.role in TABLES else pattern
                raise QuantizeError(
                    f"{matrix.tensor.name} {fault}, and {scheme.name} needs a multiple of "
                    f"{columns if matrix.columns % columns else rows}; pass --exclude '{pattern}' or "
                    f"--set '{pattern}=fp8_channel'"
                )
