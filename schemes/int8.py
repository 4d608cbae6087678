"""The int8 matrix path in plain torch, which is the kernels' specification. Weights and inputs have one scale a row."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .codecs.scalar.codec import ScalarCodec
from .scheme import INPUT_VECTOR, Scheme

NO_SCHEME = "int8 activations need layers in a rotated or trellis scheme"
# With fewer, for a linear layer and for the average expert, the activations stay floats: Triton gains little by int8.
LEAST_TOKENS, LEAST_EXPERT_TOKENS = 129, 32
_CHUNK_BYTES = 8 << 20  # of codes that are decoded at once


def takes_int8(scheme: Scheme) -> bool:
    """Rotation leaves no outliers, in the weights or in the inputs."""
    return scheme.has_kernels and scheme.input_transform is not None


def int8_factors(scheme: Scheme, codes: Tensor, scales: Tensor) -> Tensor:
    """For each row of the codes, and of `kernel_scales`' groups: what brings its largest weight to 127."""
    if not isinstance(codec := scheme.codec, ScalarCodec):  # A trellis's values are int8 already.
        return scales.new_ones(scales.shape[:-1], dtype=torch.float32)
    # A group counts as at least half full, so that a scale over zeros still fits the kernels' float16.
    least, rows = max(map(abs, codec.values.range)) / 2, max(1, _CHUNK_BYTES // codes.shape[-1])
    largest = scales.new_empty(scales.shape[:-1], dtype=torch.float32)
    for own, groups, out in zip(*(t.flatten(0, 1).split(rows) for t in (codes, scales, largest)), strict=True):
        peaks = codec.values.decode(own).abs_().unflatten(1, (-1, codec.scales.group)).amax(2).clamp_(min=least)
        torch.amax(peaks * codec.scales.of_groups(groups).abs(), 1, out=out)
    return 127 / (largest / codec.values.unit).clamp_(min=1e-30)


def rounded_weights(scheme: Scheme, tensors: Mapping[str, Tensor]) -> Tensor:
    """As `Scheme.decode`, after the rounding to int8."""
    if not isinstance(scheme.codec, ScalarCodec):
        return scheme.decode(tensors)
    assert scheme.input_transform
    scales, row_scales = scheme.codec.kernel_scales({suffix: tensor[None] for suffix, tensor in tensors.items()})
    step = (row_scales / int8_factors(scheme, tensors[scheme.codes_suffix][None], scales)).T
    return scheme.input_transform.inverse((scheme.codec.decode(tensors) / step).round_() * step, tensors[INPUT_VECTOR])


def rounded_inputs(scheme: Scheme, x: Tensor, vector: Tensor) -> Tensor:
    """[tokens, K]: rounded where they meet the stored weights, and brought back."""
    assert scheme.input_transform
    inverse = 1 / vector.float()
    rotated = scheme.input_transform.forward(x.float(), inverse)
    step = rotated.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return scheme.input_transform.inverse((rotated / step).round_() * step, inverse).to(x.dtype)
