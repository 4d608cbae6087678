"""What the words in a module's name, and in the names of its classes, say about it."""

import re
from collections.abc import Sequence

_WORD = re.compile(r"[A-Z]+[a-z0-9_]*")
# The first that matches.
_ROLES = {
    "shared_expert": r"share",
    "routed_expert": r"experts\.(\d+|\{e\})\.",
    "dense_mlp": r"mlp|ffn|feed_?forward|^fc\d|moe|laurel",
    "linear_attention": r"mamba|delta|linear_?att|conv|ssm|kda",
    "attention": r"att(n|ention)",
}
_ATTENTION = {
    "q": r"q|query|q_b|kv_b|qkv\w*|query_key_value|c_attn|wqkv|in|g|gate|z",
    "k": r"k|key",
    "v": r"v|value",
    "o": r"o|o_b|out|output|dense|c",
}
_FEED_FORWARD = {
    "gate": r"gate|w1|gate_up|input_linear|c_fc_0",
    "up": r"up|w3|fc1|fc_in|c_fc|c_fc_1|dense_h_to_4h|linear_left",
    "down": r"down|w2|fc2|fc_out|c|dense_4h_to_h|output_linear",
}
# vLLM's usual names, for the models that do not list their fused modules.
_FUSED = {r"[qkv]_proj": "qkv_proj", r"q_a_proj|kv_a_proj_with_mqa": "fused_qkv_a_proj"}


def role_of(rest: str, classes: Sequence[str] = (), row_an_expert: bool = False) -> str | None:
    """`rest` is the name below the layer. `classes` start with the layer's, whose words name only the model."""
    of_model = set(_WORD.findall(classes[0])) if classes else set()
    own = ("".join(word for word in _WORD.findall(name) if word not in of_model) for name in classes[1:][-2:])
    words = " ".join([rest, *own]).lower()
    if "router" in words or (row_an_expert and re.search(r"gate(\.|$)", rest)):
        return "router"
    found = (role for role, pattern in _ROLES.items() if re.search(pattern, words))
    return next(found, "linear_attention" if "mixer" in words else None)


def part_of(rest: str, feed_forward: bool) -> str | None:
    word = re.sub(r"^(to_|w(?=[qkvo]$)|in_proj_(?=.))|_?proj$", "", rest.rpartition(".")[2].lower())
    parts = _FEED_FORWARD if feed_forward else _ATTENTION
    return next((part for part, pattern in parts.items() if re.fullmatch(pattern, word)), None)


def is_mixing(rest: str) -> bool:
    """Whether it only mixes residual streams, as hyper-connections do."""
    return bool(re.search(r"hyper_?connection|altup", rest))


def fused_name(rest: str, part: str | None) -> str | None:
    """For one of several matrices that share an input."""
    parent, dot, leaf = rest.rpartition(".")
    names = (name for pattern, name in _FUSED.items() if re.fullmatch(pattern, leaf))
    name = "gate_up_proj" if part in ("gate", "up") else next(names, None)
    return f"{parent}{dot}{name}" if name else None
