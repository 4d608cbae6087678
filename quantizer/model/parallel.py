"""Which tensor-parallel sizes cut the quantized matrices between groups, as the server needs."""

from collections.abc import Sequence

from quantizer.core import QuantizeError
from schemes import Scheme

from .model import Group, Model

SIZES = (2, 4, 8, 16)


def rank_shape(model: Model, group: Group, tp: int, expert_parallel: bool) -> tuple[int, int]:
    """The rows and columns of a fused group that one rank holds. A matrix with no part is replicated."""
    ranks = 1 if expert_parallel and group.target.expert is not None else tp
    kv_ranks = min(ranks, model.checkpoint.sizes.kv_heads or ranks)
    cuts = {"q": ranks, "gate": ranks, "up": ranks, "k": kv_ranks, "v": kv_ranks}
    rows = sum(matrix.rows // cuts.get(target.rule.part or "", 1) for matrix, target in group.members)
    if [target.rule.part for _, target in group.members] == ["q", "k"]:  # The keys are loaded again as the values.
        rows += group.members[1].matrix.rows // kv_ranks
    return rows, group.columns // (ranks if group.target.rule.part in ("o", "down") else 1)


def parallel_flags(tp: int, expert_parallel: bool) -> list[str]:
    """For `vllm serve`."""
    flags = [f"--tensor-parallel-size {tp}"] if tp > 1 else []
    return [*flags, "--enable-expert-parallel"] if expert_parallel else flags


def split_fault(model: Model, group: Group, scheme: Scheme, tp: int) -> str | None:
    for matrix, target in group.members:
        part = target.rule.part
        # With fewer key-value heads than ranks, the server replicates them.
        ranks = min(tp, model.checkpoint.sizes.kv_heads or tp) if part in ("k", "v") else tp
        length, multiple = (
            (matrix.columns, scheme.column_alignment) if part in ("o", "down") else (matrix.rows, scheme.row_alignment)
        )
        if part and ranks > 1 and length % (ranks * multiple):
            return (
                f"TP {tp} cuts the width {length} of {matrix.name} into {length / ranks:g}, "
                f"and {scheme.name} needs a multiple of {multiple}"
            )
    return None


class Splits:
    def __init__(self, model: Model, quantized: Sequence[tuple[Group, Scheme]] = ()) -> None:
        self._model = model
        self._heads = model.checkpoint.sizes.heads
        kinds = {(s, g.target.rule, g.members[0].matrix.rows, g.columns): (g, s) for g, s in reversed(quantized)}
        self._groups = list(kinds.values())

    def fault(self, tp: int, expert_parallel: bool) -> str | None:
        if self._heads and self._heads % tp:
            return f"TP {tp} does not divide the model's {self._heads} attention heads"
        cut = [(group, scheme) for group, scheme in self._groups if not expert_parallel or group.target.expert is None]
        return next(filter(None, (split_fault(self._model, *pair, tp) for pair in cut)), None)

    def require(self, tp: int, expert_parallel: bool) -> None:
        if fault := self.fault(tp, expert_parallel):
            other = "use --expert-parallel, " if not self.fault(tp, True) else ""
            raise QuantizeError(f"{fault}; {other}choose another size or another scheme ({self.summary()})")

    def summary(self) -> str:
        def verdict(tp: int) -> str:
            if not self.fault(tp, False):
                return "divides"
            return "does not divide" if self.fault(tp, True) else "needs expert parallelism"

        sizes = [tp for tp in SIZES if not self._heads or self._heads % tp == 0]
        return "; ".join(f"TP {tp} {verdict(tp)}" for tp in sizes or SIZES[:1])
