"""Compiles a module's kernels for every number of tokens, so that no request waits for the compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels.configs import LARGEST_BUCKET
from .nn import QuantizedExperts, QuantizedLinear, banks_of

_STEP = 32  # Beyond 128 tokens, the choice of a kernel changes only at its multiples.
_done: set[object] = set()


def token_counts(most: int) -> list[int]:
    """Between them they take every kernel that any count up to `most` does."""
    counts = [*range(1, 128), *range(128, LARGEST_BUCKET + 2 * _STEP, _STEP)]
    while counts[-1] < most:  # From there on, a choice holds for at least a tenth more tokens.
        counts.append(counts[-1] * 11 // 10)
    return sorted({min(count, most) for count in counts})


def warm_up(
    module: QuantizedLinear | QuantizedExperts,
    dtype: torch.dtype,
    most_tokens: int,
    top_k: int = 0,
    biases: Sequence[Tensor | None] = (None,),
) -> None:
    """For a repacked module on a GPU. Only the first of each kind has anything to compile."""
    banks, device = banks_of(module), next(module.parameters()).device
    kind = getattr(module, "activation", None), *((bank.scheme, bank.shape) for bank in banks)
    if device.type != "cuda" or (key := (device, dtype, most_tokens, top_k, len(biases), *kind)) in _done:
        return
    for count in reversed(token_counts(most_tokens)):  # The later ones reuse the memory of the first.
        x = torch.zeros(count, banks[0].shape[1], dtype=dtype, device=device)
        if isinstance(module, QuantizedExperts):
            padding = torch.full((count, top_k), -1, dtype=torch.int32, device=device)
            module(x, torch.zeros_like(padding, dtype=torch.float32), padding)
        else:
            for bias in biases:
                module(x, bias)
    _done.add(key)
