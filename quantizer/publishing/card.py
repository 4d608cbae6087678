"""The model card."""

import re
from typing import Any

import yaml

from model_registry import hub_id
from quantizer.core import size, unknown_share
from quantizer.formats import KERNELS, SOURCE_CARD, UNQUANTIZED, Run, Source

_INHERITED = ("license", "license_name", "license_link", "pipeline_tag")
_UNKNOWN = (
    "{:.0%} of it is tensors that no rule describes, which were left unquantized. A `--family` file, which "
    "`quantize inspect MODEL --draft` starts, would take them.\n"
)
_BEGIN, _END = "<!-- perplexity -->", "<!-- end of perplexity -->"
_DOWNLOAD = "    hf download {} --local-dir model"
_VLLM = "vLLM 0.33 to 0.35"
_PLUGIN = (
    "The wheel holds the vLLM plug-in and the kernels for this format. The kernels have run on NVIDIA's H100 and H200. "
    "For other cards they are only compiled: NVIDIA's from the RTX 30 series on, and AMD's MI200 to MI355X, RX 7000, "
    "RX 9000, R9700 and Strix Halo. `quantize doctor --model model` checks them on yours, and with transformers "
    "installed, `quantize chat model` tries the model without a server.\n"
)
_STOCK = (
    f"It needs no plug-in. This layout has been loaded in {_VLLM} on a CPU, and has not been run on a GPU, "
    "where vLLM's own kernels serve it.\n"
)
_VERDICTS = {
    "divides": "Tensor parallelism works on {} GPUs.",
    "needs expert parallelism": "On {} GPUs it needs `--enable-expert-parallel`.",
    "does not divide": "It does not divide over {} GPUs; use pipeline parallelism there.",
}


def _parallel_sizes(summary: str) -> str:
    sizes = {words: re.findall(rf"TP (\d+) {verdict}", summary) for verdict, words in _VERDICTS.items()}
    return " ".join(words.format(" or ".join(own)) for words, own in sizes.items() if own) + "\n"


def with_repository(card: bytes, name: str) -> bytes:
    return re.sub(_DOWNLOAD.format(r"\S+").encode(), lambda _: _DOWNLOAD.format(name).encode(), card)


def _text(value: object) -> str:
    """Names come from the source, so no character of theirs may act as Markdown or HTML."""
    return re.sub(r"[^\w .,:+-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", str(value))


def _source_metadata(card: bytes) -> dict[str, Any]:
    front = re.match(r"\s*---\s*\n(.*?)\n---", card.decode("utf-8-sig", "replace"), re.DOTALL)
    try:
        fields = yaml.safe_load(front[1]) if front else None
    except (yaml.YAMLError, RecursionError, ValueError):
        return {}
    if not isinstance(fields, dict):
        return {}
    kept: dict[str, Any] = {}
    for key in _INHERITED:
        value = fields.get(key)
        if isinstance(value, str):
            kept[key] = " ".join(value.split())
        elif isinstance(value, list) and all(isinstance(entry, str) for entry in value):
            kept[key] = [" ".join(entry.split()) for entry in value]
    return kept


def front_matter(source: Source, source_card: bytes | None, *tags: str) -> str:
    """The part that the Hub validates. It takes only its own ids as `base_model`."""
    base = source.repo or hub_id(source.name)
    metadata = {
        **({"base_model": base, "base_model_relation": "quantized"} if base else {}),
        **_source_metadata(source_card or b""),
        "tags": ["nibblewise", "vllm", *tags],
    }
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, width=10**6)}---\n"


def model_card(run: Run, source_card: bytes | None) -> bytes:
    source = run.source
    rows = [
        f"| {role.role} | {_text(role.scheme)} | {size(role.output_bytes)} "
        f"| {role.bits_per_weight:.2f} | {role.relative_mse or ''} |"
        for role in run.roles
    ]
    plugin = run.layout == "plugin"
    lines = [
        front_matter(source, source_card, run.scheme),
        f"# {_text(source.name)}, {'' if run.scheme == UNQUANTIZED else 'quantized to '}{_text(run.scheme)}\n",
        f"{size(run.output_bytes)} at {run.bits_per_weight:.2f} bits per weight, in the {run.layout} layout.",
        f"The source's own card is [{SOURCE_CARD}]({SOURCE_CARD}).\n" if source_card is not None else "",
        "## Serve it\n",
        f"With {_VLLM if plugin else 'vLLM'} installed:\n",
        _DOWNLOAD.format("ORG/NAME"),
        *([f"    pip install model/{KERNELS}/*.whl"] if plugin else []),
        "    " + " ".join([*run.serve_variables, "vllm serve model", *run.serve_flags]) + "\n",
        _PLUGIN if plugin else _STOCK,
        _parallel_sizes(run.tensor_parallel),
        "## What it holds\n",
        "| Role | Scheme | Size | Bits per weight | Relative MSE |\n|---|---|---|---|---|",
        *rows,
        "\nRelative MSE is the sum of squared errors over the sum of squared weights.\n",
        *([_UNKNOWN.format(share)] if (share := unknown_share(run.roles)) else []),
        f"{_BEGIN}\nIts perplexity and KL divergence have not been measured.\n{_END}\n",
        "## How it was made\n",
        "    " + " ".join(run.command.splitlines()),
    ]
    return ("\n".join(lines) + "\n").encode()


def with_perplexity(card: str, sentence: str) -> str:
    """Leaves the rest of the card, which its owner may have edited, as it is."""
    section = f"{_BEGIN}\n## Perplexity\n\n{sentence}\n{_END}"
    before, found, rest = card.partition(_BEGIN)
    return f"{before}{section}{rest.partition(_END)[2]}" if found and _END in rest else f"{card}\n{section}\n"
