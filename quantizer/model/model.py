"""What a checkpoint holds: fused groups of matrices that could be quantized, and everything else."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from model_registry import (
    MLX_TURNED,
    Description,
    Target,
    build_family,
    extended,
    find_family,
    module_name,
    named_family,
)
from quantizer.checkpoint import FLOATS, Checkpoint, Logical, Matrix, is_mlx, split
from quantizer.core import QuantizeError, some
from quantizer.formats import rows_can_be_reordered
from schemes import Scheme

from .evidence import derived_description
from .reading import Reading, read_tensors


class Member(NamedTuple):
    matrix: Matrix
    target: Target


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """A fused group: matrices that the server multiplies as one, and that therefore share a scheme."""

    members: tuple[Member, ...]

    @property
    def target(self) -> Target:
        return self.members[0].target

    @property
    def name(self) -> str:
        return self.members[0].matrix.name

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(member.matrix for member in self.members)

    @property
    def columns(self) -> int:
        return self.members[0].matrix.columns

    @property
    def weights(self) -> int:
        return sum(member.matrix.weights for member in self.members)

    @property
    def source_scheme(self) -> Scheme | None:
        """The scheme that the source already holds all of it in."""
        first = self.members[0].matrix.encoding.scheme
        same = first and all(m.encoding.scheme == first and m.moves_as_it_is for m, _ in self.members)
        return first if same else None

    @property
    def shares_layer_input(self) -> bool:
        """The gate and up of all routed experts in a layer see one input, so they share one input transform."""
        return self.target.expert is not None and self.target.rule.part != "down"

    @property
    def layer_input_name(self) -> str:
        """What the importance of that shared input is filed under."""
        return f"{self.target.place.prefix}experts"

    def loader_fault(self, scheme: Scheme) -> str | None:
        """What vLLM's loader would do to it that the scheme does not survive."""
        if self.target.rule.inputs_first and scheme.codes_suffix == "weight":
            return f"vLLM would transpose the codes of {scheme.name}"
        if self.target.rule.reordered and not rows_can_be_reordered(scheme):
            return f"vLLM reorders its rows, which {scheme.name} codes together"
        return None

    def bytes_in(self, scheme: Scheme | None) -> int:
        if scheme is None:
            return sum(m.weights * max(m.encoding.bits, 16) // 8 for m, _ in self.members)
        return sum(scheme.nbytes(m.rows, m.columns) for m, _ in self.members)


@dataclass(frozen=True, eq=False)
class Model(Reading):
    groups: tuple[Group, ...]
    notes: tuple[str, ...]
    derived: Description | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)  # the source's tensors that no target has, and why

    def expert_layers(self) -> dict[str, list[Group]]:
        layers = defaultdict(list)
        for group in self.groups:
            if group.target.expert is not None:
                layers[group.target.place.prefix].append(group)
        return layers

    def expert_counts(self) -> dict[str, int]:
        return {prefix: len({g.target.expert for g in groups}) for prefix, groups in self.expert_layers().items()}

    def ungrouped(self) -> list[tuple[Logical, Target]]:
        """The tensors that are never quantized."""
        grouped = {member.matrix.tensor.name for group in self.groups for member in group.members}
        return [(self.checkpoint.tensors[name], target) for name, target in self.targets.items() if name not in grouped]


def read_model(checkpoint: Checkpoint, family_file: str | Path | None = None) -> Model:
    known = named_family(family_file) if family_file else find_family(checkpoint.config)
    notes, derived = list(checkpoint.notes), None
    rules, model_type = known, checkpoint.config.get("model_type")
    if known is None or known.derives:
        try:
            base = build_family(derived := derived_description(checkpoint))
            rules = extended(known, base) if known else base
            notes += [] if known else [f"the architecture {model_type!r} is unknown, so its rules are derived"]
        except QuantizeError as error:
            lack = "has no rules of its own" if known else "is unknown"
            notes.append(f"the architecture {model_type!r} {lack}, so generic rules apply; none are derived: {error}")
    reading = read_tensors(checkpoint, rules)
    family, targets = reading.family, reading.targets
    fused: dict[object, list[Member]] = defaultdict(list)
    for name, target in targets.items():
        for member in _members(checkpoint.tensors[name], target, reading):
            fused[member.target.fused_key].append(member)
    for members in fused.values():
        members.sort(key=lambda member: member.target.rule.position)
        _check_siblings(members)
    unknown = [name for name, target in targets.items() if target.rule.role == "unknown"]
    # MLX renames some families' tensors and shifts their norms, and only Qwen3.5's changes can be undone.
    shifted = family.norm_offset and not any(name.endswith(MLX_TURNED) for name in targets)
    if known and not family_file and (unknown or shifted) and is_mlx(checkpoint.tensors):
        raise QuantizeError(
            f"this is an MLX conversion of {family.title}, whose names or norms differ from the original's in ways "
            "that cannot be told from its files; use the original BF16 or FP8 checkpoint"
        )
    if unknown := [name for name in unknown if targets[name].role == "unknown"]:
        notes.append(f"not recognised and left alone: {some(unknown, 24)}; `quantize inspect` drafts a --family file")
    groups = tuple(Group(tuple(own)) for own in fused.values())
    return Model(checkpoint, reading.classify, targets, reading.stacks, groups, tuple(notes), derived)


def _members(tensor: Logical, target: Target, reading: Reading) -> list[Member]:
    rule = target.rule
    numeric = not tensor.is_plain or tensor.encoding.label in FLOATS
    if rule.quantize == "never" or target.place.stack is None or not numeric or not tensor.weights:
        return []
    if rule.split and len(tensor.shape) == 3:
        parts = [target.place.prefix + part for part in rule.split]
        return [Member(m, reading.classify(m.name)) for m in split(tensor, parts, reading.stacks[tensor.name].stored)]
    if not tensor.name.endswith(".weight") and not rule.split:
        return []
    if len(tensor.shape) != 2 or rule.split:
        raise QuantizeError(
            f"{tensor.name} has the shape {list(tensor.shape)}, where its family expects "
            f"{'stacked experts' if rule.split else 'a matrix'}; describe the model with --family"
        )
    transposed = rule.inputs_first and tensor.is_plain
    rows, columns = tensor.shape[:: -1 if transposed else 1]
    return [Member(Matrix(module_name(tensor.name), rows, columns, tensor, transposed=transposed), target)]


def _check_siblings(members: list[Member]) -> None:
    first = members[0].matrix
    for matrix, _ in members[1:]:
        if matrix.columns != first.columns:
            raise QuantizeError(
                f"{first.name} and {matrix.name} share an input, but are {first.columns} and {matrix.columns} "
                "wide; the checkpoint is damaged, or needs a --family file"
            )
    if len({matrix.name for matrix, _ in members}) < len(members):
        raise QuantizeError(f"{first.name} is stored both stacked and by itself; remove the stale shard")
