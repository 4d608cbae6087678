from typing import Any

from torch import Tensor

from schemes import simd

from .reference import ROTATION

_load = simd.loader(ROTATION)


@simd.kernel
def _rotate(x: Any) -> None:
    for start in range(0, len(x), ROTATION):
        simd.store(x, start, simd.butterflies(_load(x, start)) * ROTATION**-0.5)


def rotate_(x: Tensor) -> None:
    _rotate(x.numpy().ravel())
