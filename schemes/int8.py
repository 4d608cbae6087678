"""The int8 matrix path in plain torch, which is the kernels' specification. Weights and inputs have one scale a row."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .codecs.scalar.codec import ScalarCodec
from .scheme import INPUT_VECTOR, Scheme

NO_SCHEME = "int8 activations need layers in a rotated or trellis scheme"
# With fewer, for a linear layer and for the average expert, the activations stay floats: Triton gains little by int8.
LEAST_TOKENS, LEAST_EXPERT_TOKENS = 129, 32


def takes_int8(scheme: Scheme) -> bool:
    """Rotation leaves no outliers, in the weights or in the inputs."""
    return scheme.has_kernels and scheme.input_transform is not None


def int8_factors(scheme: Scheme, scales: Tensor) -> Tensor:
    """For each row of `kernel_scales`' groups: what brings the largest possible weight to 127."""
    if not isinstance(codec := scheme.codec, ScalarCodec):  # A trellis's values are int8 already.
        return scales.new_ones(scales.shape[:-1], dtype=torch.float32)
    largest = codec.scales.of_groups(scales).abs().amax(-1) * (max(map(abs, codec.values.range)) / codec.values.unit)
    return 127 / largest.clamp_(min=1e-30)


def rounded_weights(scheme: Scheme, tensors: Mapping[str, Tensor]) -> Tensor:
    """As `Scheme.decode`, after the rounding to int8."""
    if not isinstance(scheme.codec, ScalarCodec):
        return scheme.decode(tensors)
    assert scheme.input_transform
    scales, row_scales = scheme.codec.kernel_scales({suffix: tensor[None] for suffix, tensor in tensors.items()})
    step = (row_scales / int8_factors(scheme, scales)).T
    return scheme.input_transform.inverse((scheme.codec.decode(tensors) / step).round_() * step, tensors[INPUT_VECTOR])


def rounded_inputs(scheme: Scheme, x: Tensor, vector: Tensor) -> Tensor:
    """[tokens, K]: rounded where they meet the stored weights, and brought back."""
    assert scheme.input_transform
    inverse = 1 / vector.float()
    rotated = scheme.input_transform.forward(x.float(), inverse)
    step = rotated.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return scheme.input_transform.inverse((rotated / step).round_() * step, inverse).to(x.dtype)
