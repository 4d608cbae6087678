"""--fit, --target-size and --target-bits."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_registry.kv_cache import Workload
from quantizer import Options, plan, quantize, verify
from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.core.errors import QuantizeError
from quantizer.formats.statistics import Measurements
from quantizer.model.model import read_model
from quantizer.planning.fit.allocate import Offer, allocate, least_size
from quantizer.planning.fit.on_cards import kv_cache_of
from tests.support.checkpoints import decoder, refused, succeeds, write
from tests.support.families import tiny_release
from tests.support.tables import full_size

STEP = {"sliding_window": 512, "layer_types": ["full_attention", *["sliding_attention"] * 3] * 12}
K3 = {"linear_attn_config": {"num_heads": 96, "head_dim": 128}}


@pytest.mark.parametrize(
    ("name", "settings", "cards"),
    [
        ("MiniMax-M2.7", {}, "8xR9700"),
        ("Step-3.5-Flash", STEP, "4 x r9700"),
        pytest.param("Kimi-K3", K3, "16xMI308X", marks=pytest.mark.sweep),
    ],
)
def test_full_size_models_fit_their_cards(tmp_path, name, settings, cards):
    report = plan(full_size(tmp_path, name, **settings), options=Options(fit=cards, context=200_000))
    memory = report.memory_per_card
    spare = memory["usable"] - memory["weights"] - memory["kv_cache"] - memory["overhead"]
    assert spare >= 0 and "--max-model-len 200000" in report.serve[-1]
    if name == "Kimi-K3":
        assert {role.scheme for role in report.roles} == {"keep"}
    else:
        assert (
            spare < 0.01 * memory["usable"]
            and len({role.scheme for role in report.roles if role.role == "routed_expert"}) > 1
        )
    assert ("--enable-expert-parallel" in report.serve[-1]) == (name == "MiniMax-M2.7")


@pytest.mark.parametrize(
    ("family", "tp", "expected"),
    [
        ("qwen3_moe_fp8", 1, 100_000 * 2 * 256 * 2),  # grouped
        ("qwen3_moe_fp8", 4, 100_000 * 2 * 128 * 2),  # with fewer heads than ranks
        ("deepseek_v3", 4, 2 * 100_000 * 576 * 2),  # latent, without its MTP layer
        ("gemma4", 1, (100_000 * 512 + (16 + 8192) * 256) * 2 * 2),  # global and sliding
        ("qwen3_5_moe", 1, 100_000 * 2 * 256 * 2 + 10 * 128 * 128 * 4),  # full and linear
    ],
)
def test_the_cache_of_each_kind_of_attention(tmp_path, family, tp, expected):
    inventory = read_model(open_checkpoint(tiny_release(tmp_path, family)))
    assert kv_cache_of(inventory).nbytes(tp, Workload(100_000, 1, 2, 4096)) == expected


@pytest.mark.parametrize(
    ("family", "flag"),
    [("gemma4", "--max-num-batched-tokens 2048"), ("qwen3_5_moe", "--max-num-seqs 14"), ("deepseek_v3", None)],
)
def test_the_serve_line_pins_what_the_cache_depends_on(tmp_path, family, flag):
    line = plan(tiny_release(tmp_path, family), options=Options(fit="24GB", context=100_000)).serve[-1]
    assert re.findall(r"--max-num\S+ \d+", line) == ([flag] if flag else [])


def test_what_would_fit_instead_does(tmp_path):
    flags = "--model", full_size(tmp_path, "Qwen3-30B-A3B-Thinking-2507-FP8"), "--dry-run"
    line = refused(*flags, "--fit", "16GB", "--context", 200_000)
    context, cards = re.search(r"need [\d.]+ GiB more.*--context of (\d+) would fit, and (\d+) cards", line).groups()
    assert "Memory per card" in succeeds(*flags, "--fit", "1x16GB", "--context", context).stdout
    succeeds(*flags, "--fit", f"{cards}x16GB", "--context", 200_000)
    refused(*flags, "--fit", "16GB", "--context", int(context) + 1000)


def test_only_what_the_card_serves_is_used(tmp_path):
    model = full_size(tmp_path, "Qwen3.6-27B")
    for card, allowed in (
        ("2xRTX4090", {"nvfp4", "mxfp4", "fp8_block", "fp8_channel"}),
        ("2xR9700", {"fp8_block", "fp8_channel"}),
        ("2x7900XTX", set()),
    ):
        report = plan(model, options=Options(fit=card, context=100_000, layout="compressed-tensors"))
        assert (
            {"keep"}
            < {role.scheme for role in report.roles}
            <= allowed | {"keep", "int4", "int4_g64", "int4_g128", "int8"}
        )


def test_a_target_size_is_met_on_disk(moe, out):
    quantize(moe, output=out, options=Options(target_size="700kB"))
    assert 620_000 < sum(path.stat().st_size for path in out.glob("*.safetensors")) <= 700_000 and verify(out, moe).ok


def test_bits_go_where_the_sensitivity_is_and_flags_hold(dense, tmp_path):
    names = [group.name for group in read_model(open_checkpoint(dense)).groups]
    (tmp_path / "saved").write_bytes(
        Measurements(sensitivity={name: 100.0 if ".1." in name else 1.0 for name in names}).to_bytes()
    )
    report = plan(dense, options=Options(target_bits=5, statistics=tmp_path / "saved", set={"attention": "keep"}))
    chosen = [role for role in report.roles if role.role == "dense_mlp"]
    assert 4.7 < sum(role.output_bytes for role in chosen) * 8 / sum(role.weights for role in chosen) <= 5
    assert [report.tensors[f"model.layers.{n}.mlp.up_proj.weight"].scheme for n in range(2)] == ["tcq3", "rfi6"]
    assert {role.scheme for role in report.roles if role.role == "attention"} == {"keep"}


def test_trellis_codes_are_chosen_unless_a_scalar_scheme_is_named(dense):
    def chosen(scheme):
        return {role.scheme for role in plan(dense, scheme, options=Options(target_bits=3.5)).roles} - {"keep"}

    assert chosen(None) == chosen("tcq3") and "tcq3" in chosen(None) and not chosen(None) & {"rfi2", "rfi3"}
    assert "rfi3" in chosen("rfa_rot") and not any(name.startswith("tcq") for name in chosen("rfa_rot"))


def test_an_expert_that_matters_far_more_gets_its_own_scheme(tmp_path):
    source = write(tmp_path / "source", *decoder(experts=8))
    names = [group.name for group in read_model(open_checkpoint(source)).groups]
    measured = {name: 300.0 if re.search(r"layers\.1\..*experts\.5\.", name) else 1.0 for name in names}
    (tmp_path / "saved").write_bytes(Measurements(sensitivity=measured).to_bytes())
    report = plan(source, options=Options(target_bits=5, statistics=tmp_path / "saved", set={"attention": "keep"}))
    schemes = [report.tensors[f"model.layers.1.block_sparse_moe.experts.{n}.w1.weight"].scheme for n in range(8)]
    assert schemes.pop(5) == "rfi8" and len(set(schemes)) == 1 and "rfi8" not in schemes
    assert any("experts.5: rfi8 in layers 1" in line for line in report.allocation)


@pytest.mark.parametrize(("layout", "apart"), [("plugin", True), ("compressed-tensors", False)])
def test_experts_down_projections_are_chosen_for_apart_where_that_can_be_served(tmp_path, layout, apart):
    source = write(tmp_path / "source", *decoder(experts=8))
    names = [group.name for group in read_model(open_checkpoint(source)).groups]
    measured = {name: 30.0 if name.endswith("w2") else 1.0 for name in names}
    (tmp_path / "saved").write_bytes(Measurements(sensitivity=measured).to_bytes())
    options = Options(target_bits=6, statistics=tmp_path / "saved", set={"attention": "keep"}, layout=layout)
    report = plan(source, options=options)
    gate, down = (report.tensors[f"model.layers.1.block_sparse_moe.experts.0.w{n}.weight"].scheme for n in (1, 2))
    assert (gate != down) == apart == any(f"{down} (down)" in line for line in report.allocation)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fit", "2xVoodoo"], "R9700"),
        (["--fit", "3x24GB", "--context", 9, "--tp", 3], "attention heads"),
        (["--fit", "24GB", "--target-bits", 4], "only one of"),
        (["--target-bits", 1], "the smallest schemes average"),
        (["--target-size", "1kB"], "the smallest output is"),
        (["--target-size", "big"], "not a size"),
    ],
)
def test_bad_goals_are_explained(dense, flags, words):
    assert words in refused("--model", dense, "--dry-run", *flags)


offers = st.builds(Offer, st.integers(1, 20), st.integers(0, 20), st.none())


@given(st.lists(st.lists(offers, min_size=1, max_size=3), min_size=1, max_size=4), st.integers(0, 30))
def test_the_allocation_fits_and_no_single_change_improves_it(menus, room):
    budget = least_size(menus) + room
    chosen = allocate(menus, budget)
    spare = budget - sum(offer.size for offer in chosen)
    assert spare >= 0
    for now, other in itertools.chain(
        *(itertools.product([now], menu) for now, menu in zip(chosen, menus, strict=True))
    ):
        assert other.error >= now.error or other.size - now.size > spare


@pytest.mark.sweep
def test_minimax_experts_in_trellis_codes_divide_over_eight_ranks(tmp_path):
    source = full_size(tmp_path, "MiniMax-M2.7")
    assert plan(source, "tcq2_s", options=Options(tp=8)).serve[-1].endswith("--tensor-parallel-size 8")
    with pytest.raises(QuantizeError, match="tcq2 needs a multiple of 64"):
        plan(source, "tcq2", options=Options(tp=16))
