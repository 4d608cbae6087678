"""The commands that describe schemes, families and checkpoints."""

import click

from quantizer.core import table, user_errors

from .main import main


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
    click.echo(table([("SCHEME", "BITS", "SERVED BY", ""), *schemes]) + "\n")
    click.echo(table([("RECIPE", ""), *((recipe.name, recipe.summary) for recipe in all_recipes())]) + "\n")
    click.echo(table([("FAMILY", "", "SHORT NAMES"), *families]))


@main.command()
@click.argument("model")
@click.option("--revision", metavar="R", help="A branch, tag or commit of a Hub model.")
@click.option("--family", metavar="FILE", help="Apply this description.")
@click.option(
    "--draft", is_flag=True, help="Print a description for --family instead, with guesses for the unrecognised."
)
def inspect(model: str, revision: str | None, family: str | None, draft: bool) -> None:
    """Show a model's tensors with their shapes, formats and roles."""
    with user_errors():
        from quantizer.checkpoint import open_checkpoint
        from quantizer.commands import inspect as job
        from quantizer.model import read_model

        if draft and family:
            raise click.UsageError("--draft starts from the built-in rules; drop --family.")
        found = read_model(open_checkpoint(model, revision), family)
        click.echo(job.draft(found) if draft else job.describe(found))
