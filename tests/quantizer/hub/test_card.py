"""The model card."""

import pytest
from huggingface_hub import ModelCard

from quantizer import Options, quantize


def test_the_card_has_the_licence_and_the_sources_text_stays_text(dense, out):
    source = dense.rename(dense.with_name("a <img src=x> [b](c)"))
    (source / "README.md").write_text(
        '---\nlicense: other\nlicense_name: "x\\n---\\nbase_model: y"\n---\n<script>', encoding="utf-8-sig"
    )
    quantize(source, "mxfp4_16", out, options=Options(set={"attention": "rfi8"}))
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name, card.data.base_model) == (
        "other",
        "x --- base_model: y",
        None,
    )
    prose = "\n".join(line for line in card.text.splitlines() if not line.startswith("    "))
    assert not any(markup in prose for markup in ("<img", "<script", "[b]"))
    assert all(
        words in card.text for words in ("| attention | rfi8 |", "--set attention=rfi8", "pip install", "vllm serve")
    )


@pytest.mark.parametrize(("name", "base"), [("my-finetune", None), ("qwen3.6-27b", "Qwen/Qwen3.6-27B")])
def test_base_model_is_a_hub_id_or_absent(dense, out, name, base):
    quantize(dense.rename(dense.with_name(name)), "fp8_block", out)
    fields = ModelCard.load(out / "README.md").data.to_dict()
    assert (fields.get("base_model"), "base_model_relation" in fields) == (base, bool(base))
