"""How each server gives a module its scheme from a Quark config: None, "fp4" or "fp8_e4m3".

These restate vLLM 0.33 and 0.35 (QuarkConfig), SGLang 1.0.1 (QuarkConfig) and ATOM (QuantizationConfig in config.py).
`parts` are the checkpoint's names for what a fused module holds.
"""

import re
from fnmatch import fnmatchcase


class Refused(Exception):
    """The server stops with an error."""


def _agreed(values):
    if any(value != values[0] for value in values):
        raise Refused("the parts of a fused module differ")
    return values[0]


def _excluded_from_the_start(config, name, parts):
    """vLLM and SGLang: by the module's own name, by an expert below it, or by its parts."""

    def listed(one):
        return any(re.match(e[3:], one) if e.startswith("re:") else e == one for e in config["exclude"])

    below = name.endswith(".experts") and any(entry.startswith(f"{name}.") for entry in config["exclude"])
    return listed(name) or below or _agreed([listed(part) for part in parts or [name]])


def _entry(config, name, plain_key_matches):
    for key, entry in config["layer_quant_config"].items():
        if fnmatchcase(name, key) if "*" in key else plain_key_matches(key):
            return entry
    return config["global_quant_config"]


def vllm(config, name, parts=()):
    if _excluded_from_the_start(config, name, parts):
        return None
    weight = _agreed([_entry(config, one, lambda key, one=one: one in key) for one in parts or [name]])["weight"]
    if weight.get("is_dynamic"):
        raise Refused("no scheme")
    return weight["dtype"]


def sglang(config, name, parts=()):
    if _excluded_from_the_start(config, name, parts):
        return None
    weight = _agreed([_entry(config, one, one.__eq__) for one in parts or [name]])["weight"]
    if weight["qscheme"] == "per_block" and weight.get("is_dynamic") is not False:
        raise Refused("no scheme")
    return weight["dtype"]


def atom(config, name, parts=()):
    """ATOM writes the fused name into every entry that names a part, and then searches with its patterns."""
    fused = name.rpartition(".")[2]

    def renamed(entry):
        own = [part.rpartition(".")[2] for part in parts]
        return next((entry.replace(part, fused, 1) for part in own if f".{part}" in entry), entry)

    for entry in map(renamed, config["exclude"]):
        if entry.startswith("re:"):
            found = re.search(entry[3:], name)
        else:
            found = fnmatchcase(name, entry) or fnmatchcase(name, f"{entry}.*")
        if found or (fused == "experts" and entry.startswith(f"{name}.")):
            return None
    table = {renamed(key): entry for key, entry in reversed(config["layer_quant_config"].items())}
    return _entry({**config, "layer_quant_config": table}, name, lambda key: name in key)["weight"]["dtype"]
