"""An encoder exists three times: as the `reference` in plain torch, for the `cpu` in numba, for the `gpu` in Triton."""

import os
from importlib import import_module
from typing import Any, Literal

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# For one Triton program. The interpreter's cost is per program, so it gets few, large ones.
PROGRAM_ELEMENTS = 1 << 16 if INTERPRETED else 1024

Backend = Literal["reference", "cpu", "gpu"]


def implementation(package: str, backend: Backend) -> Any:
    # Imported on demand: numba is slow to load, and Triton comes only with GPU builds of torch.
    return import_module(f"{package}.{backend}")
