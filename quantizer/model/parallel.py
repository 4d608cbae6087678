"""Which tensor-parallel sizes vLLM can serve: it must cut heads, matrices and their groups of weights evenly."""

from collections.abc import Sequence

from model_registry import TABLES, Target, divided_counts, layer_heads, needs_an_expert_a_rank
from quantizer.core import QuantizeError
from schemes import Scheme

from .model import Group, Model

SIZES = (2, 4, 8, 16)
_VOCABULARY_PADDING = 64


def _ranks(model: Model, target: Target, tp: int) -> int:
    """Into how many pieces a matrix is cut. One with no part is replicated, and so are KV heads if they are few."""
    if target.rule.part in ("k", "v"):
        return min(tp, layer_heads(model.checkpoint.sizes.served, target.place.layer)[1] or tp)
    return tp if target.rule.part else 1


def rank_shape(model: Model, group: Group, tp: int, expert_parallel: bool) -> tuple[int, int]:
    """The rows and columns of a fused group that one rank holds."""
    ranks = 1 if expert_parallel and group.target.expert is not None else tp
    if group.target.rule.part in ("o", "down"):
        return sum(matrix.rows for matrix in group.matrices), group.columns // ranks
    rows = [matrix.rows // _ranks(model, target, ranks) for matrix, target in group.members]
    if [target.rule.part for _, target in group.members] == ["q", "k"]:  # The keys are loaded again as the values.
        rows.append(rows[1])
    return sum(rows), group.columns


def expert_count(model: Model) -> int:
    """Of the layer with the fewest. It is 0 in a dense model, for which vLLM refuses expert parallelism."""
    return min(model.expert_counts().values(), default=model.checkpoint.sizes.served.experts or 0)


def parallel_flags(tp: int, expert_parallel: bool) -> list[str]:
    """For `vllm serve`."""
    flags = [f"--tensor-parallel-size {tp}"] if tp > 1 else []
    return [*flags, "--enable-expert-parallel"] if expert_parallel else flags


def split_fault(model: Model, group: Group, scheme: Scheme | None, tp: int) -> str | None:
    for matrix, target in group.members:
        ranks, by_columns = _ranks(model, target, tp), target.rule.part in ("o", "down")
        length = matrix.columns if by_columns else matrix.rows
        length += -length % _VOCABULARY_PADDING if target.role in TABLES else 0
        if length % ranks:
            return f"TP {tp} does not divide the width {length} of {matrix.name}"
        groups = model.checkpoint.sizes.count("mamba_n_groups", "n_groups")
        if scheme and groups and groups % ranks and matrix.name.endswith(".in_proj"):
            return f"TP {tp} does not divide the {groups} Mamba groups, so vLLM can cut {matrix.name} only unquantized"
        if scheme and ranks > 1:
            multiple = scheme.column_alignment if by_columns else scheme.row_alignment
            if length // ranks % multiple:
                return (
                    f"TP {tp} cuts the width {length} of {matrix.name} into {length // ranks}, "
                    f"and {scheme.name} needs a multiple of {multiple}"
                )
    return None


def _distinct(pairs: Sequence[tuple[Group, Scheme | None]]) -> list[tuple[Group, Scheme | None]]:
    """One of a layer's experts stands for the rest."""
    kinds: dict[object, tuple[Group, Scheme | None]] = {}
    for group, scheme in pairs:
        shape = group.members[0].matrix.rows, group.columns
        kinds.setdefault((scheme, group.target.rule, group.target.place.layer, shape), (group, scheme))
    return list(kinds.values())


class Splits:
    def __init__(self, model: Model, quantized: Sequence[tuple[Group, Scheme]] = ()) -> None:
        self._model, self._config, self._experts = model, model.checkpoint.sizes.served, expert_count(model)
        self._plain, self._quantized = _distinct([(group, None) for group in model.groups]), _distinct(quantized)
        layers = {group.target.place.layer for group, _ in self._plain if group.target.place.stack == "layers"}
        self._counts = divided_counts(self._config, sorted(layers) or [0])

    def fault(self, tp: int, expert_parallel: bool) -> str | None:
        return self._model_fault(tp, expert_parallel) or self._cut_fault(self._quantized, tp, expert_parallel)

    def _model_fault(self, tp: int, expert_parallel: bool) -> str | None:
        """What no scheme would mend."""
        for count in self._counts:
            if not count.takes(tp):
                nor = ", nor is it a multiple of them" if count.replicated else ""
                return f"TP {tp} does not divide the model's {count.size} {count.what}{nor}"
        if 0 < self._experts < tp and (expert_parallel or needs_an_expert_a_rank(self._config)):
            return f"TP {tp} is more than the model's {self._experts} experts"
        return self._cut_fault(self._plain, tp, expert_parallel)

    def _cut_fault(self, pairs: Sequence[tuple[Group, Scheme | None]], tp: int, expert_parallel: bool) -> str | None:
        cut = ((group, scheme) for group, scheme in pairs if not expert_parallel or group.target.expert is None)
        return next(filter(None, (split_fault(self._model, *pair, tp) for pair in cut)), None)

    def require(self, tp: int, expert_parallel: bool) -> None:
        if fault := self.fault(tp, expert_parallel):
            switch = "drop" if expert_parallel else "use"
            other = "" if self.fault(tp, not expert_parallel) else f"{switch} --expert-parallel, or "
            scheme = "" if self._model_fault(tp, expert_parallel) else " or another scheme"
            raise QuantizeError(f"{fault}; {other}choose another size{scheme} ({self.summary()})")

    def summary(self) -> str:
        def verdict(tp: int) -> str:
            if not self.fault(tp, False):
                return "divides"
            return "does not divide" if self.fault(tp, True) else "needs expert parallelism"

        sizes = [tp for tp in SIZES if (self._config.heads or tp) % tp == 0]
        return "; ".join(f"TP {tp} {verdict(tp)}" for tp in sizes or SIZES[:1])
