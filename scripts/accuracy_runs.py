"""The rows of the tables in docs/accuracy.md."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from quantizer import Options
from schemes import all_schemes

DATA_FREE_PEERS = ("llama.cpp IQ4_NL", "llm-compressor MXFP4A16", "llm-compressor NVFP4A16")
CALIBRATED_PEERS = ("llm-compressor GPTQ", "llm-compressor AWQ")
IMATRIX_PEERS = tuple(f"llama.cpp {kind} imatrix" for kind in ("IQ2_XXS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"))
PEERS = (*DATA_FREE_PEERS, *CALIBRATED_PEERS, *IMATRIX_PEERS)


class Run(NamedTuple):
    table: str
    name: str
    scheme: str | None = None
    options: Options = Options()


def runs(model: str, statistics: Path, reuses: bool) -> Iterator[Run]:
    """Unless it `reuses` the statistics, a calibrated run makes its own first pass, and saves none."""
    calibrated = Options(calibrate=True, statistics=statistics if reuses else None)
    for name in ("rfa_rot", "mxfp4", "nvfp4", "int4", "tcq2", "tcq3", "tcq4", "tcq5"):
        yield Run("spread", f"{name} --calibrate", name, calibrated)
        yield Run("spread", f"{name} --calibrate --quick", name, replace(calibrated, quick=True))
        yield Run("spread", name, name)
    yield Run("spread", "rfi6 --calibrate", "rfi6", calibrated)
    yield from (Run("spread", peer) for peer in CALIBRATED_PEERS)
    if model == "Granite":  # SmolLM2's widths are no multiples of these types' blocks.
        yield from (Run("spread", peer) for peer in IMATRIX_PEERS)
    for bits in (2.57, 3.57):
        yield Run("spread", f"--target-bits {bits} --calibrate", None, replace(calibrated, target_bits=bits))
    for name in ("rfa_rot", "tcq4"):
        yield Run("int8", name, name)
    for name in ("rfa_rot", "mxfp4", "nvfp4"):
        yield Run("quick", name, name, replace(calibrated, quick=True))
    for scheme in all_schemes():
        yield Run("default", scheme.name, scheme.name)
        # The default is one of the two, so only the other needs a run of its own.
        if scheme.codec.weighted:
            default_is_off = (model == "Granite" and not scheme.output_transform) or scheme.name == "mxfp4"
            other = "weights" if default_is_off else "off"
            yield Run(other, scheme.name, scheme.name, Options(importance=other))
    yield from (Run("default", peer) for peer in DATA_FREE_PEERS)
    measured = Options(statistics=statistics)
    yield Run("allocation", "uniform 4.5", "rfa_rot", measured)
    for bits, low, high in ((4.5, "rfi4", "rfi5"), (5.5, "rfa_rot", "rfi6")):
        yield Run("allocation", f"by sensitivity {bits}", None, replace(measured, target_bits=bits))
        yield Run("allocation", f"by layer order {bits}", low, replace(measured, set={f"first {bits}": high}))
