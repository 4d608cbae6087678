"""The layer-by-layer runner and llama.cpp's protocol, against direct computations in transformers."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from quantizer import Options, dequantize, perplexity, quantize
from quantizer.layerwise.skeleton import Skeleton
from tests.support.checkpoints import refused, rewrite, succeeds
from tests.support.families import tiny_release
from tests.support.models import in_transformers, tiny, with_tokenizer

CONTEXT = 32
WORDS = "Pack my box with five dozen liquor jugs.\nHow vexingly quick daft zebras jump!\n" * 2


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(WORDS)
    return tmp_path / "text"


@pytest.fixture
def llama(tmp_path):
    return with_tokenizer(tiny(tmp_path / "llama", "LlamaForCausalLM"))


def direct(folder, bos=False):
    """The log-probabilities at the scored positions, and the tokens that follow them."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(WORDS[:-1]).ids
    chunks = torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    if bos:
        chunks[:, 0] = 1
    with torch.no_grad():
        logits = in_transformers(folder)(input_ids=chunks).logits[:, CONTEXT // 2 : -1]
    return logits.flatten(0, 1).double().log_softmax(-1), chunks[:, CONTEXT // 2 + 1 :].reshape(-1, 1)


@pytest.mark.parametrize(
    "kind",
    [
        "LlamaForCausalLM",
        "GraniteMoeForCausalLM",
        "MiniMaxM2ForCausalLM",
        "gemma4",
        "qwen3_5_moe",
        "step3",
        "deepseek_v3",
        "minimax_m3",
    ],
)
def test_perplexity_and_kl_agree_with_transformers(tmp_path, text, out, kind, monkeypatch):
    monkeypatch.setattr("quantizer.layerwise.runner._BATCH_TOKENS", 3 * CONTEXT)
    source = tiny(tmp_path / "source", kind, fp8="M2" in kind) if kind[0].isupper() else tiny_release(tmp_path, kind)
    bos = kind == "gemma4"
    quantize(with_tokenizer(source, bos), "rfi3", out, options=Options(set={"attention": "same"}))
    result = perplexity(out, source, text=text, context=CONTEXT)
    (ours, targets), (theirs, _) = (
        direct(dequantize(f, tmp_path / f"{f.name}-plain", dtype="float32"), bos) for f in (out, source)
    )
    losses, divergences = -ours.gather(1, targets), (theirs.exp() * (theirs - ours)).sum(1)
    assert result.tokens == len(losses) == 4 * 15
    assert result.perplexity == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    assert result.perplexity_error == pytest.approx(
        result.perplexity * math.sqrt((losses.square().mean() - losses.mean() ** 2) / 59), rel=1e-3
    )
    assert result.kl == pytest.approx(float(divergences.mean()), rel=1e-3)
    assert result.same_top == pytest.approx(float((ours.argmax(1) == theirs.argmax(1)).double().mean()))


def test_one_layer_is_loaded_at_a_time_and_only_once(tmp_path, text, monkeypatch):
    monkeypatch.setattr("quantizer.layerwise.runner._BATCH_TOKENS", CONTEXT)
    source, fill, seen = (
        with_tokenizer(tiny(tmp_path / "source", "LlamaForCausalLM", num_hidden_layers=5)),
        Skeleton._fill,
        [],
    )

    def watched(skeleton, key):
        filled = fill(skeleton, key)
        if key.endswith("up_proj.weight"):
            seen.append(
                [n for n, layer in enumerate(skeleton.layers) if any(not p.is_meta for p in layer.parameters())]
            )
        return filled

    monkeypatch.setattr(Skeleton, "_fill", watched)
    perplexity(source, text=text, context=CONTEXT)
    assert seen == [[0], [1], [2], [3], [4]]


def test_a_bom_and_windows_line_ends_change_nothing(llama, text):
    flags = "perplexity", "--model", llama, "--text", text, "--context", CONTEXT, "--json"
    clean = json.loads(succeeds(*flags).stdout)
    text.write_text(WORDS, encoding="utf-8-sig", newline="\r\n")
    assert json.loads(succeeds(*flags).stdout) == clean and clean["kl"] is None


def test_bad_input_is_explained(llama, text, out):
    assert "has 155 tokens, and a context of 512 needs at least 1024" in refused(
        "perplexity", "--model", llama, "--text", text
    )
    assert "No such file" in refused("perplexity", "--model", llama, "--text", out)
    quantize(llama, "rfa", out)
    rewrite(out, lambda tensors: tensors.pop("model.layers.1.self_attn.o_proj.bias"))
    assert "o_proj.bias" in refused("perplexity", "--model", out, "--text", text, "--context", CONTEXT)


def test_a_recorded_result_goes_into_the_card(llama, text, out):
    quantize(llama, "rfa", out)
    results = [perplexity(out, llama, text=text, context=context, record=True) for context in (16, CONTEXT)]
    card = (out / "README.md").read_text()
    assert [f"{result.perplexity:.4f}" in card for result in results] == [False, True] and "KL divergence" in card


def test_the_script_is_the_command():
    script = Path(__file__).parents[2] / "scripts" / "perplexity.py"
    assert (
        "--base"
        in subprocess.run([sys.executable, script, "--help"], capture_output=True, text=True, check=True).stdout
    )
