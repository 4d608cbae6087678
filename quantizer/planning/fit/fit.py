"""Gives a scheme to every group that no flag has decided."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from model_registry import KV_BYTES, TABLES, KvCache, Workload, ranges
from quantizer.core import Options, QuantizeError, calibrates
from quantizer.layouts import Layout
from quantizer.model import Assignment, Group, Model, Schemes, parallel_flags
from schemes import Scheme, all_schemes, get_scheme

from ..recipes import Recipe, precision_of, with_codebook, with_precision
from .advice import Bits, alternatives, fewer_cards, quality
from .allocate import Offer, allocate, least_size
from .cards import Card, parse_cards
from .deployment import OVERHEAD, Deployer, Deployment, Stage
from .goals import TargetBits, TargetSize
from .menus import Item, build_menus, items_of, outstanding_experts

_LOW_BITS = 4.0
_LARGEST_BLOCK, _MOST_SEQUENCES = 8192, 256


@dataclass(frozen=True)
class Fit:
    allocation: tuple[str, ...] = ()
    memory_per_card: Mapping[str, int] = field(default_factory=dict)
    stages: tuple[Mapping[str, int], ...] = ()
    serve_flags: tuple[str, ...] = ()
    serve_variables: tuple[str, ...] = ()
    tp: int | None = None
    expert_parallel: bool = False
    advice: tuple[str, ...] = ()
    alternatives: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def fit(
    model: Model,
    assignment: Assignment,
    pinned: Collection[Group],
    layout: Layout,
    recipe: Recipe,
    options: Options,
    sensitivity: Mapping[str, float],
) -> tuple[Assignment, Fit]:
    if sum(goal is not None for goal in (options.fit, options.target_size, options.target_bits)) > 1:
        raise QuantizeError("pass only one of --fit, --target-size and --target-bits")
    cards = () if options.fit is None else parse_cards(options.fit)
    apart = outstanding_experts(model, sensitivity) if layout.needs_plugin and sensitivity else None
    items = items_of(model, pinned, apart)
    if not (free := [group for item in items for group in item]):
        raise QuantizeError("the flags leave no matrix to choose a scheme for; drop some --set or --exclude")
    fixed = {g: assignment.stored[g] for g in sorted(set(model.groups) - set(free), key=lambda group: group.name)}
    precision, stock_cards = precision_of(model), set() if layout.needs_plugin else set(cards)
    schemes = [
        with_precision(with_codebook(scheme, options.codebook), precision)
        for scheme in _candidates(recipe)
        if layout.serves(scheme) and all(card.runs_in_stock_vllm(scheme, layout.name) for card in stock_cards)
    ]
    menus_of, bits = partial(build_menus, items, schemes, layout, sensitivity), _layer_bits(items, fixed)
    if cards:
        offers, result = _on_cards(
            model, options, Deployer(model, options, layout, items, fixed, menus_of), cards, bits
        )
    else:
        goal = (TargetSize if options.target_bits is None else TargetBits)(model, options)
        menus, budget = menus_of(goal), goal.budget(fixed, free)
        if (missing := least_size(menus) - budget) > 0:
            raise QuantizeError(f"nothing fits: {goal.shortfall(missing, free)}")
        offers, result = allocate(menus, budget), Fit()
    chosen = {group: offer.scheme for item, offer in zip(items, offers, strict=True) for group in item}
    assignment = assignment.requesting({g: None if s == g.source_scheme else s for g, s in chosen.items()})
    assignment = assignment.decoding(group for group, scheme in chosen.items() if scheme is None)
    if not any(assignment.requested.values()):
        notes = ("the model fits as it is, so nothing is quantized further", *result.notes)
        return assignment, replace(
            result, allocation=_describe(items, assignment.requested, ()), notes=notes, alternatives={}
        )
    low = bits(offers) < _LOW_BITS and any(assignment.requested[group] for group in free)
    warning = f"only {bits(offers):.2f} bits a weight fit, which costs accuracy; check the perplexity"
    return assignment, replace(
        result,
        allocation=_describe(items, assignment.requested, apart or ()),
        advice=(quality(bits(offers), calibrates(options)), *result.advice),
        notes=(*[warning] * low, *result.notes),
    )


def _layer_bits(items: Sequence[Item], fixed: Schemes) -> Bits:
    """Of the matrices in the decoder's layers, from an offer for each item."""
    rest = [(g, s) for g, s in fixed.items() if s and g.target.place.stack == "layers" and g.target.role != "mtp"]
    weights = [0 if item[0].target.role in TABLES else sum(group.weights for group in item) for item in items]
    total, pinned = sum(weights) + sum(g.weights for g, _ in rest), 8 * sum(g.bytes_in(s) for g, s in rest)

    def bits(offers: Sequence[Offer]) -> float:
        each = (item[0].bytes_in(offer.scheme) * 8 / item[0].weights for item, offer in zip(items, offers, strict=True))
        return (pinned + sum(count * own for count, own in zip(weights, each, strict=True))) / total if total else 16.0

    return bits


