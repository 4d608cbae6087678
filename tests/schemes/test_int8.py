"""The kernels' int8 matrix path against its specification in plain torch."""

import pytest
import torch

from schemes import all_schemes, get_scheme, int8
from schemes.encoding import Statistics, encode
from schemes.int8 import LEAST_EXPERT_TOKENS, LEAST_TOKENS, rounded_inputs, takes_int8
from schemes.kernels import dispatch, ops
from schemes.kernels.configs import GemmConfig
from schemes.kernels.repack import prepare
from tests.support import sampled
from tests.support.checkpoints import relative_error
from tests.support.kernels import DEVICE, DTYPES, HALF, ON_GPU, TOLERANCE, Layer, bank, exact, linear

pytestmark = pytest.mark.usefixtures("triton_only")
NAMES = [scheme.name for scheme in all_schemes() if takes_int8(scheme)]
ROUNDING = 3e-5, 4e-4  # the relative MSE that int8 adds lies between these


@pytest.mark.parametrize("name", sampled(NAMES, "rfa_rot", "rfi3", "mxfp4_rot", "tcq3"))
@pytest.mark.parametrize(("config", "columns"), [(None, 192), (GemmConfig(128, 64, 128, 1, 4, 2), 256)], ids=str)
def test_a_linear_layer_rounds_as_specified(name, config, columns):
    scheme = get_scheme(name)
    (packed, (weight,)), tokens = bank(scheme, 1, 64, columns, int8=True), LEAST_TOKENS + 3
    x = torch.randn(tokens, columns, device=DEVICE) * torch.logspace(-3, 3, tokens, device=DEVICE)[:, None]
    size, bias = x.norm(dim=1, keepdim=True), torch.randn(64, device=DEVICE) * 1e-4
    found = dispatch.linear(x, packed, bias, ops.split_k_counters(DEVICE), config) / size
    specified = exact(rounded_inputs(scheme, x, packed.balance[0]), weight, bias) / size
    # Ties, and scaling in float16 on NVIDIA's cards, move a few weights by one step.
    assert relative_error(found, specified) < 1e-5
    assert relative_error(found, exact(x, weight, bias) / size) > ROUNDING[0] / 2


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("tcq")])
def test_each_rows_largest_weight_becomes_127(name, monkeypatch):
    monkeypatch.setattr(int8, "_CHUNK_BYTES", 1000)
    scheme = get_scheme(name)
    each = [encode(scheme, torch.randn(64, 256), Statistics()).tensors for _ in range(2)]
    packed = prepare(scheme, {suffix: torch.stack([t[suffix] for t in each]) for suffix in each[0]}, 256, int8=True)
    largest = torch.stack([scheme.codec.decode(tensors).abs().amax(1) for tensors in each])
    torch.testing.assert_close(largest / packed.row_scales * packed.int8_factors, torch.full_like(largest, 127))


def test_codes_of_zero_under_a_scale_give_zeros():
    tensors = encode(scheme := get_scheme("mxfp4_rot"), torch.randn(64, 256), Statistics()).tensors
    tensors["weight_packed"][0] = 0
    packed = prepare(scheme, {suffix: tensor[None].to(DEVICE) for suffix, tensor in tensors.items()}, 256, int8=True)
    found = linear(torch.randn(LEAST_TOKENS, 256, device=DEVICE).to(HALF), packed)
    assert not found[:, 0].any() and found[:, 1].all()
    assert (scheme.scales.of_groups(tensors["weight_scale"][0].to(DEVICE)) * packed.int8_factors[0, 0]).max() < 65504


@pytest.mark.parametrize("name", ["rfa_rot", "tcq3"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_sixteen_bit_inputs_with_a_zero_row_and_a_damaged_one(name, dtype):
    packed, (weight,) = bank(get_scheme(name), 1, 16448 if ON_GPU else 64, 512, int8=True)  # There, the widest tiles.
    x = (torch.randn(1100 if ON_GPU else LEAST_TOKENS, 512, device=DEVICE) * 1e3).to(dtype)
    x[0, 5], x[1] = torch.nan, 0
    found = linear(x, packed)
    assert found[0].isnan().all() and not found[1].any()
    assert ROUNDING[0] < relative_error(found[2:], exact(x[2:], weight)) < ROUNDING[1]


@pytest.mark.parametrize(("name", "tokens"), [("tcq4", LEAST_TOKENS - 1), ("rfa", LEAST_TOKENS)])
def test_few_tokens_and_unrotated_schemes_keep_their_activations(name, tokens):
    packed, (weight,) = bank(get_scheme(name), 1, 64, 128, int8=True)
    x = torch.randn(tokens, 128, device=DEVICE).to(HALF)
    assert relative_error(linear(x, packed), exact(x, weight)) < TOLERANCE[HALF]


def test_routed_experts_beside_kept_ones():
    layer = Layer(["tcq4", "rfa_rot", None, "elsewhere"], HALF, width=128, inner=64, int8=True)
    inputs = layer.inputs(4 * LEAST_EXPERT_TOKENS)
    assert ROUNDING[0] < layer.error(layer(*inputs), *inputs) < 2 * ROUNDING[1]
