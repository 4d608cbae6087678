"""Works out the family of an architecture that has no file, from what its model shows about each tensor."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .classifier import module_name
from .config import ModelConfig
from .family import DERIVED
from .guessing import fused_name, is_mixing, part_of, role_of
from .quirks import AUDIO, VLLM_STACKS, amendments, why_not_quantized
from .rules import ANY_BLOCK

Description = dict[str, Any]  # the contents of a family file
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_NARROW = 64  # Fewer rows or columns hold little, and are the gates and step sizes that bear no error.


class Evidence(NamedTuple):
    name: str  # in the checkpoint
    shape: tuple[int, ...]
    kind: str  # linear, experts, another matrix, norm, embedding, head, other, or outside the language model
    layer: int | None = None
    classes: tuple[str, ...] = ()  # of the modules from the layer down to its own
    source: int | None = None  # equal for modules that were given the same input
    norm: str | None = None  # the module that produced that input
    order: int = 0  # in the forward pass
    row_parallel: bool = False
    parts: tuple[str, ...] = ()  # what an experts' tensor holds of gate, up and down
    transposed: bool = False  # whether the inputs come first


def derive_family(config: ModelConfig, evidence: Iterable[Evidence], layers: str, norm_offset: int) -> Description:
    """`layers` is transformers' own name for the stack."""
    prefixes, by_layer, model = {layers: None}, defaultdict[str, dict[str, Evidence]](dict), {}
    for item in evidence:
        module = module_name(item.name)
        if item.layer is not None and (place := re.fullmatch(rf"((.+?)\.{item.layer}\.)(.+)", module)):
            prefixes[place[2]] = None
            if not item.name.endswith(".bias") or place[3] not in by_layer[place[1]]:
                by_layer[place[1]][place[3]] = item._replace(norm=item.norm and item.norm.removeprefix(place[1]))
        else:
            model[re.sub(r"\.\d+\..*", ".*", module)] = _outside_the_layers(item)
    rules: dict[str, Any] = {}
    for own in by_layer.values():
        for pattern, rule in _layer_rules(config, own):
            rules.setdefault(pattern, rule)
    return {
        "name": DERIVED,
        "title": f"{config.model_type}, derived",
        "extends": "decoder",
        "norm_offset": norm_offset,
        "prefixes": {"layers": [*prefixes, *VLLM_STACKS.get(config.model_type, ())]},
        "layer": rules,
        "model": model,
    }


def _outside_the_layers(item: Evidence) -> str:
    if item.kind == "outside":
        return "other" if AUDIO.search(item.name) or not re.search("vis|image|project", item.name) else "vision"
    return item.kind if item.layer is None else "unknown"


def _layer_rules(config: ModelConfig, layer: dict[str, Evidence]) -> Iterator[tuple[str, Any]]:
    blocks: dict[tuple[str, str], dict[str, Evidence]] = defaultdict(dict)
    for rest, item in sorted(layer.items(), key=lambda pair: (pair[1].order, pair[1].parts)):
        role = role_of(rest, item.classes, item.shape[:1] in ((1,), (config.experts,)))
        if item.kind == "experts":
            yield from _expert_rules(rest, item)
        elif role == "router" or item.kind != "linear" or role is None or is_mixing(rest):
            matrix = item.kind in ("linear", "matrix") and min(item.shape[-2:]) >= _NARROW and not is_mixing(rest)
            yield (
                rest,
                "router" if role == "router" else "unknown" if matrix else "norm" if item.kind == "norm" else "other",
            )
        else:
            blocks[rest.rpartition(".")[0], role][rest] = item
    leaves = Counter(rest.rpartition(".")[2] for rest, item in layer.items() if len(item.shape) > 1)
    for (_, role), matrices in blocks.items():
        for rest, rule in _block_rules(config, role, matrices):
            # vLLM often names a block otherwise than the checkpoint does, and the last word is enough if it is unique.
            if role != "routed_expert" and leaves[rest.rpartition(".")[2]] == 1:
                names = rule.get("server", [rest])
                rule["server"] = [*names, *(ANY_BLOCK + name.rpartition(".")[2] for name in names)]
            yield rest, rule


def _expert_rules(rest: str, item: Evidence) -> Iterator[tuple[str, Any]]:
    if len(item.shape) == 2:
        block, names = _NUMBER.split(rest)[0][:-1], [_NUMBER.sub("{E}", rest, count=1)]
    else:
        parent = rest.rpartition(".")[0]
        block = parent if parent.endswith("experts") else f"{parent}.experts"
        names = [f"{block}.{{E}}.{part}_proj" for part in item.parts]
        yield rest, {"role": "routed_expert", "split": names, "transposed": item.transposed}
    for name, part in zip(names, item.parts, strict=False):
        norm = {"norm": item.norm} if item.norm and part != "down" else {}
        yield (
            name,
            {"role": "routed_expert", "part": part, "server": list(dict.fromkeys([block, "mlp.experts"])), **norm},
        )


def _block_rules(config: ModelConfig, role: str, matrices: dict[str, Evidence]) -> Iterator[tuple[str, Any]]:
    """For the linear layers of one attention, mixer or MLP, in the order of their use."""
    feed_forward = role in ("routed_expert", "shared_expert", "dense_mlp")
    parts = {rest: part_of(rest, feed_forward) for rest in matrices}
    last = "down" if feed_forward else "o"
    final = [*matrices][-1]
    if last not in parts.values() and len(matrices) > 1 and not why_not_quantized(config.model_type, final):
        parts[final] = last
    sharing, kept = defaultdict[object, list[str]](list), set[str]()
    for rest, item in matrices.items():
        parts[rest] = last if item.row_parallel else parts[rest]
        if why_not_quantized(config.model_type, rest) or (min(item.shape) < _NARROW and parts[rest] not in ("k", "v")):
            kept.add(rest)
        sharing[rest if parts[rest] == last else item.source or item.shape[1], rest in kept].append(rest)
    for group in sharing.values():
        group.sort(key=lambda rest: ("q", "k", "v", "gate", "up", None, last).index(parts[rest]))
        for rest in group:
            rule: dict[str, Any] = {"role": role, "part": parts[rest], "norm": matrices[rest].norm}
            if role == "routed_expert":
                rule["server"], rest = _NUMBER.split(rest)[0][:-1], _NUMBER.sub("{E}", rest)
            elif len(group) > 1:
                fused = fused_name(rest, parts[rest])
                rule |= {"shares": group[0], "server": fused and [fused, rest]}
            if matrices[rest].transposed:
                rule |= {"inputs_first": True, "quantize": "with_plugin"}
            rule |= amendments(config.model_type, rest)
            if rest in kept:
                rule |= {"quantize": "by_name", "norm": None}
            yield rest, {key: value for key, value in rule.items() if value}