def _on_cards(
    model: Model, options: Options, deployer: Deployer, cards: tuple[Card, ...], bits: Bits
) -> tuple[list[Offer], Fit]:
    if options.tp and len(cards) % options.tp:
        raise QuantizeError(
            f"--tp {options.tp} does not divide the {len(cards)} cards of --fit {options.fit}; drop --tp"
        )
    if not (context := options.context or model.checkpoint.sizes.served.max_context):
        raise QuantizeError("--fit needs a --context, since the config states no longest one")
    workload = Workload(context, options.sequences or 1, KV_BYTES[options.kv_dtype or "auto"], 0)
    found = deployer.require(cards, workload, options.tp)
    advice, pipelined = fewer_cards(deployer, cards, found, bits), len(found.stages) > 1
    if pipelined and len(set(cards)) > 1:
        advice.append("The cards must be in the order of --fit; CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES sets it.")
    if any(card.shared for card in cards):
        advice.append("This memory is shared with the system: let the GPU have all of it, and run little else.")
    has_tower = any(target.role == "vision" for target in model.targets.values())
    split = ",".join(str(len(stage.layers)) for stage in found.stages)
    return found.chosen, Fit(
        memory_per_card=_memory(min(found.stages, key=lambda stage: stage.spare)),
        stages=tuple({"layers": len(stage.layers), **_memory(stage)} for stage in found.stages),
        serve_flags=tuple(_serve_flags(found, deployer.kv_cache)),
        serve_variables=(f"VLLM_PP_LAYER_PARTITION={split}",) * pipelined,
        tp=found.tp,
        expert_parallel=found.expert_parallel,
        advice=tuple(advice),
        alternatives=alternatives(deployer, cards, found, bits, has_tower),
        notes=tuple(deployer.kv_cache.doubts()),
    )


def _memory(stage: Stage) -> dict[str, int]:
    return {"weights": stage.weights, "kv_cache": stage.kv_cache, "overhead": OVERHEAD, "usable": stage.usable}


def _serve_flags(found: Deployment, kv_cache: KvCache) -> list[str]:
    workload, flags = found.workload, parallel_flags(found.tp, found.expert_parallel)
    flags += [f"--pipeline-parallel-size {len(found.stages)}"] if len(found.stages) > 1 else []
    flags += [f"--max-model-len {workload.context}", f"--gpu-memory-utilization {found.usable}"]
    if kv_cache.nbytes(found.tp, workload._replace(batch_tokens=workload.context)) > kv_cache.nbytes(
        found.tp, workload
    ):
        flags.append(f"--max-num-batched-tokens {workload.batch_tokens}")
    if kv_cache.has_states:
        # vLLM does not start unless the cache has a block for every sequence that it may run.
        blocks = workload.sequences * (2 + workload.context // _LARGEST_BLOCK)
        flags.append(f"--max-num-seqs {max(workload.sequences, min(blocks, _MOST_SEQUENCES))}")
    return flags + (["--kv-cache-dtype fp8"] if workload.kv_bytes == 1 else [])


def _candidates(recipe: Recipe) -> list[Scheme]:
    """Whoever names a scheme that is quick to encode gets no slow ones."""
    slow = not recipe.roles or any(get_scheme(name).codec.slow for name in recipe.roles.values())
    return [scheme for scheme in all_schemes() if scheme.has_kernels and (slow or not scheme.codec.slow)]


def _describe(items: Sequence[Item], requested: Schemes, apart: Collection[Group]) -> tuple[str, ...]:
    parts: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for item in items:
        group, module = item[0], item[0].target.server_names[0]
        if group in apart:
            module += f".{ranges(sorted({other.target.expert or 0 for other in item}))}"
        part = "down" if group.target.rule.part == "down" else "gate and up"
        parts[module, group.target.place.layer][part] = scheme.name if (scheme := requested[group]) else "keep"
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (module, layer), schemes in parts.items():
        alike = set(schemes.values())
        choice = alike.pop() if len(alike) == 1 else ", ".join(f"{name} ({part})" for part, name in schemes.items())
        layers[module, choice].append(layer)
    return tuple(
        f"{module}: {choice}" + (f" in layers {ranges(own)}" if own[0] >= 0 else "")
        for (module, choice), own in sorted(layers.items())
    )
