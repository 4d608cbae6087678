"""The flags of the subcommands."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click

from quantizer import api
from quantizer.core import QuantizeError, normalised, readable, table, user_errors, worst_lines

from .group import echo
from .main import main
from .summary import comparison_text, diagnosis_text


@main.command()
@click.argument("folder", metavar="DIR")
@click.option("--source", metavar="MODEL", help="Also measure the errors against this model.")
@click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]")
def verify(folder: str, source: str | None, device: str | None) -> None:
    """Check that a checkpoint is whole and consistent."""
    result = api.verify(folder, source, device=device)
    for note in result.notes:
        echo(f"Warning: {note}", err=True)
    if not result.ok:
        raise QuantizeError(f"{folder} does not verify: " + "; also, ".join(result.problems))
    echo(f"OK: {folder} holds all its {result.tensors:,} tensors, as its config and index describe them")
    if result.relative_mse is not None:
        echo("\n".join([f"Relative MSE against the source: {result.relative_mse}", *worst_lines(result.worst)]))


@main.command()
@click.argument("model", metavar="DIR")
@click.option("--output", required=True, metavar="DIR")
@click.option("--dtype", metavar="bfloat16|float16|float32", help="[default: the source's]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output of nibblewise.")
def dequantize(model: str, output: str, dtype: str | None, overwrite: bool) -> None:
    """Write a plain checkpoint that transformers loads."""
    echo(f"Wrote {api.dequantize(model, output, dtype=dtype, overwrite=overwrite, progress=True)}")


@main.command()
@click.argument("folder", metavar="DIR")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--private", is_flag=True, help="Create a private repository.")
@click.option("--overwrite", is_flag=True, help="Replace another model in that repository.")
def push(folder: str, repo: str, private: bool, overwrite: bool) -> None:
    """Verify an output and upload it to the Hub."""
    echo(f"Pushed to {api.push(folder, repo, private=private, overwrite=overwrite)}")


@main.command()
@click.option("--model", required=True, metavar="DIR", help="An output in the plug-in layout.")
@click.option("--tp", default="1", metavar="N", show_default=True)
@click.option("--expert-parallel", is_flag=True, help="Experts stay whole.")
@click.option("--max-tokens", default="256", metavar="N", show_default=True, help="The largest batch to tune.")
@click.option("--device", metavar="cuda[:N]")
@click.option("--family", metavar="NAME|FILE", help="The description that the model was quantized with, if any.")
@normalised
def tune(
    model: str, tp: int, expert_parallel: bool, max_tokens: int, device: str | None = None, family: Path | None = None
) -> None:
    """Find the fastest kernel settings for one parallel layout, on one GPU."""
    with user_errors():
        from quantizer.commands.tune import run

        path, count = run(Path(model), tp, expert_parallel, device, max_tokens, family)
    echo(f"Saved {count} settings in {path}, where the plug-in finds them")


@main.command("list")
def list_command() -> None:
    """Show the schemes, recipes and model families."""
    from model_registry import all_families
    from quantizer.layouts import LAYOUTS
    from quantizer.planning import all_recipes
    from schemes import all_schemes

    with user_errors():
        schemes = [
            (
                " = ".join((scheme.name, *scheme.aliases)),
                f"{scheme.nominal_bits:.2f}",
                "stock vLLM" if LAYOUTS[0].serves(scheme) else "plug-in",
                scheme.summary,
            )
            for scheme in all_schemes()
        ]
        families = [(family.name, family.title, " ".join(family.models)) for family in all_families()]
    echo(table([("SCHEME", "BITS", "SERVED BY", ""), *schemes]) + "\n")
    echo(table([("RECIPE", ""), *((recipe.name, recipe.summary) for recipe in all_recipes())]) + "\n")
    echo(table([("FAMILY", "", "SHORT NAMES"), *families]))


@main.command()
@click.argument("model")
@click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model.")
@click.option("--family", metavar="NAME|FILE", help="Apply this description.")
@click.option("--draft", is_flag=True, help="Print a description for --family instead: derived, or guessed from names.")
@normalised
def inspect(model: str, draft: bool, revision: str | None = None, family: Path | None = None) -> None:
    """Show a model's tensors with their shapes, formats and roles."""
    with user_errors():
        from quantizer.checkpoint import open_checkpoint
        from quantizer.commands import inspect as job
        from quantizer.model import read_model

        if draft and family:
            raise click.UsageError("--draft starts from the built-in rules; drop --family.")
        found = read_model(open_checkpoint(model, revision), family)
        echo(job.draft(found) if draft else job.describe(found))


