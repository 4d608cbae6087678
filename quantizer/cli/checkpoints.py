"""The commands that take a finished checkpoint."""

from pathlib import Path

import click

from quantizer import api
from quantizer.core import QuantizeError, user_errors

from .main import main
from .summary import worst_lines


@main.command()
@click.argument("folder", metavar="DIR")
@click.option("--source", metavar="MODEL", help="Also measure the errors against this model.")
@click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]")
def verify(folder: str, source: str | None, device: str | None) -> None:
    """Check that a checkpoint is whole and consistent."""
    result = api.verify(folder, source, device=device)
    for note in result.notes:
        click.echo(f"Warning: {note}", err=True)
    if not result.ok:
        raise QuantizeError(f"{folder} does not verify: " + "; also, ".join(result.problems))
    click.echo(f"OK: {folder} holds all its {result.tensors:,} tensors, as its config and index describe them")
    if result.relative_mse is not None:
        click.echo("\n".join([f"Relative MSE against the source: {result.relative_mse}", *worst_lines(result.worst)]))


@main.command()
@click.argument("model", metavar="DIR")
@click.option("--output", required=True, metavar="DIR")
@click.option("--dtype", metavar="bfloat16|float16|float32", help="[default: the source's]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier output of nibblewise.")
def dequantize(model: str, output: str, dtype: str | None, overwrite: bool) -> None:
    """Write a plain checkpoint that transformers loads."""
    click.echo(f"Wrote {api.dequantize(model, output, dtype=dtype, overwrite=overwrite, progress=True)}")


@main.command()
@click.argument("folder", metavar="DIR")
@click.argument("repo", metavar="ORG/NAME")
@click.option("--private", is_flag=True, help="Create a private repository.")
@click.option("--overwrite", is_flag=True, help="Replace another model in that repository.")
def push(folder: str, repo: str, private: bool, overwrite: bool) -> None:
    """Verify an output and upload it to the Hub."""
    click.echo(f"Pushed to {api.push(folder, repo, private=private, overwrite=overwrite)}")


@main.command()
@click.option("--model", required=True, metavar="DIR", help="An output in the plug-in layout.")
@click.option("--tp", type=click.IntRange(1), default=1, metavar="N", show_default=True)
@click.option("--expert-parallel", is_flag=True, help="Experts stay whole.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=256,
    metavar="N",
    show_default=True,
    help="The largest batch to tune.",
)
@click.option("--device", metavar="cuda[:N]")
@click.option("--family", metavar="FILE", help="The description that the model was quantized with, if any.")
def tune(model: str, tp: int, expert_parallel: bool, max_tokens: int, device: str | None, family: str | None) -> None:
    """Find the fastest kernel settings for one parallel layout, on one GPU."""
    with user_errors():
        from quantizer.commands.tune import run

        path, count = run(Path(model).expanduser(), tp, expert_parallel, device, max_tokens, family)
    click.echo(f"Saved {count} settings in {path}, where the plug-in finds them")
