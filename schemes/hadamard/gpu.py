import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import PROGRAM_ELEMENTS

from .reference import ROTATION


@triton.jit
def hadamard32(x: tl.tensor) -> tl.tensor:
    """The orthonormal Hadamard transform of each row of a float32 [rows, 32] tile."""
    rows: tl.constexpr = x.shape[0]
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, [rows, 16, 2]))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), [rows, 32])
    return x * 32**-0.5


@triton.jit(do_not_specialize=["total"])
def _rotate_kernel(X: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    pointers = X + index.to(tl.int64) * 32 + tl.arange(0, 32)[None, :]
    tl.store(pointers, hadamard32(tl.load(pointers, mask=index < total, other=0.0)), mask=index < total)


def rotate_(x: Tensor) -> None:
    total, block = x.numel() // ROTATION, PROGRAM_ELEMENTS // ROTATION
    _rotate_kernel[(triton.cdiv(total, block),)](x, total, block)
