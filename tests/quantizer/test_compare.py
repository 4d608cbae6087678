"""`quantize compare`."""

import json
from dataclasses import asdict

import pytest

from quantizer import Options, QuantizeError, compare, perplexity, quantize
from tests.support.checkpoints import load, refused, succeeds
from tests.support.models import tiny, with_tokenizer

WORDS = "Pack my box with five dozen liquor jugs. " * 8


@pytest.fixture
def source(tmp_path):
    (tmp_path / "text").write_text(WORDS)
    return with_tokenizer(tiny(tmp_path / "source", "Qwen3ForCausalLM"))


def test_it_gives_perplexitys_figures_and_runs_the_base_once(source, tmp_path, monkeypatch):
    from quantizer.commands import perplexity as job

    outputs = [quantize(source, scheme, tmp_path / f"${scheme}$") for scheme in ("rfi3", "int8", "nvfp4")]
    folders, labels, run_pass = [report.output for report in outputs], [], job.run_pass
    alone = [asdict(perplexity(folder, source, text=tmp_path / "text", context=32)) for folder in folders]
    monkeypatch.setattr(job, "run_pass", lambda *arguments: labels.append(arguments[2]) or run_pass(*arguments))
    flags = "compare", *folders, "--base", source, "--text", tmp_path / "text", "--context", 32
    found = json.loads(succeeds(*flags, "--json", "--plot", tmp_path / "chart.PNG").stdout)["models"]
    assert labels.count("source") == 1 and (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")
    for own, expected, report in zip(found, alone, outputs, strict=True):
        assert {name: own[name] for name in expected} == expected
        assert (own["size_bytes"], own["bits_per_weight"]) == (report.output_bytes, report.bits_per_weight)
        assert own["kl_difference"] == pytest.approx(own["kl"] - found[1]["kl"])
    assert found[1]["kl_difference_error"] == 0 < found[0]["kl_difference_error"]
    assert "the best" in succeeds(*flags, "--record").stdout.splitlines()[2]
    assert f"KL divergence of {found[0]['kl']:.4f}" in (folders[0] / "README.md").read_text()


def test_bad_arguments_are_refused_before_any_model_runs(source, tmp_path):
    assert ".png, .svg or .pdf" in refused("compare", "nowhere", "--base", source, "--plot", tmp_path / "chart")
    assert "existing folder" in refused("compare", "nowhere", "--base", source, "--plot", tmp_path / "no" / "a.png")
    with pytest.raises(QuantizeError, match="models must be a list"):
        compare([], source)


def test_calibrate_text_may_be_a_list_of_strings(source, tmp_path):
    (tmp_path / "text").write_text(f"{WORDS}\n\n{WORDS}")
    listed, filed = (
        load(quantize(source, "rfa", tmp_path / name, options=Options(calibrate_text=text, quick=True)).output)
        for name, text in (("listed", [WORDS, WORDS]), ("filed", tmp_path / "text"))
    )
    assert all(listed[name].equal(filed[name]) for name in filed)
    with pytest.raises(QuantizeError, match="a path, or a list of strings"):
        quantize(source, "rfa", tmp_path / "bad", options=Options(calibrate_text=[WORDS, 3]))
