"""The CUDA kernels: compiled everywhere, and run where there is a Hopper card."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch

from quantizer.tuning.timing import captured
from schemes import all_schemes, get_scheme
from schemes.int8 import LEAST_EXPERT_TOKENS, LEAST_TOKENS, rounded_inputs, takes_int8
from schemes.kernels.hopper import costs, launchers, runtime
from schemes.kernels.hopper.configs import DecodeConfig, Plan, PrefillConfig, Tail, fits, grid
from schemes.kernels.hopper.formats import weights_of
from schemes.kernels.moe import Activation, Experts, Gating, Routes
from schemes.warmup import token_counts
from scripts.bench_sides import INT8
from scripts.compiling import prepared
from scripts.hopper_costs import weights_named
from tests.support.checkpoints import relative_error
from tests.support.kernels import ACTIVATIONS, DEVICE, TOLERANCE, Layer, bank, exact, linear

NAMES = [scheme.name for scheme in all_schemes()]
ROTATED = [scheme.name for scheme in all_schemes() if takes_int8(scheme)]
EXPERT_NAMES = ["rfa", "rfa_rot", "tcq3", "int4_g128", "nvfp4", "rfi6"]
on_hopper = pytest.mark.skipif(not launchers.is_available(DEVICE), reason="needs a Hopper card")


def held(name, int8=False):
    return weights_named(name + INT8 * int8)


@pytest.fixture
def remarks(monkeypatch):
    """Turns each launch into a compilation."""
    logs = []
    monkeypatch.setattr(launchers, "is_available", lambda device: True)
    monkeypatch.setattr(runtime, "launch", lambda kernel, *_: logs.append(runtime.compiled(kernel)[1]))
    monkeypatch.setattr(runtime, "tensor_map", lambda *_: None)
    return logs


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda kernel, *rest: (seen.append(kernel.name), launch(kernel, *rest)))
    return seen


def is_fast(log):
    return " 0 bytes spill stores" in log and "serialized" not in log


def has_its_registers(log, config):
    """With fewer, the consumers would wait for the producers' for ever."""
    return isinstance(config, DecodeConfig) or f"Used {config.registers[0]} registers" in log


def configs_of(plan):
    return [plan.config, *([plan.tail.config] if plan.tail else [])] if plan else []


@pytest.mark.slow
@pytest.mark.parametrize(("name", "int8"), [("rfa", False), ("tcq3", False), ("rfa_rot", True)])
def test_each_config_compiles_to_fast_code(name, int8, remarks):
    packed, x = prepared(get_scheme(name), 1, 128, 256, int8), torch.zeros(1, 256, dtype=torch.bfloat16)
    for config in costs.candidates(weights := held(name, int8)):
        launchers.linear(x, packed, x, None, Plan(weights, config))
        assert is_fast(remarks[-1]) and has_its_registers(remarks[-1], config), config
    assert len(remarks) > 5
    for tokens in (8, 20, 32, 50, 64, 76, 100, 128, 160, 220):
        plan = Plan(weights, costs.grouped_config(weights, tokens))
        launchers.gemm(x, packed, x, plan, "grouped")
        assert is_fast(remarks[-1]) and has_its_registers(remarks[-1], plan.config), plan.config


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_format_compiles_for_both_kernels_and_a_ragged_k(name, remarks):
    scheme = get_scheme(name)
    for columns, config in ((256, costs.GATE_UP), (256 + max(scheme.column_alignment, 32), PrefillConfig(128, 8, 1))):
        packed, x = prepared(scheme, 1, 128, columns, True), torch.zeros(1, columns, dtype=torch.bfloat16)
        launchers.linear(x, packed, x, None, Plan(held(name, columns > 256 and name in ROTATED), config))
    assert len(remarks) == 2 + takes_int8(scheme) and all("sm_90a" in log for log in remarks)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activation"), list(zip(EXPERT_NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_experts_compile_with_each_activation(name, activation, remarks):
    slots, x = torch.arange(2).int(), torch.zeros(3, 128, dtype=torch.float16)
    banks = [[(prepared(get_scheme(name), 2, rows, 128), slots)] for rows in (256, 128)]
    ids = slots.repeat(3, 1)
    launchers.routed_experts(x[:1], ids[:1].float(), ids[:1], Experts(*banks, slots, activation))
    routes, (down, _) = Routes(slots, ids, ids.flatten()), banks[1][0]
    plan = launchers.grouped_plan(x, down, 8, 2, 2)
    launchers.grouped_gemm(x, down, x, plan, routes, slots, Gating(activation, ids, slots))
    assert len(remarks) == 4 and all("sm_90a" in log for log in remarks)


