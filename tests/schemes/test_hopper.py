"""The CUDA kernels: compiled everywhere, and run where there is a Hopper card."""

import pytest
import torch

from schemes import get_scheme
from schemes.kernels import ops
from schemes.kernels.hopper import launchers, runtime
from schemes.kernels.hopper.configs import (
    DECODE_COSTS,
    MAX_SHARED_BYTES,
    PREFILL_COSTS,
    DecodeConfig,
    PrefillConfig,
    best_config,
)
from schemes.kernels.moe import Activation
from schemes.kernels.repack import format_of, scheme_key
from tests.support.checkpoints import relative_error
from tests.support.kernels import ACTIVATIONS, DEVICE, TOLERANCE, Layer, bank, exact

NAMES = ["rfa", "rfa_rot", "mxfp4_16", "mxfp4", "nvfp4", "rfi4"]
on_hopper = pytest.mark.skipif(not launchers.is_available(DEVICE), reason="needs a Hopper card")


def shape_of(config):
    return "x".join(map(str, config[:3]))


@pytest.fixture
def remarks(monkeypatch):
    """Turns each launch into a compilation."""
    logs = []
    monkeypatch.setattr(runtime, "launch", lambda kernel, *_: logs.append(runtime.compiled(kernel)[1]))
    monkeypatch.setattr(runtime, "tensor_map", lambda *_: None)
    return logs


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], runtime.launch
    monkeypatch.setattr(runtime, "launch", lambda kernel, *rest: (seen.append(kernel), launch(kernel, *rest)))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [*DECODE_COSTS, *PREFILL_COSTS], ids=lambda config: f"{type(config).__name__}-{shape_of(config)}"
)
def test_each_config_compiles_to_fast_code(config, remarks):
    x = torch.zeros(1, 256, dtype=torch.bfloat16, device=DEVICE)
    launchers.gemm(x, bank(get_scheme("rfa"), 1, 32, 256)[0], x, config)
    assert " 0 bytes spill stores" in remarks[0] and "serialized" not in remarks[0]


@pytest.mark.parametrize("name", NAMES)
def test_each_prefill_config_has_room_to_fetch_a_step_ahead(name):
    assert min(config.shared_memory(format_of(scheme_key(get_scheme(name))))[0] for config in PREFILL_COSTS) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activation"), list(zip(NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_each_format_and_activation_compiles(name, activation, remarks):
    layer = Layer([name] * 2, torch.float16, activation=activation)
    launchers.routed_experts(*layer.inputs(1), layer.experts)
    assert len(remarks) == 2 and all("sm_90a" in log for log in remarks)


@pytest.mark.parametrize("name", ["rfa", "mxfp4_16"])
@pytest.mark.parametrize("m", [1, 2, 4, 8, 16, 32, 64])
def test_the_best_config_fits_and_splits_k_of_a_long_narrow_matrix(name, m):
    format = format_of(scheme_key(get_scheme(name)))
    config = best_config(format, m, 256, 16384, 132)
    assert config.split_k > 1 and config.shared_bytes(format) + config.inbox_bytes <= MAX_SHARED_BYTES


def test_a_large_matrix_changes_kernel_as_m_grows():
    format = format_of(scheme_key(get_scheme("rfa")))
    configs = [best_config(format, m, 16384, 8192, 132) for m in (1, 16, 128, 2048, 8192)]
    assert list(map(type, configs)) == [DecodeConfig] * 2 + [PrefillConfig] * 2 + [type(None)]
    assert configs[0].split_k == 1


@on_hopper
@pytest.mark.parametrize("config", PREFILL_COSTS, ids=shape_of)
@pytest.mark.parametrize("columns", [2304, 1184, 96])
def test_each_prefill_config_is_right_and_repeatable(config, columns):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 288, columns)
    x, bias = (torch.randn(*shape, device=DEVICE).bfloat16() for shape in ((config.block_m + 3, columns), (288,)))
    outs = x.new_full((50, len(x) + 1, 288), torch.nan)
    results = [launchers.gemm(x, packed, out[:-1], config, bias=bias) for out in outs]
    assert relative_error(results[0], exact(x, weight, bias)) < TOLERANCE[x.dtype]
    assert all(torch.equal(result, results[0]) for result in results) and outs[:, -1].isnan().all()


@on_hopper
@pytest.mark.parametrize("config", DECODE_COSTS, ids=shape_of)
@pytest.mark.parametrize("columns", [2304, 1184])
def test_each_decode_config_is_right_and_repeatable(config, columns):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 288, columns)
    x, bias = (torch.randn(*shape, device=DEVICE).bfloat16() for shape in ((config.block_m + 3, columns), (288,)))
    for split in (1, 2, 8):
        outs = [x.new_full((len(x), 288), torch.nan) for _ in range(50)]
        results = [launchers.gemm(x, packed, out, config._replace(split_k=split), bias=bias) for out in outs]
        assert relative_error(results[0], exact(x, weight, bias)) < TOLERANCE[x.dtype]
        assert all(torch.equal(result, results[0]) for result in results)


@on_hopper
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 160), (torch.float16, 1024)], ids=str)
def test_linear_layers_go_through_it(name, dtype, columns, launches):
    packed, (weight,) = bank(get_scheme(name), 1, 2048, columns)
    for m in (1, 2, 3, 7, 40, 200, 500):
        x = torch.randn(m, columns, device=DEVICE).to(dtype)
        out = ops.linear(x, packed, None, ops.split_k_counters(DEVICE))
        assert relative_error(out, exact(x, weight)) < TOLERANCE[dtype]
    assert len(launches) == 7 and {kernel.name for kernel in launches} == {"gemm_decode", "gemm_prefill"}


@on_hopper
def test_a_misaligned_input_is_left_to_triton(launches):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 96, 256)
    x = torch.randn(257, device=DEVICE).bfloat16()[None, 1:]
    out = ops.linear(x, packed, None, ops.split_k_counters(DEVICE))
    assert relative_error(out, exact(x, weight)) < TOLERANCE[x.dtype]
    assert not launches


@on_hopper
@pytest.mark.parametrize(("name", "activation"), list(zip(NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_one_tokens_experts(name, activation, launches):
    layer = Layer([name] * 8, torch.bfloat16, width=256, activation=activation)
    for top_k in (1, 3, 8):
        layer.check(layer(*(inputs := layer.inputs(1, top_k, size=30))), *inputs)
    assert len(launches) == 6


@on_hopper
def test_experts_of_another_rank_and_padding_count_for_nothing(launches):
    layer = Layer(["rfa_rot", "elsewhere"] * 48, torch.float16, activation=Activation())
    x, weights, topk_ids = layer.inputs(3, top_k=4)
    topk_ids[0], topk_ids[1], weights[1] = torch.arange(4), -1, torch.nan
    layer.check(layer(x, weights, topk_ids.long()), x, weights.nan_to_num(), topk_ids)
    assert len(launches) == 2