def _scoring_flags(command: Any) -> Any:
    flags = [
        click.option("--text", metavar="FILE", help="[default: WikiText-2 raw, from the Hub]"),
        click.option("--chunks", metavar="N", help="[default: all]"),
        click.option("--context", default="512", metavar="N", show_default=True),
        click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]"),
        click.option(
            "--dtype", metavar="float32|bfloat16|float16", help="[default: float32, or bfloat16 for huge layers]"
        ),
        click.option("--record", is_flag=True, help="Write the result into the model card."),
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    ]
    for option in reversed(flags):
        command = option(command)
    return command


@main.command()
@click.option("--model", metavar="MODEL", help="A source or a quantized checkpoint.")
@click.option("--base", metavar="MODEL", help="Also measure the KL divergence from this model.")
@click.option("--server", metavar="URL", help="Measure a running vLLM instead.")
@click.option("--activations", default="auto", metavar="auto|int8", help="Round as the kernels' int8 path does.")
@_scoring_flags
def perplexity(as_json: bool, **flags: Any) -> None:
    """Measure perplexity as llama.cpp does, one layer at a time."""
    result = api.perplexity(**flags, progress=True)
    if as_json:
        echo(json.dumps(asdict(result)))
        return
    rows = [("Perplexity", f"{result.perplexity:.4f} +/- {result.perplexity_error:.5f}")]
    if result.kl is not None:
        rows += [
            ("Base perplexity", f"{result.base_perplexity:.4f} +/- {result.base_perplexity_error:.5f}"),
            ("Perplexity ratio", f"{result.ratio:.5f} +/- {result.ratio_error:.5f}"),
            ("KL divergence", f"{result.kl:.6f} +/- {result.kl_error:.6f}"),
            ("Same top token", f"{result.same_top:.3%} +/- {result.same_top_error:.3%}"),
        ]
    echo(table([*rows, ("Scored", f"{result.tokens:,} tokens in {result.chunks} chunks")]))


@main.command()
@click.argument("models", metavar="DIR...", nargs=-1, required=True)
@click.option("--base", required=True, metavar="MODEL", help="Their source.")
@click.option("--plot", metavar="FILE", help="Draw KL divergence against size, as .png, .svg or .pdf.")
@_scoring_flags
def compare(as_json: bool, **flags: Any) -> None:
    """Measure several checkpoints against their source, which runs once."""
    found = api.compare(**flags, progress=True)
    echo(json.dumps(asdict(found)) if as_json else comparison_text(found))


@main.command()
@click.argument("model", metavar="DIR")
@click.option("--prompt", metavar="TEXT", help="[default: a conversation, a line at a time]")
@click.option("--max-tokens", default="512", metavar="N", show_default=True, help="Of each answer.")
@click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]")
@normalised
def chat(model: str, max_tokens: int, prompt: str | None = None, device: str | None = None) -> None:
    """Try a checkpoint in transformers, without a server."""
    if prompt is not None and not prompt.strip():
        raise click.UsageError("--prompt is empty.")
    with user_errors():
        from quantizer.commands.chat import run

        run(model, [readable(prompt)] if prompt else _typed(), device, max_tokens, partial(click.echo, nl=False))


def _typed() -> Iterator[str]:
    while True:
        click.echo("> " * sys.stdin.isatty(), nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        yield from filter(None, [readable(line.strip())])


@main.command()
@click.option("--model", metavar="DIR", help="Check only what this output needs.")
@click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(as_json: bool, **flags: Any) -> None:
    """Check every encoder and kernel on this machine, and time them."""
    from quantizer.commands.doctor import run

    try:
        with user_errors():
            found = run(**flags)
    except QuantizeError as error:
        if as_json:
            echo(json.dumps({"ok": False, "error": str(error)}))
        raise
    checks = [check._asdict() | {"ok": not check.fault} for check in found.checks]
    echo(json.dumps({"ok": found.ok, **found._asdict(), "checks": checks}) if as_json else diagnosis_text(found))
    if not found.ok:
        raise QuantizeError("some results are wrong on this machine; please report what is printed above")