@pytest.mark.parametrize("name", NAMES)
def test_every_chosen_config_fits(name):
    for weights in (held(name), *[held(name, True)] * (name in ROTATED)):
        counts = [m for m in (1, 3, 16, 50, 128, 200, 512, 2000) if m >= LEAST_TOKENS or not weights.int8]
        plans = [costs.best_plan(weights, m, n, 4096, 132) for m in counts for n in (256, 5120, 16384)]
        chosen = [config for plan in plans for config in configs_of(plan)]
        chosen += [costs.grouped_config(weights, tokens) for tokens in (0.1, 3, 10, 30, 64, 100, 500)]
        assert all(fits(config, weights) for config in (*chosen, costs.GATE_UP, costs.DOWN) if config)


@pytest.mark.parametrize("name", ["rfa", "mxfp4_16", "tcq3"])
@pytest.mark.parametrize("m", [1, 2, 4, 8, 16, 32, 64, 128])
def test_the_best_config_fits_and_splits_k_of_a_long_narrow_matrix(name, m):
    config = costs.best_plan(held(name), m, 256, 16384, 132).config
    assert config.split_k > 1 and fits(config, held(name))


def test_a_large_matrix_changes_kernel_as_m_grows():
    *plans, beyond = (costs.best_plan(held("rfa"), m, 16384, 8192, 132) for m in (1, 16, 128, 2048, 8192))
    assert [type(plan.config) for plan in plans] == [DecodeConfig] * 2 + [PrefillConfig] * 2
    assert plans[0].config.split_k == 1 and beyond is None


@pytest.mark.parametrize("name", ["rfa_rot", "rfi3", "mxfp4_rot", "tcq2"])
def test_in_int8_a_near_tie_on_a_large_matrix_goes_to_dequantizing_first(name):
    weights = held(name, True)
    assert costs.best_plan(weights, 2048, 16384, 8192, 132) is None
    assert costs.best_plan(weights, 512, 16384, 8192, 132)


def test_a_near_tie_stays_fused_in_16_bits_and_on_a_smaller_matrix():
    assert costs.best_plan(held("tcq3"), 4096, 16384, 8192, 132)
    assert costs.best_plan(held("rfa_rot", True), 1024, 6144, 4096, 132)


def test_a_last_wave_that_is_mostly_empty_goes_to_a_tail():
    _, config, tail = costs.best_plan(held("int4"), 1024, 5120, 17408, 132)
    assert 120 < math.prod(grid(config, 1024, tail.start)) <= 132 and tail.start % config.block_n == 0
    assert not costs.best_plan(held("int4"), 1024, 4096, 17408, 132).tail


@pytest.mark.parametrize(("name", "int8"), [("rfa", False), ("tcq3", True)])
def test_the_warm_up_reaches_every_linear_config(name, int8):
    def configs(counts):
        return {costs.best_plan(weights, m, 3072, 1536, 132) for m in counts if m >= LEAST_TOKENS or not int8}

    weights = held(name, int8)
    assert configs(token_counts(5000)) == configs(range(1, 5001)) > configs([1, 5000])


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8), (256, 8), (384, 8), (512, 10), (896, 16), (512, 1)])
@pytest.mark.parametrize("most", [2048, 8192, 32768])
def test_the_warm_up_reaches_every_grouped_config(experts, top_k, most, remarks):
    def plans(counts):
        return {launchers.grouped_plan(x, packed, m, top_k, experts) for m in counts}

    x, packed = torch.zeros(1, 256, dtype=torch.bfloat16), prepared(get_scheme("tcq3"), 1, 128, 256)
    assert plans(token_counts(most)) == plans(range(1, most + 1))


@pytest.mark.parametrize(("name", "dtype", "columns"), [("fp8_block", torch.float16, 128), ("rfa", torch.bfloat16, 48)])
def test_what_they_cannot_read_is_left_to_triton(name, dtype, columns):
    assert weights_of(prepared(get_scheme(name), 1, 128, columns), dtype) is None


