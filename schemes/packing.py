"""Codes on disk: each row is a little-endian bit stream, so column 0 lies in the lowest bits."""

import math

import torch
from torch import Tensor


def codes_per_word(bits: int) -> int:
    """The fewest codes that fill a whole number of bytes."""
    return 8 // math.gcd(bits, 8)


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [N, K] to bytes [N, K * bits / 8]."""
    count = codes_per_word(bits)
    if count == 1:
        return codes
    spread = codes.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[count])
    if bits == 4:  # The common case needs no masks.
        return (spread >> 4).bitwise_or_(spread).to(torch.uint8)
    word = spread & 0xFF
    for i in range(1, count):
        word |= (spread >> (i * (8 - bits))) & ((2**bits - 1) << (i * bits))
    if count * bits == 8:
        return word.to(torch.uint8)
    return word.view(torch.uint8).unflatten(-1, (-1, count))[..., : count * bits // 8].flatten(-2)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Bytes [N, K * bits / 8] to uint8 codes [N, K]."""
    count = codes_per_word(bits)
    words = packed.unflatten(-1, (-1, count * bits // 8))
    columns = []
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        code = words[..., byte] >> shift
        if shift + bits > 8:
            code |= words[..., byte + 1] << (8 - shift)
        columns.append(code & (2**bits - 1))
    return torch.stack(columns, -1).flatten(-2)
