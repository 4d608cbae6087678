import triton
import triton.language as tl
from torch import Tensor

from schemes.backends import PROGRAM_ELEMENTS

from .reference import ROTATION


@triton.jit
def hadamard_signs(SIZE: tl.constexpr) -> tl.tensor:
    """Float32 [SIZE, SIZE]. An entry's sign is the parity of the bits that its row and its column share."""
    shared = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    return (0x3F800000 | 0x6996 >> ((shared ^ shared >> 4) & 15) << 31).to(tl.float32, bitcast=True)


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
        # A power of two is exact in the matrix, where it costs nothing.
        gain: tl.constexpr = 0.125 if size == 64 else 1.0
        matrix, rest = (hadamard_signs(size) * gain).to(tl.bfloat16, "rtz"), tl.zeros_like(x)
        if MMAS == 2:
            high = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            x, rest = high, tl.dot((x - high).to(tl.bfloat16), matrix)
        x = tl.dot(x.to(tl.bfloat16), matrix, rest)
    return x if MMAS > 0 and size == 64 else x * size**-0.5


@triton.jit(do_not_specialize=["total"])
def _rotate_kernel(X: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    pointers = X + index.to(tl.int64) * 32 + tl.arange(0, 32)[None, :]
    tl.store(pointers, hadamard(tl.load(pointers, mask=index < total, other=0.0)), mask=index < total)


def rotate_(x: Tensor) -> None:
    total, block = x.numel() // ROTATION, PROGRAM_ELEMENTS // ROTATION
    _rotate_kernel[(triton.cdiv(total, block),)](x, total, block)
