"""Packed matrices and layers of experts, with what they should compute."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from schemes import get_scheme
from schemes.encoding import Statistics, encode
from schemes.int8 import rounded_weights
from schemes.kernels import dispatch, ops
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.repack import prepare, scheme_of
from schemes.nn import Bank, Rows
from tests.support.checkpoints import relative_error

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
HALF = DTYPES[-1]
TOLERANCE = {torch.float32: 1e-11, torch.float16: 2e-6, torch.bfloat16: 8e-5}  # relative MSE
ACTIVATIONS = [
    Activation("silu", 10.0),
    Activation("silu", 7.0, 1.702, 1.0),
    Activation("capped_silu", 7.0),
    Activation("gelu"),
    Activation("gelu_tanh"),
    Activation("situ", 0.0, 4.0, 25.0),
]


def rounded_up(size, *schemes, axes=(0,)):
    """To whole runs of rows, or of the given axes."""
    return size + -size % math.lcm(*(scheme.shape_multiple[axis] for scheme in schemes for axis in axes))


def bank(scheme, count, rows, columns, dtype=torch.float32, shared_balance=True, int8=False):
    """Packed matrices, and what they stand for."""
    weights = torch.randn(count, rows, columns) * 0.02 * torch.rand(count, rows, 1).add(0.2)
    if scheme is None:
        return prepare(None, {"weight": weights.to(DEVICE, dtype)}, columns), weights.to(dtype).float().to(DEVICE)
    balances = (1 + 3 * torch.rand(1 if shared_balance else count, columns)).half()
    each = [
        encode(scheme, w.clone(), Statistics(input_vector=balances[n % len(balances)])).tensors
        for n, w in enumerate(weights)
    ]
    with DEVICE:
        held = Bank(scheme, count, (rows, columns), dtype, shared_balance)
    for slot, tensors in enumerate(each):
        for suffix, tensor in tensors.items():
            held.load(slot, suffix, tensor, (rows, columns), [Rows(0, 0, rows)])
    packed = prepare(scheme, held.staged, columns, int8)
    decode = partial(rounded_weights, scheme) if packed.int8_factors.numel() else scheme.decode
    return packed, torch.stack([decode(t) for t in each]).to(DEVICE)


def dequantized(packed, dtype):
    """[B, N, K] through the kernel, as the scheme's `decode` gives it."""
    weights = dispatch.triton.dequantize(packed, torch.float32 if packed.rotated else dtype)
    transform = scheme_of(packed.scheme).input_transform
    return (transform.inverse(weights, packed.balance[:, None]) if transform else weights).to(dtype)


def linear(x, packed):
    return ops.linear(x, packed, None, ops.split_k_counters(DEVICE))


def exact(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


class Layer:
    """Routed experts. `schemes` has one entry for each, and "elsewhere" for one that another rank holds."""

    def __init__(self, schemes, dtype, width=160, inner=96, activation=None, int8=False):
        known = [get_scheme(name) for name in set(schemes) - {"elsewhere", None}]
        width, inner = (rounded_up(size, *known, axes=(0, 1)) for size in (width, inner))
        self.activation, self.dtype, self.width = activation or Activation(), dtype, width
        self.local = torch.tensor([-(name == "elsewhere") for name in schemes], dtype=torch.int32, device=DEVICE)
        self.banks, self.weights = ([], []), ({}, {})
        for name in set(schemes) - {"elsewhere"}:
            experts = [expert for expert, own in enumerate(schemes) if own == name]
            slots = self.local.new_tensor([experts.index(e) if e in experts else -1 for e in range(len(schemes))])
            for stage, shape in enumerate([((1 + self.activation.gated) * inner, width), (width, inner)]):
                packed, weights = bank(name and get_scheme(name), len(experts), *shape, dtype, not stage, int8)
                self.banks[stage].append((packed, slots))
                self.weights[stage].update(zip(experts, weights, strict=True))
        self.experts = Experts(*self.banks, self.local, self.activation)

    def inputs(self, tokens, top_k=2, size=1.0):
        weights, topk_ids = torch.rand(tokens, len(self.local), device=DEVICE).topk(top_k)
        return (torch.randn(tokens, self.width, device=DEVICE) * size).to(self.dtype), weights, topk_ids.int()

    def __call__(self, *inputs):
        return ops.routed_experts(*inputs, self.experts)

    def error(self, result, x, weights, topk_ids):
        expected = torch.zeros_like(x, dtype=torch.float64)
        for expert in self.weights[0]:
            output = exact(self.activation.apply(exact(x, self.weights[0][expert])), self.weights[1][expert])
            expected += output * (weights * (topk_ids == expert)).sum(1, keepdim=True)
        return relative_error(result, expected)

    def check(self, result, *inputs):
        assert self.error(result, *inputs) < 5 * TOLERANCE[self.dtype]
