"""The CUDA kernels: compiled everywhere, and run where there is a Hopper card."""

import pytest
import torch

from schemes import get_scheme
from schemes.kernels import ops
from schemes.kernels.activation import Activation
from schemes.kernels.hopper import launchers, runtime, tiles
from schemes.kernels.hopper.blocks import COSTS, MOST_SHARED_BYTES, Blocks
from schemes.kernels.hopper.choice import cut_for
from schemes.kernels.repack import format_of, scheme_key
from tests.support.checkpoints import relative_error
from tests.support.kernels import ACTIVATIONS, DEVICE, TOLERANCE, Layer, bank, exact

NAMES = ["rfa", "rfa_rot", "mxfp4_16", "mxfp4", "nvfp4", "rfi4"]
on_hopper = pytest.mark.skipif(not launchers.is_available(DEVICE), reason="needs a Hopper card")


def shape_of(cut):
    return "x".join(map(str, cut[:3]))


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
@pytest.mark.parametrize("cut", [*COSTS, *tiles.COSTS], ids=lambda cut: f"{type(cut).__name__}-{shape_of(cut)}")
def test_each_shape_of_block_and_tile_compiles_to_fast_code(cut, remarks):
    x = torch.zeros(1, 256, dtype=torch.bfloat16, device=DEVICE)
    launch = launchers.product if isinstance(cut, Blocks) else launchers.tiled_product
    launch(x, bank(get_scheme("rfa"), 1, 32, 256)[0], x, cut)
    assert " 0 bytes spill stores" in remarks[0] and "serialized" not in remarks[0]


@pytest.mark.parametrize("name", NAMES)
def test_each_tile_has_room_to_fetch_a_step_ahead(name):
    assert min(tile.slots(format_of(scheme_key(get_scheme(name)))) for tile in tiles.COSTS) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activation"), list(zip(NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_each_format_and_activation_compiles(name, activation, remarks):
    layer = Layer([name] * 2, torch.float16, activation=activation)
    launchers.routed_experts(*layer.inputs(1), layer.banks[0][0], layer.banks[1][0], activation)
    assert len(remarks) == 2 and all("sm_90a" in log for log in remarks)


@pytest.mark.parametrize("name", ["rfa", "mxfp4_16"])
@pytest.mark.parametrize("rows", [1, 2, 4, 8, 16, 32, 64])
def test_the_chosen_blocks_fit_and_share_out_a_long_narrow_matrix(name, rows):
    format = format_of(scheme_key(get_scheme(name)))
    blocks = cut_for(format, rows, 256, 16384, 132)
    assert blocks.split > 1 and blocks.shared_bytes(format) + blocks.inbox_bytes <= MOST_SHARED_BYTES


def test_a_large_matrix_changes_kernel_as_the_rows_grow():
    format = format_of(scheme_key(get_scheme("rfa")))
    cuts = [cut_for(format, rows, 16384, 8192, 132) for rows in (1, 16, 128, 2048, 8192)]
    assert list(map(type, cuts)) == [Blocks, Blocks, tiles.Tiles, tiles.Tiles, type(None)] and cuts[0].split == 1


@on_hopper
@pytest.mark.parametrize("tile", tiles.COSTS, ids=shape_of)
@pytest.mark.parametrize("columns", [2304, 1184, 96])
def test_each_shape_of_tile_is_right_and_repeatable(tile, columns):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 288, columns)
    x, bias = (torch.randn(*shape, device=DEVICE).bfloat16() for shape in ((tile.rows + 3, columns), (288,)))
    outs = x.new_full((50, len(x) + 1, 288), torch.nan)
    results = [launchers.tiled_product(x, packed, out[:-1], tile, bias) for out in outs]
    assert relative_error(results[0], exact(x, weight, bias)) < TOLERANCE[x.dtype]
    assert all(torch.equal(result, results[0]) for result in results) and outs[:, -1].isnan().all()


@on_hopper
@pytest.mark.parametrize("blocks", COSTS, ids=shape_of)
@pytest.mark.parametrize("columns", [2304, 1184])
def test_each_shape_of_block_is_right_and_repeatable(blocks, columns):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 288, columns)
    x, bias = (torch.randn(*shape, device=DEVICE).bfloat16() for shape in ((blocks.rows + 3, columns), (288,)))
    for split in (1, 2, 8):
        outs = [x.new_full((len(x), 288), torch.nan) for _ in range(50)]
        results = [launchers.product(x, packed, out, blocks._replace(split=split), bias=bias) for out in outs]
        assert relative_error(results[0], exact(x, weight, bias)) < TOLERANCE[x.dtype]
        assert all(torch.equal(result, results[0]) for result in results)


@on_hopper
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 160), (torch.float16, 1024)], ids=str)
def test_linear_layers_go_through_it(name, dtype, columns, launches):
    packed, (weight,) = bank(get_scheme(name), 1, 2048, columns)
    for rows in (1, 2, 3, 7, 40, 200, 500):
        x = torch.randn(rows, columns, device=DEVICE).to(dtype)
        assert (
            relative_error(ops.linear(x, packed, None, ops.new_arrivals(DEVICE)), exact(x, weight)) < TOLERANCE[dtype]
        )
    assert len(launches) == 7 and {kernel.name for kernel in launches} == {"product", "tiled"}


@on_hopper
def test_a_misaligned_input_is_left_to_triton(launches):
    packed, (weight,) = bank(get_scheme("rfa"), 1, 96, 256)
    x = torch.randn(257, device=DEVICE).bfloat16()[None, 1:]
    assert relative_error(ops.linear(x, packed, None, ops.new_arrivals(DEVICE)), exact(x, weight)) < TOLERANCE[x.dtype]
    assert not launches


@on_hopper
@pytest.mark.parametrize(("name", "activation"), list(zip(NAMES, ACTIVATIONS, strict=True)), ids=str)
def test_one_tokens_experts(name, activation, launches):
    layer = Layer([name] * 8, torch.bfloat16, width=256, activation=activation)
    for top in (1, 3, 8):
        layer.check(layer(*(inputs := layer.inputs(1, top, size=30))), *inputs)
    assert len(launches) == 6


@on_hopper
def test_experts_of_another_rank_and_padding_count_for_nothing(launches):
    layer = Layer(["rfa_rot", "elsewhere"] * 48, torch.float16, activation=Activation())
    x, weights, chosen = layer.inputs(3, top=4)
    chosen[0], chosen[1], weights[1] = torch.arange(4), -1, torch.nan
    layer.check(layer(x, weights, chosen.long()), x, weights.nan_to_num(), chosen)
    assert len(launches) == 2
