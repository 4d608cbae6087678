"""The flags of the main job."""

import json
from typing import Any

import click

from quantizer import api
from quantizer.core import VERSION, Options

from .group import Commands, echo
from .summary import report_json


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="nibblewise")
@click.option("--model", metavar="MODEL", help="A folder, a Hub id, or a short name from `quantize list`.")
@click.option("--scheme", metavar="SCHEME", help="A scheme or recipe from `quantize list`.")
@click.option("--output", metavar="DIR", help="[default: <model>-<scheme>, in the current folder]")
@click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model.")
@click.option("--set", multiple=True, metavar="ROLE_OR_GLOB=SCHEME|same|keep", help="Repeats.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Keep these tensors as they are. Repeats.")
@click.option("--text-only", is_flag=True, help="Leave out the vision and audio towers.")
@click.option("--codebook", metavar="VALUES|FILE", help="Another table of 16 int8 values.")
@click.option("--importance", default="auto", metavar="auto|weights|off", help="What weights the search's error.")
@click.option(
    "--layout", metavar="compressed-tensors|quark|plugin", help="[default: what stock vLLM serves, else plugin]"
)
@click.option("--family", metavar="NAME|FILE", help="A family from `quantize list`, or a TOML description of one.")
@click.option("--tp", metavar="N", help="Refuse a plan that N-way tensor parallelism cannot serve.")
@click.option("--expert-parallel", is_flag=True, help="With --tp: experts stay whole.")
@click.option("--shard-size", default=Options().shard_size, metavar="SIZE", show_default=True)
@click.option("--calibrate", is_flag=True, help="Fit the rounding to the model's outputs on a built-in sample.")
@click.option("--calibrate-text", metavar="FILE", help="Calibrate on this text instead.")
@click.option("--quick", is_flag=True, help="With --calibrate: plain LDLQ, which is faster and less accurate.")
@click.option("--save-statistics", metavar="FILE", help="Keep what calibration measures.")
@click.option("--statistics", metavar="FILE", help="Reuse that.")
@click.option("--imatrix", metavar="FILE", help="An importance matrix from llama.cpp.")
@click.option(
    "--keep-experts", multiple=True, metavar="LAYER:EXPERT,...", help="Keep these at source precision. Repeats."
)
@click.option("--fit", metavar="CARDS", help="Choose schemes to fit cards like 8xR9700, 7900XTX, 32GB+24GB or auto.")
@click.option("--context", metavar="N", help="With --fit, like 128k. [default: the model's longest]")
@click.option("--sequences", metavar="N", help="With --fit: how many at once. [default: 1]")
@click.option("--kv-dtype", metavar="auto|fp8", help="With --fit. [default: 16 bits]")
@click.option("--usable-memory", metavar="X", help="With --fit. [default: 0.9]")
@click.option("--target-size", metavar="SIZE", help="Choose schemes to fit a size like 120GB.")
@click.option("--target-bits", metavar="BITS", help="Choose schemes that average these bits in the layers.")
@click.option("--device", metavar="cpu|cuda[:N,...]|all", help="[default: the GPU if there is one]")
@click.option("--gpu-streaming", is_flag=True, help="Stay within 2 GiB of GPU memory and 2 GiB of RAM.")
@click.option("--threads", metavar="N", help="Worker threads for each device.")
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
    job = api.plan if dry_run else api.quantize
    report = job(model, scheme, output, options=Options(**flags, progress=True))
    echo(json.dumps(report_json(report)) if as_json else str(report))


def _was_given(ctx: click.Context, parameter: click.Parameter) -> bool:
    return ctx.get_parameter_source(parameter.name or "") == click.core.ParameterSource.COMMANDLINE
