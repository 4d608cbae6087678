"""The perplexity check."""

import json
from dataclasses import asdict
from typing import Any

import click

from quantizer import api
from quantizer.core import table

from .main import main


@main.command()
@click.option("--model", metavar="MODEL", help="A source or a quantized checkpoint.")
@click.option("--base", metavar="MODEL", help="Also measure the KL divergence from this model.")
@click.option("--server", metavar="URL", help="Measure a running vLLM instead.")
@click.option("--text", metavar="FILE", help="[default: WikiText-2 raw, from the Hub]")
@click.option("--chunks", type=click.IntRange(1), metavar="N", help="[default: all]")
@click.option("--context", type=click.IntRange(4), default=512, metavar="N", show_default=True)
@click.option("--device", metavar="cpu|cuda[:N]", help="[default: the GPU if there is one]")
@click.option("--dtype", metavar="float32|bfloat16|float16", help="[default: float32, or bfloat16 for huge layers]")
@click.option("--record", is_flag=True, help="Write the result into the model's card.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def perplexity(as_json: bool, **flags: Any) -> None:
    """Measure perplexity as llama.cpp does, one layer at a time."""
    result = api.perplexity(**flags, progress=True)
    if as_json:
        click.echo(json.dumps(asdict(result)))
        return
    rows = [("Perplexity", f"{result.perplexity:.4f} +/- {result.perplexity_error:.5f}")]
    if result.kl is not None:
        rows += [
            ("Base perplexity", f"{result.base_perplexity:.4f} +/- {result.base_perplexity_error:.5f}"),
            ("Perplexity ratio", f"{result.ratio:.5f} +/- {result.ratio_error:.5f}"),
            ("KL divergence", f"{result.kl:.6f} +/- {result.kl_error:.6f}"),
            ("Same top token", f"{result.same_top:.3%} +/- {result.same_top_error:.3%}"),
        ]
    click.echo(table([*rows, ("Scored", f"{result.tokens:,} tokens in {result.chunks} chunks")]))
