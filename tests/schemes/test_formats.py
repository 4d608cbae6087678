"""Each scheme's bytes, size and error."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from schemes import IQ4_NL, Float8, Integers, Scheme, SchemeError, Table, all_schemes, get_scheme
from schemes.codecs.fp8 import to_float32
from schemes.description import describe, from_description
from schemes.encoding import Statistics, encode
from schemes.hadamard.reference import rotate
from schemes.packing import pack, unpack
from tests.support.checkpoints import relative_error

# Bits per weight, and the Gaussian MSE to reach.
EXPECTED = {
    "int4": (4.5, 0.00738),
    "int4_g64": (4.25, 0.009),
    "int4_g128": (4.125, 0.0102),
    "int8": (8.5, 0.000024),
    "mxfp4": (4.25, 0.0124),
    "mxfp4_rot": (4.25, 0.0124),
    "nvfp4": (4.5, 0.0066),
    "fp8_block": (8, 0.0007),
    "fp8_channel": (8, 0.0007),
    "mxfp4_16": (5, 0.00399),
    "mxfp4_16_rot": (5, 0.00399),
    "rfa": (4.5, 0.00403),
    "rfa_rot": (4.5, 0.00403),
    "rfi2": (2.25, 0.095),
    "rfi3": (3.25, 0.023),
    "rfi4": (4.25, 0.0054),
    "rfi5": (5.25, 0.0017),
    "rfi6": (6.25, 0.0004),
    "rfi8": (8.25, 0.000026),
    "tcq2": (2, 0.0715),
    "tcq3": (3, 0.0182),
    "tcq4": (4, 0.0046),
    "tcq5": (5, 0.00122),
}
every_scheme = pytest.mark.parametrize("scheme", all_schemes(), ids=lambda scheme: scheme.name)


def encoded(scheme, weights):
    return encode(scheme, weights.clone(), Statistics())


@every_scheme
def test_size_and_gaussian_error(scheme):
    weights = torch.randn(*((512, 1024) if scheme.codec.slow else (512, 4096))) * 0.02
    tensors, row_errors = encoded(scheme, weights)
    bits, error = EXPECTED[scheme.name]
    assert {name: (t.dtype, t.shape) for name, t in tensors.items()} == {
        name: spec[:2] for name, spec in scheme.tensors(*weights.shape).items()
    }
    assert sum(t.nbytes for t in tensors.values()) * 8 / weights.numel() == pytest.approx(
        bits, abs=0.07 if scheme.codec.slow else 0.04
    )
    assert relative_error(scheme.decode(tensors), weights) == pytest.approx(error, rel=0.03)
    torch.testing.assert_close(row_errors, (scheme.decode(tensors) - weights).norm(dim=1), rtol=1e-3, atol=0)


@every_scheme
def test_decoding_does_not_follow_the_default_dtype_which_vllm_sets(scheme):
    tensors = encoded(scheme, torch.randn(4 * scheme.shape_multiple[0], 128)).tensors
    expected = scheme.decode(tensors)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(scheme.decode(tensors), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@every_scheme
def test_a_description_decodes_alike(scheme):
    tensors = encoded(scheme, torch.randn(4 * scheme.shape_multiple[0], 128)).tensors
    assert torch.equal(from_description("other", describe(scheme)).decode(tensors), scheme.decode(tensors))


@every_scheme
@given(exponent=st.integers(-149, 14), zeros=st.sampled_from([0.0, 0.5, 1.0]), seed=st.integers(0, 99))
def test_zeros_denormals_and_extreme_sizes_stay_finite(scheme, exponent, zeros, seed):
    draw = torch.Generator().manual_seed(seed)
    shape = scheme.shape_multiple if scheme.codec.slow else (4, 128)
    weights = torch.randn(shape, generator=draw) * 2.0**exponent * (torch.rand(shape, generator=draw) >= zeros)
    decoded = scheme.decode(encoded(scheme, weights).tensors)
    assert decoded.isfinite().all()
    assert (decoded - weights).double().norm() <= 1.01 * weights.double().norm() + 1e-30
    if zeros == 1:
        assert not decoded.any()
    elif exponent >= -14:
        assert relative_error(decoded, weights) < 4 * EXPECTED[scheme.name][1]


@given(bits=st.sampled_from([1, 2, 3, 4, 5, 6, 8]), data=st.data())
def test_rows_are_little_endian_bit_streams(bits, data):
    codes = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=32, max_size=32))
    stream = sum(code << bits * column for column, code in enumerate(codes)).to_bytes(4 * bits, "little")
    packed = pack(torch.tensor([codes], dtype=torch.uint8), bits)
    assert bytes(packed[0].tolist()) == stream
    assert unpack(packed, bits)[0].tolist() == codes


def test_mxfp4_16_is_table_times_scale_with_the_even_column_low():
    tensors = encoded(get_scheme("mxfp4_16"), weights := torch.randn(8, 64)).tensors
    packed, table = tensors["weight_packed"].numpy(), np.array(IQ4_NL.entries, np.float32)
    values = np.stack([table[packed & 15], table[packed >> 4]], -1).reshape(8, 64)
    by_hand = torch.from_numpy(values * tensors["weight_scale"].float().numpy().repeat(16, 1))
    assert torch.equal(by_hand, get_scheme("mxfp4_16").decode(tensors))
    assert relative_error(by_hand, weights) < 0.006


def test_tcq3_is_a_hash_of_each_window_between_two_rotations():
    tensors = encoded(get_scheme("tcq3"), weights := torch.randn(64, 64)).tensors
    description = describe(get_scheme("tcq3"))["codec"]
    rows = [int.from_bytes(bytes(row), "little") for row in tensors["weight_packed"].tolist()]
    values = np.zeros((64, 64))
    for top, left in np.ndindex(4, 4):
        ring = sum((rows[16 * top + row] >> 48 * left & 2**48 - 1) << 48 * row for row in range(16))
        for row, column in np.ndindex(16, 16):
            window = (ring | ring << 768) >> 3 * (16 * row + column) & 2 ** description["window"] - 1
            hashed = (window * description["multiplier"] % 2**32).to_bytes(4)
            values[16 * top + row, 16 * left + column] = (sum(hashed) + 3) // 4 - 128
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8
    scale, inputs, outputs = (
        tensors[f"weight_{name}"].float().numpy() for name in ("scale", "balance", "output_balance")
    )
    by_hand = torch.from_numpy(hadamard @ (values * scale) @ hadamard / inputs / outputs[:, None])
    torch.testing.assert_close(get_scheme("tcq3").decode(tensors), by_hand.float())
    assert relative_error(by_hand, weights) < 0.02


def test_the_mxfp4_exponent_is_offset_once():
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    grid = torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6, 0] * 2])
    tensors = encoded(get_scheme("mxfp4"), grid).tensors
    assert tensors["weight_scale"].tolist() == [[127]]
    assert torch.equal(unpack_fp4_from_uint8(tensors["weight_packed"], 1, 32, torch.float32), grid)


@pytest.mark.parametrize(("shape", "grid"), [((576, 128), (5, 1)), ((128, 576), (1, 5))])
def test_block_fp8_has_ragged_edges(shape, grid):
    tensors = encoded(get_scheme("fp8_block"), weights := torch.randn(shape)).tensors
    assert tensors["weight_scale"].shape == grid
    assert relative_error(get_scheme("fp8_block").decode(tensors), weights) < 0.0008


def test_every_float8_byte_decodes_as_in_torch():
    stored = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    finite = stored.float().isfinite()
    assert torch.equal(to_float32(stored[finite]), stored.float()[finite])
    assert all(to_float32(stored[[1, nan]]).isnan().tolist() == [False, True] for nan in (127, 255))


def test_the_rotation_is_sylvesters_hadamard_matrix():
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
    torch.testing.assert_close(rotate(torch.eye(32)), signs / 32**0.5)


@pytest.mark.parametrize(
    ("typed", "name"),
    [("MXFP4-16", "mxfp4_16"), ("mxfp416", "mxfp4_16"), ("rfp458", "rfa"), ("ptpc_fp8", "fp8_channel")],
)
def test_spellings(typed, name):
    assert get_scheme(typed).name == name


@pytest.mark.parametrize(
    "build",
    [
        lambda: Table((1, 2, 3)),
        lambda: Table((0, 1, 2, 200)),
        lambda: Integers(7),
        lambda: Scheme("x", Float8(), get_scheme("rfa").scales),
    ],
)
def test_impossible_schemes_are_refused(build):
    with pytest.raises(SchemeError):
        build()
