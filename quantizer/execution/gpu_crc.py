"""CRC-32 on the GPU. It spares the host a pass over the output, and also covers the way there."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from quantizer.core.crc import POLYNOMIAL, join, shift, times

_BLOCK = 1024
_POLYNOMIAL = tl.constexpr(POLYNOMIAL - 2**32)


@triton.jit(do_not_specialize=["padding", "inverted"])
def _fold_kernel(
    Words: tl.tensor, Powers: tl.tensor, Out: tl.tensor, padding: tl.tensor, inverted: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A block's words, each multiplied as `times` does by the power for its place, and added up."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) - padding
    word, power = tl.load(Words + index, mask=index >= 0, other=0), tl.load(Powers + tl.arange(0, BLOCK))
    product = tl.zeros_like(word)
    for bit in tl.static_range(32):
        product ^= power & (word << bit >> 31)
        power = (power >> 1 & 0x7FFFFFFF) ^ (_POLYNOMIAL & -(power & 1))
    tl.store(Out + tl.program_id(0), tl.xor_sum(product, 0) ^ inverted)


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


@cache
def _powers(stride: int, device: torch.device) -> Tensor:
    """For words that stand for `stride` bytes each. The data's own also take the CRC's factor of x^32."""
    powers = [shift(4 if stride == 4 else 0)]
    while len(powers) < _BLOCK:
        powers.append(times(powers[-1], shift(stride)))
    return torch.tensor([_signed(power) for power in reversed(powers)], dtype=torch.int32, device=device)


def checksum(tensor: Tensor) -> Tensor:
    """zlib's CRC-32 of a tensor of whole 32-bit words, as one int32. It does not wait for the device."""
    words, stride = tensor.contiguous().view(-1).view(torch.uint8).view(torch.int32), 4
    of_zeros = _signed(join(0xFFFFFFFF, 0xFFFFFFFF, tensor.nbytes))
    while True:
        out = words.new_empty(triton.cdiv(len(words), _BLOCK))
        inverted = of_zeros if len(out) == 1 else 0
        _fold_kernel[(len(out),)](words, _powers(stride, words.device), out, -len(words) % _BLOCK, inverted, _BLOCK)
        if len(out) == 1:
            return out
        words, stride = out, stride * _BLOCK
