"""The kernels against each scheme's plain `decode`: on the GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import pytest
import torch

from quantizer.tuning.timing import captured
from schemes import BlockScales, Table, all_schemes, get_scheme
from schemes.codecs.trellis.codec import TrellisCodec
from schemes.encoding import Statistics, encode
from schemes.kernels import dispatch, ops
from schemes.kernels.configs import DEQUANTIZE, GemmConfig
from schemes.kernels.moe import Activation
from schemes.nn import QuantizedLinear, Rows
from schemes.transforms import BalancedHadamard, SignedHadamard
from tests.support import sampled
from tests.support.checkpoints import relative_error
from tests.support.kernels import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    HALF,
    ON_GPU,
    TOLERANCE,
    Layer,
    bank,
    dequantized,
    exact,
    rounded_up,
)

pytestmark = pytest.mark.usefixtures("triton_only")
every_scheme = pytest.mark.parametrize("scheme", all_schemes(), ids=lambda scheme: scheme.name)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(params=["triton", "cuda"][: 1 + ON_GPU])
def either_kernel(request, triton_only, monkeypatch):
    if request.param == "cuda":
        monkeypatch.undo()


def ragged_width(scheme):
    return (
        203
        if isinstance(scheme.scales, BlockScales)
        else (11 if scheme.column_alignment < 64 else 3) * scheme.column_alignment
    )


@every_scheme
def test_dequantize(scheme):
    packed, expected = bank(scheme, 2, rounded_up(131, scheme), ragged_width(scheme), shared_balance=False)
    for dtype in DTYPES:
        assert relative_error(dequantized(packed, dtype), expected) < TOLERANCE[dtype]


@pytest.mark.skipif(ON_GPU, reason="it pretends to be another maker's card")
@pytest.mark.parametrize("name", ["int4", "int8", "fp8_block"])
def test_amds_cheaper_rounding_to_bfloat16_is_still_to_the_nearest(name, monkeypatch):
    monkeypatch.setattr(dispatch.triton, "vendor", lambda device: "amd")
    packed, expected = bank(get_scheme(name), 1, 32, 128)
    found = dispatch.triton.dequantize(packed, torch.bfloat16).float()
    assert torch.equal((found - expected).abs(), (expected.bfloat16().float() - expected).abs())


@every_scheme
@every_dtype
def test_linear_with_ragged_sizes_and_bias(scheme, dtype):
    packed, (weight,) = bank(scheme, 1, rounded_up(75, scheme), ragged_width(scheme))
    bias, counters = torch.randn(len(weight), device=DEVICE).to(dtype) * 0.1, ops.split_k_counters(DEVICE)
    for rows in (1, 16, 47, 300) if dtype == HALF else (3,):
        x = torch.randn(rows, packed.in_features, device=DEVICE).to(dtype)
        assert relative_error(ops.linear(x, packed, bias, counters), exact(x, weight, bias)) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["rfa_rot", "tcq3"])
@pytest.mark.parametrize("rows", [64, 320], ids=["weights", "inputs"])
def test_a_dequantized_gemm_rotates_the_smaller_operand(name, rows, monkeypatch):
    prologues, prologue = [], dispatch.triton.prologue
    monkeypatch.setattr(dispatch.triton, "prologue", lambda *given: prologues.append(given) or prologue(*given))
    (packed, (weight,)), x = bank(get_scheme(name), 1, rows, 192), torch.randn(130, 192, device=DEVICE).to(HALF)
    found = dispatch.linear(x, packed, None, ops.split_k_counters(DEVICE), DEQUANTIZE)
    assert relative_error(found, exact(x, weight)) < TOLERANCE[HALF] and len(prologues) == (rows > 2 * len(x))


@pytest.mark.parametrize("name", sampled([s.name for s in all_schemes() if not s.output_transform], "rfa", "rfi3"))
@pytest.mark.parametrize(("width", "inner"), [(768, 256), (384, 128)], ids=["wide", "narrow"])
def test_matrices_in_panels(name, width, inner):
    packed, weights = bank(get_scheme(name), 2, 96, width, shared_balance=False)
    assert relative_error(dequantized(packed, HALF), weights) < TOLERANCE[HALF]
    layer = Layer([name] * 2, HALF, width=width, inner=inner)
    for tokens in (1, 40):
        layer.check(layer(*(inputs := layer.inputs(tokens))), *inputs)


@pytest.mark.parametrize("name", ["int4_g128", "rfi3", "fp8_channel"])
@pytest.mark.parametrize("columns", [160, 384, 512])
def test_rows_are_looked_up_in_any_layout(name, columns):
    scheme, ids = get_scheme(name), torch.tensor([95, 0, 33, 33, 31], device=DEVICE)
    packed, (weight,) = bank(scheme, 1, 96, rounded_up(columns, scheme, axes=(1,)))
    found = ops.rows(ids, packed.tensors(), packed.scheme, packed.in_features, torch.float32)
    assert relative_error(found, weight[ids]) < TOLERANCE[torch.float32]


@pytest.mark.parametrize(
    "entries", [range(-128, 128, 16), range(100, 20, -5), [5, -128, 9, 127, *range(-60, 60, 10)]], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_tables_in_any_order(entries, dtype, either_kernel):
    packed, (weight,) = bank(replace(get_scheme("rfa"), values=Table(tuple(entries))), 1, 64, 256)
    x = torch.randn(2, 256, device=DEVICE).to(dtype)
    assert (
        relative_error(ops.linear(x, packed, None, ops.split_k_counters(DEVICE)), exact(x, weight)) < TOLERANCE[dtype]
    )


@pytest.mark.parametrize("name", ["rfa_rot", "mxfp4_16", "nvfp4", "rfi8", "fp8_channel", "tcq4"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_huge_activations_do_not_overflow(name, dtype, either_kernel):
    packed, (weight,) = bank(get_scheme(name), 1, 64, 1024)
    x = (torch.randn(2, 1024, device=DEVICE).sign() * 1e4).to(dtype)
    assert (
        relative_error(ops.linear(x, packed, None, ops.split_k_counters(DEVICE)), exact(x, weight)) < TOLERANCE[dtype]
    )


@pytest.mark.parametrize(
    "config",
    [GemmConfig(8, 32, 128, 4, 2, 3), GemmConfig(16, 64, 256, 2, 2, 3), GemmConfig(16, 64, 128, 8, 4, 3)],
    ids=str,
)
@pytest.mark.parametrize(("name", "shape"), [("rfa", (200, 1408)), ("tcq3", (64, 384))])
def test_split_k_gemms_are_repeatable_and_reset_their_counters(config, name, shape):
    packed, (weight,) = bank(get_scheme(name), 1, *shape)
    x, counters = torch.randn(5, shape[1], device=DEVICE).to(HALF), ops.split_k_counters(DEVICE)
    results = [dispatch.linear(x, packed, None, counters, config) for _ in range(200 if ON_GPU else 2)]
    assert relative_error(results[0], exact(x, weight)) < TOLERANCE[HALF]
    assert all(torch.equal(result, results[0]) for result in results) and not counters.any()


@pytest.mark.parametrize(
    "config",
    [GemmConfig(8, 32, 128, 8, 2, 3), GemmConfig(8, 128, 256, 1, 4, 3), GemmConfig(16, 64, 128, 2, 4, 2)],
    ids=["idle programs", "one program", "warpgroup"],
)
@pytest.mark.parametrize(("name", "shape"), [("rfa_rot", (75, 1184)), ("rfi3", (32, 1408)), ("tcq3", (64, 1216))])
def test_one_tokens_gemv_is_repeatable_and_stays_within_its_row(config, name, shape):
    (packed, (weight,)), counters = bank(get_scheme(name), 1, *shape), ops.split_k_counters(DEVICE)
    x, bias = (torch.randn(*size, device=DEVICE).to(HALF) for size in ((2, shape[1]), shape[:1]))
    x[1], outs = torch.nan, x.new_full((200 if ON_GPU else 2, 2, shape[0]), torch.nan)
    for out in outs:
        dispatch.triton.gemv(x[:1], packed, out[:1], config.fitted(packed.format), bias * 0.1, counters)
    assert relative_error(outs[0, :1], exact(x[:1], weight, bias * 0.1)) < TOLERANCE[HALF]
    assert (outs[:, 0] == outs[0, 0]).all() and outs[:, 1].isnan().all() and not counters.any()


@pytest.mark.parametrize(("columns", "prologues"), [(256, 0), (16640, 1)])
def test_one_token_needs_a_prologue_only_if_its_row_is_long(columns, prologues, monkeypatch):
    seen, prologue = [], dispatch.triton.prologue
    monkeypatch.setattr(dispatch.triton, "prologue", lambda *given: seen.append(given) or prologue(*given))
    (packed, (weight,)), x = bank(get_scheme("rfi8"), 1, 32, columns), torch.randn(1, columns, device=DEVICE).to(HALF)
    found = ops.linear(x, packed, None, ops.split_k_counters(DEVICE))
    assert relative_error(found, exact(x, weight)) < TOLERANCE[HALF] and len(seen) == prologues


def test_inputs_may_be_batched_strided_or_empty():
    packed, (weight,) = bank(get_scheme("rfa_rot"), 1, 40, 64)
    x, counters = torch.randn(2, 3, 128, device=DEVICE)[..., ::2], ops.split_k_counters(DEVICE)
    assert relative_error(ops.linear(x, packed, None, counters), exact(x, weight)) < TOLERANCE[torch.float32]
    assert ops.linear(x[0, :0], packed, None, counters).shape == (0, 40)


@every_scheme
def test_routed_experts(scheme):
    layer = Layer([scheme.name] * 3, HALF, *(64, 64) if scheme.output_transform else ())
    layer.check(layer(*(inputs := layer.inputs(5))), *inputs)


@pytest.mark.parametrize("tokens", sampled([1, 16, 150], 1, 16))
@every_dtype
def test_mixed_experts_under_expert_parallelism(tokens, dtype):
    layer = Layer(["rfa_rot", None, "elsewhere", "rfa_rot", "fp8_block"], dtype)
    x, weights, topk_ids = layer.inputs(tokens, top_k=3)
    topk_ids[1:2], topk_ids[2:3] = 3, -1  # One expert three times, and a padding token.
    layer.check(layer(x, weights, topk_ids), x, weights, topk_ids)


def test_trellis_experts_beside_others():
    layer = Layer(["tcq2", "rfa_rot", "elsewhere", "tcq2", None], HALF, width=64, inner=64)
    layer.check(layer(*(inputs := layer.inputs(1, top_k=5))), *inputs)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tcq2", {"output_transform": None}),
        ("tcq2", {"input_transform": BalancedHadamard()}),
        ("rfa", {"input_transform": SignedHadamard()}),
        ("tcq4", {"values": TrellisCodec(4, 13, 0xFEDCBA98)}),
    ],
)
def test_variants_of_a_scheme_are_served_right(name, changes):
    scheme = replace(get_scheme(name), **changes)
    tensors = encode(scheme, torch.randn(64, 128), Statistics()).tensors
    with DEVICE:
        module = QuantizedLinear(scheme, 128, 64)
    for suffix, tensor in tensors.items():
        module.bank.load(0, suffix, tensor, (64, 128), [Rows(0, 0, 64)])
    module.repack()
    x = torch.randn(3, 128, device=DEVICE)
    assert relative_error(module(x), exact(x, scheme.decode(tensors).to(DEVICE))) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, Activation("relu2")], ids=str)
def test_each_familys_activation(activation):
    layer = Layer(["rfa"] * 2, torch.float32, activation=activation)
    layer.check(layer(*(inputs := layer.inputs(4, size=50))), *inputs)


@every_scheme
@pytest.mark.parametrize("on_kernels", [True, False])
def test_a_module_fuses_matrices_at_any_row(scheme, on_kernels, monkeypatch):
    monkeypatch.setattr("schemes.nn.uses_triton", lambda device: on_kernels)
    columns, first, heights = ragged_width(scheme), 0, [rounded_up(rows, scheme) for rows in (130, 7)]
    with DEVICE:
        module = QuantizedLinear(scheme, columns, sum(heights))
    parts = [encode(scheme, torch.randn(rows, columns) * rows, Statistics()).tensors for rows in heights]
    for rows, tensors in zip(heights, parts, strict=True):
        for suffix, tensor in tensors.items():
            module.bank.load(0, suffix, tensor, (rows, columns), [Rows(0, first, rows)])
        first += rows
    module.repack()
    x, weight = torch.randn(3, columns, device=DEVICE), torch.cat([scheme.decode(t) for t in parts]).to(DEVICE)
    for found, expected in zip(module(x).split(heights, 1), exact(x, weight).split(heights, 1), strict=True):
        assert relative_error(found, expected) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("name", ["rfa_rot", "tcq3", "fp8_block"])
def test_offloaded_parameters_keep_their_names_when_they_are_repacked(name):
    with DEVICE:
        module = QuantizedLinear(get_scheme(name), 1024, 128)
    module.bank.make_offloadable()
    before = dict(module.named_parameters())
    module.repack()
    sizes = {key: value.nbytes for key, value in module.named_parameters()}
    assert sum(sizes[key] for key in before) > 0.9 * sum(sizes.values())


def test_the_ops_compile_as_one_graph_for_any_number_of_tokens():
    layer, counters = Layer(["rfa_rot", "tcq2"], HALF, width=64, inner=64), ops.split_k_counters(DEVICE)
    (packed, _), (table, _) = (bank(get_scheme(name), 1, 64, 64) for name in ("tcq2", "rfi6"))

    def model(x, weights, topk_ids):
        x = x + ops.rows(topk_ids[:, 0].long().clamp(min=0), table.tensors(), table.scheme, 64, HALF)
        return layer(ops.linear(x, packed, None, counters) * 2, weights, topk_ids)

    inputs = layer.inputs(3)
    for tensor in inputs:  # As vLLM does, so that an op that fixes the number fails.
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert torch.equal(compiled(*inputs), model(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_a_trellis_takes_bfloat16_inputs_of_any_size_and_mean(tokens, size, either_kernel):
    """On NVIDIA's cards its weights are subnormal and biased, and the inputs make up for both."""
    scheme = get_scheme("tcq4")
    packed, (weight,) = bank(scheme, 1, 64, 2048)
    rotated = (torch.randn(tokens, 2048, device=DEVICE) + 3) * size
    x = scheme.input_transform.inverse(rotated, 1 / packed.balance[0].float()).bfloat16()
    result = ops.linear(x, packed, None, ops.split_k_counters(DEVICE))
    assert relative_error(result / size, exact(x, weight) / size) < TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 300])
