"""The flags of the main job."""

import json
import re
from pathlib import Path
from typing import Any

import click

from quantizer import api
from quantizer.core import VERSION, Options, QuantizeError

from .group import Commands
from .summary import report_json, report_text


def _settings(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for value in values:
        selector, _, scheme = value.rpartition("=")
        if not selector or not scheme:
            raise click.BadParameter(f"{value!r} must be ROLE_OR_GLOB=SCHEME, like attention=same.")
        settings.pop(selector, None)  # The last one wins, so a repeat moves to the end.
        settings[selector] = scheme
    return settings


def _codebook(text: str | None) -> list[int] | None:
    if text is None:
        return None
    is_file = not re.search(r"[\d\]][\s,]+-?\d", text) and Path(text).is_file()
    content = Path(text).read_text(encoding="utf-8-sig", errors="replace") if is_file else text
    try:
        return [int(word) for word in re.split(r"[\s,;\[\]()]+", content) if word]
    except ValueError:
        raise QuantizeError(f"--codebook {text} must be 16 whole numbers from -128 to 127, or a file of them") from None


def _experts(text: str | None) -> list[tuple[int, int]]:
    pairs = [re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", word) for word in text.split(",")] if text else []
    if not all(pairs):
        raise QuantizeError(f"--keep-experts {text} must be LAYER:EXPERT pairs, like 5:4,23:21")
    return [(int(pair[1]), int(pair[2])) for pair in pairs if pair]


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="nibblewise")
@click.option("--model", metavar="MODEL", help="A folder, a Hub id, or a short name from `quantize list`.")
@click.option("--scheme", metavar="SCHEME", help="A scheme or recipe from `quantize list`.")
@click.option("--output", metavar="DIR", help="[default: <model>-<scheme>, in the current folder]")
@click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model.")
@click.option("--set", multiple=True, callback=_settings, metavar="ROLE_OR_GLOB=SCHEME|same|keep", help="Repeats.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Keep these tensors as they are. Repeats.")
@click.option("--codebook", metavar="VALUES|FILE", help="Another table of 16 int8 values.")
@click.option("--importance", default="auto", metavar="auto|weights|off", help="What weights the search's error.")
@click.option(
    "--layout", metavar="compressed-tensors|quark|plugin", help="[default: what stock vLLM serves, else plugin]"
)
@click.option("--family", metavar="FILE", help="A TOML description of a model that the registry lacks.")
@click.option(
    "--tp", type=click.IntRange(1), metavar="N", help="Refuse a plan that N-way tensor parallelism cannot serve."
)
@click.option("--expert-parallel", is_flag=True, help="With --tp: experts stay whole.")
@click.option("--shard-size", default=Options().shard_size, metavar="SIZE", show_default=True)
@click.option("--calibrate", is_flag=True, help="Measure the model on a built-in sample, and round with LDLQ.")
@click.option("--calibrate-text", metavar="FILE", help="Calibrate on this text instead.")
@click.option("--save-statistics", metavar="FILE", help="Keep what calibration measures.")
@click.option("--statistics", metavar="FILE", help="Reuse that.")
@click.option("--imatrix", metavar="FILE", help="An importance matrix from llama.cpp.")
@click.option("--keep-experts", metavar="LAYER:EXPERT,...", help="Keep these at source precision.")
@click.option("--fit", metavar="CARDS", help="Choose schemes to fit cards like 8xR9700 or 2x24GB.")
@click.option("--context", type=click.IntRange(1), metavar="N", help="With --fit. [default: the model's longest]")
@click.option("--sequences", type=click.IntRange(1), metavar="N", help="With --fit: how many at once. [default: 1]")
@click.option("--kv-dtype", metavar="auto|fp8", help="With --fit. [default: 16 bits]")
@click.option(
    "--usable-memory", type=click.FloatRange(0, 1, min_open=True), metavar="X", help="With --fit. [default: 0.9]"
)
@click.option("--target-size", metavar="SIZE", help="Choose schemes to fit a size like 120GB.")
@click.option("--target-bits", type=float, metavar="BITS", help="Choose schemes that average these bits in the layers.")
@click.option("--device", metavar="cpu|cuda[:N,...]|all", help="[default: the GPU if there is one]")
@click.option("--gpu-streaming", is_flag=True, help="Stay within 2 GiB of GPU memory and 2 GiB of RAM.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Worker threads for each device.")
@click.option("--max-memory", metavar="SIZE", help="A cap on the workers' buffers, like 512MB.")
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster with shared storage.")
@click.option("--push", metavar="ORG/NAME", help="Upload the output to the Hub.")
@click.option("--private", is_flag=True, help="With --push: create a private repository.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output of nibblewise.")
@click.option("--dry-run", is_flag=True, help="Print the plan, from headers alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the summary.")
@click.pass_context
def main(
    ctx: click.Context,
    model: str | None,
    scheme: str | None,
    output: str | None,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Quantizes a language model's weights for vLLM.

    \b
    quantize --model MiniMax-M2.7 --scheme mxfp4_16 --gpu-streaming
    """
    given = [p.opts[0] for p in ctx.command.params if _was_given(ctx, p)]
    if ctx.invoked_subcommand:
        if given:
            raise click.UsageError(f"{given[0]} does not apply before `{ctx.invoked_subcommand}`.")
        return
    if not given:
        click.echo(ctx.get_help())
        ctx.exit(2)
    if model is None:
        raise click.UsageError("Missing option --model.")
    flags["codebook"] = _codebook(flags["codebook"])
    flags["keep_experts"] = _experts(flags["keep_experts"])
    job = api.plan if dry_run else api.quantize
    report = job(model, scheme, output, options=Options(**flags, progress=True))
    click.echo(json.dumps(report_json(report)) if as_json else report_text(report, dry_run))


def _was_given(ctx: click.Context, parameter: click.Parameter) -> bool:
    return ctx.get_parameter_source(parameter.name or "") == click.core.ParameterSource.COMMANDLINE
