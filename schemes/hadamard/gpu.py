import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import PROGRAM_ELEMENTS

from .reference import ROTATION


@triton.jit
def hadamard(x: tl.tensor, MMAS: tl.constexpr = 0) -> tl.tensor:
    """The orthonormal Hadamard transform of each row of a float32 tile, which is 32 or 64 wide.

    MMAs cost less than butterflies across warps. One keeps 8 bits of each input, and two keep 16.
    """
    rows: tl.constexpr = x.shape[0]
    size: tl.constexpr = x.shape[1]
    if MMAS == 0:
        for _ in tl.static_range(5 if size == 32 else 6):
            even, odd = tl.split(tl.reshape(x, [rows, size // 2, 2]))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), [rows, size])
    else:
        # An entry's sign is the parity of the bits that its row and its column share.
        shared = tl.arange(0, size)[:, None] & tl.arange(0, size)[None, :]
        signs = (0x3F800000 | 0x6996 >> ((shared ^ shared >> 4) & 15) << 31).to(tl.float32, bitcast=True)
        matrix, high = signs.to(tl.bfloat16, "rtz"), x.to(tl.bfloat16)
        rest = tl.dot((x - high.to(tl.float32)).to(tl.bfloat16), matrix) if MMAS == 2 else tl.zeros_like(x)
        x = tl.dot(high, matrix, rest)
    return x * size**-0.5


@triton.jit(do_not_specialize=["total"])
def _rotate_kernel(X: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    pointers = X + index.to(tl.int64) * 32 + tl.arange(0, 32)[None, :]
    tl.store(pointers, hadamard(tl.load(pointers, mask=index < total, other=0.0)), mask=index < total)


def rotate_(x: Tensor) -> None:
    total, block = x.numel() // ROTATION, PROGRAM_ELEMENTS // ROTATION
    _rotate_kernel[(triton.cdiv(total, block),)](x, total, block)