def test_a_captured_graph_follows_new_inputs_and_routes(tokens, either_kernel):
    layer, counters = Layer(["rfa_rot"] * 6, HALF), ops.split_k_counters(DEVICE)
    packed, _ = bank(get_scheme("rfa"), 1, 160, 160)

    def model(x, weights, topk_ids):
        return layer(ops.linear(x, packed, None, counters), weights, topk_ids)

    held, fresh, graph = layer.inputs(tokens), layer.inputs(tokens), torch.cuda.CUDAGraph()
    expected = model(*fresh)
    with torch.cuda.graph(graph):
        result = model(*held)
    for old, new in zip(held, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rfa_rot", "rfi5", "tcq4"])
def test_kernels_under_pdl_wait_for_their_inputs(name, either_kernel):
    """A chain of GEMMs in a graph, whose buffers are reused, against the same with a pause after each."""
    layer, counters = Layer([name] * 4, HALF, width=1024, inner=256), ops.split_k_counters(DEVICE)
    packed, _ = bank(get_scheme(name), 1, 1024, 1024)
    packed.row_scales.mul_(2)

    def chain(pause, x, *route):
        for step in range(24):
            x = ops.linear(x if step % 8 < 7 else x + layer(x, *route), packed, None, counters)
            pause()
        return x

    for tokens in (1, 16, 64, 600):
        inputs, graph = layer.inputs(tokens), torch.cuda.CUDAGraph()
        expected = chain(torch.cuda.synchronize, *inputs)
        with torch.cuda.graph(graph):
            result = chain(lambda: None, *inputs)
        for _ in range(100):
            graph.replay()
            assert expected.any() and torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rfa_rot", "rfi3", "rfi6"])
def test_the_widest_gemv_waits_for_its_inputs(name):
    """Each result is the next input, so that a race would be passed on."""
    (packed, (weight,)), counters = bank(get_scheme(name), 1, 2048, 2048), ops.split_k_counters(DEVICE)
    states, config = torch.randn(9, 1, 2048, device=DEVICE).to(HALF), GemmConfig(8, 256, 256, 2, 8, 3)
    gemv = partial(dispatch.triton.gemv, config=config, bias=None, counters=counters)
    graph = captured([partial(gemv, x, packed, out) for x, out in pairwise(states)])
    for _ in range(50):
        states[1:] = torch.nan
        graph.replay()
        assert all(relative_error(out, exact(x, weight)) < TOLERANCE[HALF] for x, out in pairwise(states))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "int8"), [*product(["tcq3", "rfa_rot"], [False, True]), ("rfi8", False), ("int4", False)]
)
def test_the_tallest_tiles_on_a_large_matrix(name, int8, either_kernel):
    packed, (weight,) = bank(get_scheme(name), 1, 16384, 512, int8=int8)
    for rows in (1, 100, 250, 500):
        x = torch.randn(rows, 512, device=DEVICE).to(HALF)
        error = relative_error(ops.linear(x, packed, None, ops.split_k_counters(DEVICE)), exact(x, weight))
        assert error < (4e-4 if int8 else TOLERANCE[HALF])
