"""Whatever the weights are, a run reports their true error or refuses them."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from quantizer import Options, QuantizeError, dequantize, quantize, verify
from schemes import BlockScales, Float8, Scheme, all_schemes
from tests.support.checkpoints import contents, decoder, from_block_fp8, in_fp8, load, relative_error, write

MLP = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up", "down")]


def decoded(folder):
    return load(dequantize(folder, folder.with_name(f"{folder.name}-plain"), dtype="float32"))


@pytest.mark.parametrize("scheme", ["rfa", "rfa_rot", "mxfp4_16", "nvfp4", "mxfp4", "rfi4", "tcq4"])
@pytest.mark.parametrize("cause", ["its neighbour", "its norm", "dead rows"])
def test_estimated_importance_keeps_a_super_weight(tmp_path, scheme, cause):
    tensors, config = decoder(layers=1)
    for name in MLP:
        tensors[name] *= 0.4
        tensors[name][3, 5] = 20
    if cause == "its norm":
        tensors["model.layers.0.post_attention_layernorm.weight"][4:6] = torch.tensor([300, 0.001])
    if cause == "dead rows":
        tensors[MLP[0]][4:200] = 0
    source = write(tmp_path / "source", tensors, config)
    after = decoded(quantize(source, scheme, tmp_path / "out", options=Options(importance="weights")).output)
    # mxfp4's nearest values are 16 and 24.
    assert [float(after[name][3, 5]) for name in MLP] == pytest.approx([20] * 3, rel=0.2 if scheme == "mxfp4" else 0.07)


@pytest.mark.parametrize(("scheme", "low", "high"), [("mxfp4_16", 1, 1), ("mxfp4", 0.01, 0.3)])
def test_weights_whose_squares_underflow_get_their_true_error(tmp_path, out, scheme, low, high):
    tensors, config = decoder(layers=1)
    source = write(tmp_path / "source", tensors | {name: tensors[name] * 2e-29 for name in MLP}, config)
    report = quantize(source, scheme, out)
    assert low <= report.relative_mse <= high
    after, before = (torch.cat([own[name].flatten() for name in MLP]) for own in (decoded(out), load(source)))
    assert report.relative_mse == pytest.approx(relative_error(after, before), rel=1e-3)
    assert any("badly" in note for note in report.notes) == (report.relative_mse > 0.1)


@pytest.mark.parametrize("block", [(256, 256), (48, 128), (100, 48), (7, 0)], ids=str)
def test_fp8_blocks_of_any_size(tmp_path, monkeypatch, block):
    scheme = Scheme("own", Float8(), BlockScales(*block))
    monkeypatch.setattr("schemes.catalog.BUILT_IN", (scheme,))
    all_schemes.cache_clear()
    source = write(tmp_path / "source", *decoder(layers=1, hidden=384, inner=1000))
    try:
        whole = quantize(source, "own", tmp_path / "whole")
        monkeypatch.setattr("quantizer.execution.units.UNIT_WEIGHTS", 100_000)
        cut = quantize(source, "own", tmp_path / "cut", options=Options(max_memory="3.3MB"))
    finally:
        all_schemes.cache_clear()
    assert contents(cut.output) == contents(whole.output) and verify(cut.output, source).ok
    assert relative_error(decoded(cut.output)[MLP[2]], load(source)[MLP[2]]) < 1e-3


def spoil(matrix, flaw):
    row, column = (int(torch.randint(size, ())) for size in matrix.shape)
    match flaw:
        case "dead rows":
            matrix[row::3] = 0
        case "dead columns":
            matrix[:, column::3] = 0
        case "outlier":
            matrix[row, column] = matrix.abs().max() * 1000
        case "loud row":
            matrix[row] *= 1e4
        case "constant":
            matrix.fill_(matrix[row, column])
        case "zero":
            matrix.zero_()
        case "nan":
            matrix[row, column] = math.nan


FLAWS = ["dead rows", "dead columns", "outlier", "loud row", "constant", "zero"]
SIZES = st.fixed_dictionaries(
    {
        "hidden": st.sampled_from([128, 64, 192, 96]),
        "inner": st.sampled_from([128, 64, 256, 160, 72]),
        "experts": st.sampled_from([0, 2]),
    }
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "set": st.just({"attention": "same"}),
        "exclude": st.sampled_from([["*up_proj"], ["*.experts.1.*"]]),
        "importance": st.sampled_from(["weights", "off"]),
        "layout": st.sampled_from(["plugin", "compressed-tensors", "quark"]),
        "shard_size": st.sampled_from(["9kB", "60kB"]),
        "threads": st.integers(1, 2),
        "tp": st.just(2),
    },
)


@settings(phases=[Phase.explicit, Phase.generate])  # Shrinking takes minutes.
@given(
    sizes=SIZES,
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]),
    exponent=st.sampled_from([0, 0, 0, -3, 3, -7, 7, -20, 15, -30, 30, -38]),
    flaws=st.lists(st.sampled_from(FLAWS), max_size=4),
    shards=st.integers(1, 3),
    scheme=st.sampled_from([scheme.name for scheme in all_schemes()]),
    options=OPTIONS,
    seed=st.integers(0, 1 << 16),
)
@example(sizes={}, dtype=torch.float32, exponent=0, flaws=["nan"] * 9, shards=1, scheme="rfa", options={}, seed=0)
def test_any_model_has_the_reported_error_or_is_refused(sizes, dtype, exponent, flaws, shards, scheme, options, seed):
    torch.manual_seed(seed)
    tensors, config = decoder(layers=1, **sizes)
    names = [name for name in tensors if "_proj" in name or ".experts." in name]
    tensors |= {name: torch.randn(tensors[name].shape) * 0.02 * 10.0**exponent for name in names}
    for flaw in flaws:
        spoil(tensors[names[-int(torch.randint(1, 5, ()))]], flaw)
    if dtype == torch.float8_e4m3fn:
        tensors, config = in_fp8(tensors, config)
    else:
        tensors |= {name: tensors[name].to(dtype) for name in names}
    with tempfile.TemporaryDirectory() as work:
        source, out = write(Path(work, "source"), tensors, config, shards), Path(work, "out")
        try:
            report = quantize(source, scheme, out, options=Options(**options))
        except QuantizeError:
            assert not out.exists()
            return
        checked, after = verify(out, source), decoded(out)
    before = {name: tensors[name].float() for name in names}
    if dtype == torch.float8_e4m3fn:
        before = {name: from_block_fp8(tensors[name], tensors[f"{name}_scale_inv"]) for name in names}
    finite = [name for name in names if before[name].isfinite().all()]
    assert finite == names or any("NaN or Inf" in note for note in report.notes)
    changed = [name for name in finite if not torch.equal(after[name].float(), before[name])]
    each = {name.removesuffix(".weight"): relative_error(after[name], before[name]) for name in changed}
    reported = dict(report.worst)
    for name, error in each.items():
        # The report names the worst, and the others lie below.
        if name in reported:
            assert error == pytest.approx(reported[name], rel=2e-3, abs=1e-12)
        else:
            assert error <= min(reported.values()) * 1.002 + 1e-12
    if checked.ok:
        assert (checked.relative_mse or 0) == pytest.approx(report.relative_mse or 0, rel=2e-3, abs=1e-12)
    else:
        assert any("badly" in note for note in report.notes), checked.problems
