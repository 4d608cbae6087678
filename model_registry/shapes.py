"""The shape that config.json gives each role's tensors."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .classifier import Target
from .config import ModelConfig
from .rules import ATTENTION, FEED_FORWARD

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_SHARED_WIDTHS = (
    *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    *("share_expert_dim", "shared_intermediate_size"),
)


class Size(NamedTuple):
    """The lengths that an axis may have: any, if the config does not say."""

    setting: str = ""
    lengths: frozenset[int] = frozenset()
    # Models lay out their heads in too many ways for a disagreement to prove a fault.
    firm: bool = True
    may_be_padded: bool = False

    def admits(self, length: int) -> bool:
        return not self.lengths or length in self.lengths

    def times(self, *factors: int) -> "Size":
        """By any one of the factors."""
        return self._replace(lengths=frozenset(map(math.prod, itertools.product(self.lengths, factors))))


ANY = Size()


class Shapes:
    """For one layer, since a setting may be a list by layer, or be replaced in `per_layer_config`."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        self._text = {**config.text, **_section(_by_layer(config.text), str(layer))}
        self._layer = layer
        self.hidden = self._first("hidden_size", "n_embd", "d_model")
        self.experts = self._first(*_EXPERTS)
        self.expert_input = self._first("routed_expert_hidden_size", "moe_latent_size", self.hidden.setting)

    def of(self, target: Target, name: str) -> tuple[Size, ...]:
        """A matrix is [out_features, in_features]. Empty if nothing is known."""
        rule, rest = target.rule, target.place.rest
        if target.place.stack == "vision":
            width = _section(self._text, "vision_config").get("hidden_size")
            size = Size("vision_config.hidden_size", frozenset([width]), False) if type(width) is int else ANY
            return _facing(target, ANY, size) if rule.quantize != "never" else ()
        if rule.part and rest.startswith("laurel."):  # Gemma 3n's low-rank MLP
            return _facing(target, self._first("laurel_rank"), self.hidden)
        if rule.role in FEED_FORWARD and rule.part:
            inner = self._inner(rule.role).times(2 if rest.endswith(("gate_up_proj", "input_linear")) else 1)
            return _facing(target, inner, self.expert_input if rule.role == "routed_expert" else self.hidden)
        if rule.role in ATTENTION and rule.quantize != "never":
            return self._attention(target)
        if rule.role == "router" and name.endswith(".weight"):
            return ANY if rest.endswith("shared_expert_gate") else self.experts, self.hidden
        if rule.role in ("embedding", "head") and not rest.endswith("per_layer"):
            return self._first("padded_vocab_size", "vocab_size")._replace(may_be_padded=True), self.hidden
        return (self.hidden,) if rule.role == "norm" and target.place.stack and "." not in rest else ()

    def _value(self, key: str) -> int:
        value = self._text.get(key)
        if isinstance(value, list) and 0 <= self._layer < len(value):
            value = value[self._layer]
        return value if type(value) is int and value > 0 else 0

    def _first(self, *keys: str) -> Size:
        return next((Size(key, frozenset([self._value(key)])) for key in keys if self._value(key)), ANY)

    def _inner(self, role: str) -> Size:
        if role == "dense_mlp":
            dense = self._first("dense_intermediate_size", "intermediate_size_mlp", "intermediate_size")
            return dense.times(1, 2) if self._text.get("use_double_wide_mlp") else dense
        routed = self._first("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
        if role == "routed_expert":
            return routed
        counts = {self._value("n_shared_experts"), self._value("num_shared_experts")} - {0}
        own = self._first(*_SHARED_WIDTHS)
        return own.times(1, *counts) if own.lengths else routed.times(*counts)

    def _attention(self, target: Target) -> tuple[Size, ...]:
        leaf, value, rule = target.place.rest.rpartition(".")[2], self._value, target.rule
        outer = self.hidden if rule.part == "o" or (rule.norm and "." not in rule.norm) else ANY
        if leaf in ("q_b_proj", "wq_b", "kv_b_proj"):
            outer = self._first("kv_lora_rank" if leaf == "kv_b_proj" else "q_lora_rank")
        if rule.role == "linear_attention":
            keys, values = (value(f"linear_num_{x}_heads") * value(f"linear_{x}_head_dim") for x in ("key", "value"))
            lengths = {"in_proj_qkv": {values and 2 * keys + values}, "in_proj_z": {values}, "out_proj": {values}}
        else:
            lengths = self._head_lengths() if "indexer" not in target.place.rest else {}
        inner = Size("the number and size of the heads", frozenset(lengths.get(leaf, ())) - {0}, False)
        return _facing(target, inner, outer)

    def _head_lengths(self) -> dict[str, set[int]]:
        value, heads = self._value, self._value("num_attention_heads")
        if latent := value("kv_lora_rank"):
            plain, rotary, values = value("qk_nope_head_dim"), value("qk_rope_head_dim"), value("v_head_dim")
            queries = {heads * (plain + rotary)}
            lengths = {"q_proj": queries, "q_b_proj": queries, "kv_b_proj": {heads * (plain + values)}}
            return lengths | {"kv_a_proj_with_mqa": {latent + rotary}, "o_proj": {heads * values}}
        # Some kinds of layer have heads of their own, under these settings.
        other = _section(self._text, "attention_other_setting").get("num_attention_heads")
        counts = {heads, value("num_attention_heads_per_layer"), value("swa_num_attention_heads")}
        counts |= {other} if type(other) is int else set()
        kv_counts = {value("num_key_value_heads") or value("num_attention_groups") or heads}
        kv_counts |= {value("num_global_key_value_heads"), value("swa_num_key_value_heads")}
        sizes = {value("head_dim") or (heads and value(self.hidden.setting) // heads)}
        sizes |= {value("global_head_dim"), value("swa_head_dim"), value("v_head_dim")}
        queries, keys = ({count * size for count in own for size in sizes} for own in (counts, kv_counts))
        gated = {2 * length for length in queries}  # An output gate's rows lie among the queries'.
        return {"q_proj": queries | gated, "wq_b": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}


def _facing(target: Target, inner: Size, outer: Size) -> tuple[Size, Size]:
    return (outer, inner) if target.rule.part in ("o", "down") else (inner, outer)


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}


def _by_layer(text: Mapping[str, Any]) -> dict[str, Any]:
    """transformers pads the layers' numbers with zeros."""
    return {key.lstrip("0") or "0": own for key, own in _section(text, "per_layer_config").items()}


def is_mtp_module(target: Target) -> bool:
    """Only an MTP layer has it."""
    return target.place.rest == "eh_proj"


def is_tied(config: ModelConfig) -> bool:
    return config.text.get("tie_word_embeddings") is True


def needs_a_head(config: ModelConfig) -> bool:
    generates = any(word in str(config.text.get("architectures")) for word in ("CausalLM", "ConditionalGeneration"))
    return generates and config.text.get("tie_word_embeddings") is False
