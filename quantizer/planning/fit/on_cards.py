"""The budget of --fit: what vLLM leaves for weights on one card."""

import bisect
import math
from collections.abc import Sequence

from model_registry import ATTENTION, KV_BYTES, KvCache, Target, Workload
from quantizer.core import Options, QuantizeError
from quantizer.layouts import Layout
from quantizer.model import Group, Model, Schemes, expert_count, parallel_flags, rank_shape
from schemes import Scheme

from .cards import GIB, Cards
from .goals import Goal, kept_bytes

# Activations, graphs and the runtime, from a server's log on an R9700.
OVERHEAD = int(2.7 * GIB)
USABLE = 0.9
_CUT_BY_THE_SERVER = ("embedding", "head", "attention")
_LARGE_CARD = 70 * GIB  # where vLLM's default batch grows from 2,048 tokens to 8,192
_LARGEST_BLOCK, _MOST_SEQUENCES = 8192, 256


class OnCards(Goal):
    """Sizes are those on one card."""

    def __init__(self, model: Model, options: Options, layout: Layout, cards: Cards) -> None:
        super().__init__(model, options)
        self.cards, self.tp = cards, cards.number
        self.usable = options.usable_memory or USABLE
        context = options.context or model.checkpoint.sizes.served.max_context
        if not context:
            raise QuantizeError("--fit needs a --context, since the config states no longest one")
        batch_tokens = 8192 if cards.memory >= _LARGE_CARD else 2048
        self.workload = Workload(context, options.sequences or 1, KV_BYTES[options.kv_dtype or "auto"], batch_tokens)
        self._least_expert_share = 0 if layout.needs_plugin else model.family.least_expert_share
        self.kv_cache = kv_cache_of(model)
        self.cache = self.kv_cache.nbytes(self.tp, self.workload)
        widths = {(g.columns, g.source_scheme) for g in model.groups if _is_expert_down(g)}
        multiples = ((width, scheme.column_alignment if scheme else 32) for width, scheme in widths)
        uneven = any(width % (cards.number * max(32, multiple)) for width, multiple in multiples)
        self.expert_parallel = 1 < self.tp <= expert_count(model) and (options.expert_parallel or uneven)
        self._experts = model.expert_counts()

    def size_of(self, group: Group, scheme: Scheme | None) -> float:
        if group.target.role == "mtp":  # Loaded only for speculative decoding.
            return 0
        rows, columns = rank_shape(self.model, group, self.tp, self.expert_parallel)
        own = scheme.nbytes(rows, columns) if scheme else rows * columns * 2
        if group.target.expert is None:
            return own
        matrix = group.members[0].matrix
        width = matrix.columns if group.target.rule.part == "down" else matrix.rows
        padding = max(1, self._least_expert_share * self.tp / width) if self.tp > 1 else 1
        count = self._experts[group.target.place.prefix]
        return own * padding * (math.ceil(count / self.tp) / count if self.expert_parallel else 1)

    def weights(self, stored: Schemes) -> float:
        """With everything that is in no group."""
        rest = (
            kept_bytes(tensor) / (self.tp if target.role in _CUT_BY_THE_SERVER else 1)
            for tensor, target in self.model.ungrouped()
            if target.role != "mtp"
        )
        return sum(rest) + sum(self.size_of(group, scheme) for group, scheme in stored.items())

    def budget(self, fixed: Schemes, free: Sequence[Group]) -> float:
        return self.cards.memory * self.usable - OVERHEAD - self.cache - self.weights(fixed)

    def shortfall(self, missing: float, free: Sequence[Group]) -> str:
        def cache_at(context: int) -> int:
            return self.kv_cache.nbytes(self.tp, self.workload._replace(context=context))

        steps = range(0, self.workload.context, 1000)
        context = max(bisect.bisect_right(steps, self.cache - missing, key=cache_at) - 1, 0) * 1000
        return (
            f"even the smallest schemes need {missing / GIB:.1f} GiB more on each of "
            f"{self.tp} x {self.cards.name}; "
            + (f"a --context of {context} would fit" if context else "no context would fit")
        )

    def serve_flags(self) -> list[str]:
        flags = parallel_flags(self.tp, self.expert_parallel)
        flags += [f"--max-model-len {self.workload.context}", f"--gpu-memory-utilization {self.usable}"]
        context, sequences, _, batch_tokens = self.workload
        if self.kv_cache.nbytes(self.tp, self.workload._replace(batch_tokens=context)) > self.cache:
            flags.append(f"--max-num-batched-tokens {batch_tokens}")
        if self.kv_cache.has_states:
            # vLLM does not start unless the cache has a block for every sequence that it may run.
            blocks = sequences * (2 + context // _LARGEST_BLOCK)
            flags.append(f"--max-num-seqs {max(sequences, min(blocks, _MOST_SEQUENCES))}")
        return flags + (["--kv-cache-dtype fp8"] if self.workload.kv_bytes == 1 else [])


def _is_expert_down(group: Group) -> bool:
    return group.target.expert == 0 and group.target.rule.part == "down"


def kv_cache_of(model: Model) -> KvCache:
    layers: dict[int, list[tuple[Target, int]]] = {
        target.place.layer: []
        for target in model.targets.values()
        if target.place.stack == "layers" and target.role != "mtp"
    }
    for group in (group for group in model.groups if group.target.role in ATTENTION):
        layers[group.target.place.layer] += [(target, matrix.rows) for matrix, target in group.members]
    if not any(layers.values()):
        raise QuantizeError("--fit found no attention layers to size the KV cache by; use --target-size")

    def rows_of(name: str) -> int:
        return tensor.shape[0] if (tensor := model.checkpoint.tensors.get(name)) else 0

    return KvCache(model.checkpoint.sizes.served, layers, rows_of)
