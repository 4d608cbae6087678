"""Estimates from their assembly how the decode GEMMs would do on AMD cards. Nothing is run.

python -m scripts.amd_estimate [--architecture NAME] [SCHEME ...]

It prints the main loop's vector instructions a weight, over the count up to which the card stays bound by memory.
"""

import re
from typing import Any, NamedTuple

import click
import torch

from quantizer.core import table
from schemes import get_scheme
from schemes.kernels import dispatch
from schemes.kernels.architectures import ARCHITECTURES
from schemes.kernels.ops import split_k_counters

from .compiling import compile_instead, prepared

# Bytes a second, and instructions a second over all lanes, from the data sheets.
_RATES = {
    "gfx1201": (640e9, 12e12),  # R9700
    "gfx1100": (960e9, 15.4e12),  # RX 7900 XTX
    "gfx1151": (256e9, 7.4e12),  # Strix Halo
    "gfx942": (5.3e12, 40.9e12),  # MI300X
}
_SCHEMES = (
    "tcq2",
    "tcq3",
    "tcq4",
    "tcq5",
    "rfi2",
    "rfi3",
    "rfi4",
    "rfa_rot",
    "mxfp4_16",
    "int4",
    "rfi5",
    "rfi6",
    "rfi8",
    "fp8_block",
)
_MATRIX = r"v_wmma|v_mfma"


class Loop(NamedTuple):
    vector: float  # instructions for each weight
    matrix: int  # instructions in a turn
    spills: int  # registers


def main_loop(values: dict[str, Any], binary: Any) -> Loop:
    """The shortest run from a label to a branch back to it that holds matrix instructions."""
    assembly = binary.asm["amdgcn"]
    loops = re.findall(r"(?ms)^(?=(\.LBB\w+):(.*?s_c?branch\w* \1$))", assembly)
    body = min((body for _, body in loops if re.search(_MATRIX, body)), key=len)
    matrix, lanes = len(re.findall(_MATRIX, body)), binary.metadata.num_warps * binary.metadata.warp_size
    vector = (len(re.findall(r"(?m)^\s*v_", body)) - matrix) * lanes / (values["BLOCK_N"] * values["BLOCK_K"])
    return Loop(vector, matrix, int(re.findall(r"\.vgpr_spill_count:\s*(\d+)", assembly)[0]))


def estimate(architecture: str, name: str) -> str:
    loops, scheme, (bandwidth, issue) = [], get_scheme(name), _RATES[architecture]

    def on_compiled(kernel: str, values: dict[str, Any], binary: Any) -> None:
        if kernel == "gemm_kernel":
            loops.append(main_loop(values, binary))

    compile_instead(ARCHITECTURES[architecture], on_compiled)
    x = torch.zeros(1, 2048, dtype=torch.bfloat16)
    dispatch.linear(x, prepared(scheme, 1, 256, 2048), None, split_k_counters(x.device))
    (loop,), bound = loops, issue * scheme.nominal_bits / 8 / bandwidth
    return f"{loop.vector:.1f} / {bound:.1f}, {loop.matrix} MMA" + (f", {loop.spills} spills" if loop.spills else "")


@click.command(help=__doc__)
@click.argument("schemes", nargs=-1)
@click.option("--architecture", "architectures", multiple=True, type=click.Choice(list(_RATES)), default=list(_RATES))
def main(schemes: tuple[str, ...], architectures: tuple[str, ...]) -> None:
    rows = [(name, *(estimate(own, name) for own in architectures)) for name in schemes or _SCHEMES]
    click.echo(table([("estimate", *architectures), *rows]))


if __name__ == "__main__":
    main()