@on_hopper
@pytest.mark.parametrize(
    ("name", "int8", "rows", "columns"),
    [
        *(("rfa", False, 288, columns) for columns in (2304, 1184, 96)),
        *((name, name == "tcq4", 320, columns) for name in ("tcq3", "tcq4") for columns in (2304, 1216, 64)),
    ],
)
def test_each_config_is_right_and_repeatable(name, int8, rows, columns):
    (packed, (weight,)), weights = bank(get_scheme(name), 1, rows, columns, int8=int8), held(name, int8)
    for config in (base._replace(split_k=split) for base in costs.candidates(weights) for split in (1, 2, 3, 8)):
        if not fits(config, weights):
            continue
        x, bias = (torch.randn(*shape, device=DEVICE).bfloat16() for shape in ((config.block_m + 3, columns), (rows,)))
        outs = x.new_full((50, len(x) + 1, rows), torch.nan)
        results = [launchers.linear(x, packed, out[:-1], bias, Plan(weights, config)) for out in outs]
        rounded = rounded_inputs(get_scheme(name), x.float(), packed.balance[0]) if int8 else x
        assert relative_error(results[0], exact(rounded, weight, bias)) < TOLERANCE[x.dtype], config
        assert all(torch.equal(result, results[0]) for result in results) and outs[:, -1].isnan().all(), config


@on_hopper
@pytest.mark.parametrize(("name", "int8"), [("int8", False), ("rfa_rot", True)])
@pytest.mark.parametrize(
    "config", [PrefillConfig(256, 8, 1), PrefillConfig(64, 4, 2, split_k=3)], ids=["tall", "split"]
)
def test_tiles_of_any_height_ignore_what_shared_memory_held(name, int8, config):
    (packed, (weight,)), plan = bank(get_scheme(name), 1, 256, 1024, int8=int8), Plan(held(name, int8), config)
    spoiled = torch.full((132 * config.block_m, 1024), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    for m in (1, 5, 63, 64, 65, 255, 256, 257, 512, 600, 1031):
        launchers.linear(spoiled, packed, spoiled.new_empty(len(spoiled), 256), None, plan)
        x, out = torch.randn(m, 1024, device=DEVICE).bfloat16(), spoiled.new_full((m + 1, 256), torch.nan)
        launchers.linear(x, packed, out[:-1], None, plan)
        rounded = rounded_inputs(get_scheme(name), x.float(), packed.balance[0]) if int8 else x
        assert relative_error(out[:-1], exact(rounded, weight)) < TOLERANCE[x.dtype] and out[-1].isnan().all(), m


@on_hopper
@pytest.mark.parametrize(("name", "int8"), [("int4", False), ("fp8_block", False), ("tcq3", False), ("rfa_rot", True)])
@pytest.mark.parametrize("split_k", [1, 3])
def test_a_tail_neither_starts_before_the_inputs_nor_ends_before_the_rest(name, int8, split_k):
    """The tail is much the shorter. Each result is the next input, so that a race would be passed on."""
    (packed, (weight,)), weights = bank(get_scheme(name), 1, 2048, 2048, int8=int8), held(name, int8)
    plan = Plan(weights, PrefillConfig(256, 8, 1), Tail(1920, PrefillConfig(64, 4, 2, split_k=split_k)))
    states, bias = torch.randn(7, 300, 2048, device=DEVICE).bfloat16(), torch.randn(2048, device=DEVICE).bfloat16()
    graph = captured([partial(launchers.linear, x, packed, out, bias, plan) for x, out in pairwise(states)])
    for _ in range(20):
        states[1:] = torch.nan
        graph.replay()
        for x, out in pairwise(states):
            rounded = rounded_inputs(get_scheme(name), x.float(), packed.balance[0]) if int8 else x
            assert relative_error(out, exact(rounded, weight, bias)) < TOLERANCE[x.dtype]


@on_hopper
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ragged", [False, True])
def test_linear_layers_go_through_them(name, ragged, launches):
    scheme, dtype = get_scheme(name), torch.bfloat16 if ragged or "fp8" in name else torch.float16
    columns = 256 + ragged * max(scheme.column_alignment, 32)
    packed, (weight,) = bank(scheme, 1, 256, columns)
    for m in (1, 3, 7, 40, 120):
        x = torch.randn(m, columns, device=DEVICE).to(dtype)
        assert relative_error(linear(x, packed), exact(x, weight)) < TOLERANCE[dtype]
    assert sum(kernel.startswith("gemm") for kernel in launches) == 5


@on_hopper
@pytest.mark.parametrize("name", NAMES)
def test_panels_of_one_step(name):
    (packed, (weight,)), x = bank(get_scheme(name), 1, 384, 1408), torch.randn(3, 1408, device=DEVICE).bfloat16()
    for config in (DecodeConfig(8, 2, 2, 4, split_k=2), PrefillConfig(64, 4, 2), PrefillConfig(32, 4, 1, 2, 4)):
        found = launchers.linear(x, packed, x.new_empty(3, 384), None, Plan(held(name), config))
        assert relative_error(found, exact(x, weight)) < TOLERANCE[x.dtype], config


@on_hopper
@pytest.mark.parametrize("name", ["rfa", "rfa_rot", "mxfp4_16", "mxfp4", "nvfp4", "rfi4"])
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 160), (torch.float16, 1024)], ids=str)
def test_a_wide_layer_goes_through_both_kernels(name, dtype, columns, launches):
    packed, (weight,) = bank(get_scheme(name), 1, 2048, columns)
    for m in (1, 2, 3, 7, 40, 200, 500):
        x = torch.randn(m, columns, device=DEVICE).to(dtype)
        assert relative_error(linear(x, packed), exact(x, weight)) < TOLERANCE[dtype]
    gemms = [kernel for kernel in launches if kernel != "prologue"]
    assert len(gemms) == 7 and set(gemms) == {"gemm_decode", "gemm_prefill"}


