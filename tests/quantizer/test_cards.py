"""The cards that --fit knows, how it lays a model out on them, and what it advises."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantizer import Options, QuantizeError, plan, quantize
from quantizer.planning.fit.cards import GIB, parse_cards
from schemes.kernels.architectures import ARCHITECTURES, architecture_named
from tests.support.checkpoints import refused, succeeds
from tests.support.tables import SIZES, full_size


@pytest.mark.parametrize(
    ("spellings", "gibibytes"),
    [
        (["7900XTX", "AMD Radeon RX 7900 XTX", "rx7900-xtx", "1x 7900 xtx 24GB"], [24]),
        (["7900xt"], [20]),
        (["A100-SXM4-40GB", "A100 SXM 40GB"], [40]),
        (["4080 Super x2"], [16, 16]),
        (["2x7900XTX", "7900 XTX x2", "2 \u00d7 RX 7900 XTX", "7900XTX + 7900XTX"], [24, 24]),
        (["Radeon AI PRO R9700", "r9700", "32GB", "32 GiB", "A100 32GB"], [32]),
        (["32GB+24GB", "R9700 + RTX 3090"], [32, 24]),
        (["2xW7900+1x9070xt"], [48, 48, 16]),
        (["Strix Halo", "Ryzen AI Max+ 395", "strix_halo 128GB", "DGX Spark", "NVIDIA GB10"], [120]),
        (["GeForce RTX 4070 Ti Super", "4060ti", "RTX5080"], [16]),
        (["RTX 4060 Ti 8GB"], [8]),
        (["RTXPRO6000", "RTX PRO 6000 Blackwell", "pro6000"], [95.6]),
        (["8xMI300X", "MI300Xx8"], [192] * 8),
    ],
)
def test_cards_however_they_are_spelt(spellings, gibibytes):
    for spelling in spellings:
        assert [card.memory / GIB for card in parse_cards(spelling)] == pytest.approx(gibibytes), spelling


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("7900 XTZ", "did you mean RX 7900 XT"),
        ("24GB+", "not understood"),
        ("0x24GB", "not understood"),
        ("9999xL4", "up to"),
    ],
)
def test_other_spellings_are_refused(text, words):
    with pytest.raises(QuantizeError, match=words):
        parse_cards(text)


def test_auto_is_the_cards_in_this_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(QuantizeError, match="no GPU"):
        parse_cards("auto")
    cards = [SimpleNamespace(name="Radeon", total_memory=size * GIB, is_integrated=0) for size in (32, 24)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    monkeypatch.setattr("quantizer.planning.fit.cards.architecture", lambda device: architecture_named("gfx1100"))
    assert [card[1:] for card in parse_cards("Auto")] == [(size * GIB, ("gfx1100",), False) for size in (32, 24)]


def test_the_manual_has_the_table_of_architectures():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    for name, own in ARCHITECTURES.items():
        (row,) = re.findall(rf"^\| {name} \|.*", page, re.MULTILINE)
        kibibytes, stock = row.split(" | ")[2:4]
        listed = {scheme.partition("_")[0] for scheme in own.stock_schemes("compressed-tensors")}
        assert int(kibibytes) == own.shared_memory >> 10 and set(stock.lower().split(", ")) == listed


def layer_bits(report):
    return float(re.match(r"At ([\d.]+) bits", report.advice[0])[1])


@pytest.fixture
def qwen(tmp_path):
    return full_size(tmp_path, "Qwen3.6-27B", **SIZES["Qwen3.6-27B"])


def test_each_alternative_buys_what_it_says(qwen):
    asked = {"fit": "R9700", "context": "150k"}
    report = plan(qwen, options=Options(**asked))
    assert layer_bits(report) >= 4.2 and not {role.scheme for role in report.roles} & {"rfi2", "rfi3"}
    changes = {"--kv-dtype fp8": {"kv_dtype": "fp8"}, "--context 75000": {"context": 75_000}}
    changes |= {"--text-only": {"text_only": True}, "one more card": {"fit": "2xR9700"}}
    assert list(report.alternatives) == list(changes)
    for change, own in changes.items():
        promised = report.alternatives[change]
        assert (
            layer_bits(report)
            < promised
            == pytest.approx(layer_bits(plan(qwen, options=Options(**asked | own))), abs=0.02)
        )
    assert succeeds("--model", qwen, "--fit", "R9700", "--context", "150k", "--dry-run").stdout == f"{report}\n"


def test_any_number_of_cards_is_used_and_fewer_may_be_better(qwen):
    report = plan(qwen, options=Options(fit="3xRX9070XT", context="8k"))
    split = re.fullmatch(
        r"VLLM_PP_LAYER_PARTITION=(\S+) vllm serve \S+ --pipeline-parallel-size 3 .*", report.serve[-1]
    )
    assert [stage["layers"] for stage in report.stages] == list(map(int, split[1].split(",")))
    assert sum(stage["layers"] for stage in report.stages) == 64 and "2 cards are better" in report.advice[1]
    for stage in report.stages:
        assert 0 <= stage["usable"] - stage["weights"] - stage["kv_cache"] - stage["overhead"] < 0.02 * stage["usable"]
    six = plan(qwen, options=Options(fit="6x8GB", context="8k")).serve[-1]
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 3" in six
    assert "does not divide the 3 cards" in refused("--model", qwen, "--fit", "3x24GB", "--tp", 2, "--dry-run")


def test_the_model_card_says_how_to_serve_it(dense, out):
    quantize(dense, "rfa", out, options=Options(fit="32GB+24GB", context=100))
    card = (out / "README.md").read_text()
    for words in ("hf download", "VLLM_PP_LAYER_PARTITION=1,1 vllm serve", "0.33", "only compiled", "works on 2"):
        assert words in card


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("Q4_K_M", "rfa_rot"), ("awq", "int4"), ("exl3", "tcq4"), ("EXL3-3.0bpw", "tcq3"), ("IQ2_XXS", "tcq2")],
)
def test_another_tools_format_gets_our_nearest(dense, theirs, ours):
    assert f"our nearest to it is {ours}," in refused("--model", dense, "--scheme", theirs)


def test_a_pipeline_that_barely_fits_still_spares_the_head(qwen):
    report = plan(qwen, options=Options(fit="3x8GB", context="8k", text_only=True, usable_memory=0.77))
    assert layer_bits(report) < 3 and report.tensors["lm_head.weight"].scheme in ("tcq3", "tcq4", "tcq5")