@on_hopper
@pytest.mark.parametrize("name", ROTATED)
def test_int8_rounds_as_specified_and_passes_on_a_damaged_row(name):
    scheme, columns = get_scheme(name), 8256 if name == "rfa_rot" else 448
    packed, (weight,) = bank(scheme, 1, 128, columns, int8=True)
    x = (torch.randn(LEAST_TOKENS + 3, columns, device=DEVICE) * 100).half()
    x[0, 5], x[1] = torch.nan, 0
    plan = Plan(weights_of(packed, x.dtype, True), PrefillConfig(128, 8, 1))
    found = launchers.linear(x, packed, x.new_empty(len(x), 128), None, plan)
    assert found[0].isnan().all() and not found[1].any()
    assert relative_error(found[2:], exact(rounded_inputs(scheme, x[2:].float(), packed.balance[0]), weight)) < 1e-5


@on_hopper
def test_a_misaligned_input_is_left_to_triton(launches):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 96, 256)
    x = torch.randn(257, device=DEVICE).bfloat16()[None, 1:]
    assert relative_error(linear(x, packed), exact(x, weight)) < TOLERANCE[x.dtype]
    assert not launches


@on_hopper
@pytest.mark.parametrize(("name", "activation"), list(zip(EXPERT_NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_one_tokens_experts(name, activation, launches):
    layer = Layer([name] * 8, torch.bfloat16, width=256, activation=activation)
    for top_k in (1, 3, 8):
        layer.check(layer(*(inputs := layer.inputs(1, top_k, size=30))), *inputs)
    assert launches == ["gemm_decode"] * 6


@on_hopper
@pytest.mark.parametrize(
    ("name", "activation"), [*zip(EXPERT_NAMES, ACTIVATIONS, strict=True), ("tcq2", Activation("relu2"))], ids=str
)
def test_grouped_gemms_from_short_tiles_to_tall(name, activation, launches):
    layer = Layer([name] * 4, torch.float16, activation=activation)
    for tokens in (counts := (16, 32, 64, 128, 192, 256, 448, 1000)):
        layer.check(layer(*(inputs := layer.inputs(tokens, size=30))), *inputs)
    assert launches == ["prologue", "gemm_prefill"] * 2 * len(counts)


@on_hopper
def test_int8_experts_of_mixed_schemes_beside_kept_ones(launches):
    layer = Layer(["tcq4", "rfa_rot", None, "elsewhere"], torch.bfloat16, width=320, inner=192, int8=True)
    for tokens in (2 * LEAST_EXPERT_TOKENS, 4 * LEAST_EXPERT_TOKENS, 1000):
        assert 3e-5 < layer.error(layer(*(inputs := layer.inputs(tokens))), *inputs) < 8e-4
    assert launches.count("gemm_prefill") == 12


@on_hopper
@pytest.mark.parametrize(("tokens", "count"), [(3, 2), (200, 4)])
def test_experts_of_another_rank_and_padding_count_for_nothing(tokens, count, launches):
    layer = Layer(["rfa_rot", "elsewhere"] * 48, torch.float16, activation=Activation())
    x, weights, topk_ids = layer.inputs(tokens, top_k=4)
    topk_ids[0], topk_ids[1], weights[1] = torch.arange(4), -1, torch.nan
    layer.check(layer(x, weights, topk_ids.long()), x, weights.nan_to_num(), topk_ids)
    assert len(launches) == count
