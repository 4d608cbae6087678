"""A damaged or edited output neither verifies nor becomes one that does."""

import shutil
import zlib

import pytest
import torch

from quantizer import Options, QuantizeError, dequantize, perplexity, push, quantize, verify
from tests.quantizer.hub.conftest import hub, transport  # noqa: F401
from tests.support.checkpoints import contents, decoder, edit_json, load, relative_error, write
from tests.support.hub import Repository
from tests.support.models import with_tokenizer

MANIFEST = "nibblewise.json"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    torch.manual_seed(0)
    tensors, config = decoder(experts=4, hidden=64, inner=128, vocabulary=256)
    config |= {"num_local_experts": 4, "hidden_act": "silu", "architectures": ["MiniMaxM2ForCausalLM"]}
    source = with_tokenizer(write(folder / "source", tensors, config))
    return quantize(source, "mxfp4", folder / "model", options=Options(shard_size="60kB")).output


@pytest.fixture
def model(written, tmp_path):
    return shutil.copytree(written, tmp_path / "model")


def zero_some(model):
    shard = sorted(model.glob("*.safetensors"))[-2]
    data = shard.read_bytes()
    shard.write_bytes(data[:-3000] + bytes(2000) + data[-1000:])
    return shard.name


def as_version(model, version):
    if version == 1:
        edit_json(model / MANIFEST, lambda m: (m.update(format_version=1), m.pop("settings"), m["run"].pop("options")))
    elif version is None:
        (model / MANIFEST).unlink()


READERS = {
    "dequantize": dequantize,
    "quantize": lambda model, out: quantize(model, "rfa", out),
    "calibrate": lambda model, out: quantize(model, "rfa", out, options=Options(calibrate=True)),
    "perplexity": lambda model, _: perplexity(model, text=__file__, chunks=1, context=32),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_damaged_shard_is_refused(model, out, reader):
    with pytest.raises(QuantizeError, match=f"{zero_some(model)} fails its checksum in model"):
        READERS[reader](model, out)
    assert not out.exists()


@pytest.mark.parametrize("reader", ["dequantize", "quantize"])
def test_a_damaged_shard_is_refused_from_the_hub(hub, model, out, reader):  # noqa: F811
    hub.repositories["org/whole"] = Repository(contents(model))
    shard = zero_some(model)
    hub.repositories["org/damaged"] = Repository(contents(model))
    with pytest.raises(QuantizeError, match=f"{shard} fails its checksum"):
        READERS[reader]("org/damaged", out)
    READERS[reader]("org/whole", out)
    assert verify(out).ok


def test_a_damaged_source_does_not_verify_its_copy(model, out):
    dequantize(model, out)
    shard = zero_some(model)
    assert f"{shard} fails its checksum" in verify(out, model).problems[0]


def test_a_damaged_tokenizer_is_not_passed_on_and_the_remedy_works(model, out):
    (model / "tokenizer.json").write_text("{}")
    with pytest.raises(QuantizeError, match=f"tokenizer.json fails its checksum.*delete {MANIFEST}"):
        dequantize(model, out)
    (model / MANIFEST).unlink()
    assert (dequantize(model, out) / "tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("version", [2, 1, None])
@pytest.mark.parametrize(
    "edit",
    [
        *({key: 32} for key in ("intermediate_size", "hidden_size", "vocab_size", "head_dim")),
        *({key: 1} for key in ("num_local_experts", "num_key_value_heads", "num_hidden_layers")),
        *({"vocab_size": 512}, {"num_local_experts": 8}, {"tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_an_edited_size_fails(model, version, edit):
    as_version(model, version)
    assert verify(model).ok
    edit_json(model / "config.json", lambda config: config.update(edit))
    assert "config.json" in verify(model).problems[0]


@pytest.mark.parametrize("edit", [{"hidden_act": "gelu"}, {"model_type": "mixtral"}, {"intermediate_size": None}])
def test_an_edited_meaning_fails_and_is_not_passed_on(model, out, edit):
    dequantize(model, plain := out / "plain")
    for folder in (model, plain):
        edit_json(folder / "config.json", lambda config: config.update(edit))
        assert next(iter(edit)) in verify(folder).problems[0]
        with pytest.raises(QuantizeError, match=next(iter(edit))):
            dequantize(folder, out / "again")


@pytest.mark.parametrize("version", [2, 1, None])
def test_settings_for_serving_stay_free(model, version):
    as_version(model, version)
    free = {"max_position_embeddings": 9, "rope_scaling": {"factor": 4}, "eos_token_id": 3, "num_experts_per_tok": 1}
    edit_json(model / "config.json", lambda config: config.update(free, num_experts=config.pop("num_local_experts")))
    assert verify(model).problems == ()


def test_experts_that_an_earlier_release_cut_along_the_wrong_axis_fail_and_still_open(model, out):
    def swap(config):
        config.update(hidden_size=128, intermediate_size=64)

    as_version(model, 1)
    edit_json(model / "config.json", swap)
    checksum = zlib.crc32((model / "config.json").read_bytes())
    edit_json(model / MANIFEST, lambda manifest: manifest["files"].update({"config.json": checksum}))
    assert any("is transposed" in problem for problem in verify(model).problems)
    assert load(dequantize(model, out))


@pytest.mark.parametrize(
    ("stray", "version"),
    [
        *(("model.safetensors", version) for version in (2, 1, None)),
        *((name, 2) for name in ("consolidated.safetensors", "adapter_model.safetensors", "old.safetensors")),
    ],
)
def test_stray_weights_fail(model, written, stray, version):
    as_version(model, version)
    shutil.copy(min(model.glob("*.safetensors")), model / stray)
    assert verify(model).problems == (f"{stray} is no part of this model, and a server would load it; move it away",)


def test_stray_weights_are_not_pushed(hub, model):  # noqa: F811
    shutil.copy(min(model.glob("*.safetensors")), model / "model.safetensors")
    push(model, "org/model")
    assert "model.safetensors" not in hub.repositories["org/model"].files


@pytest.mark.parametrize("chosen", [{"attention": "same"}, {}])
def test_a_source_that_is_represented_exactly_passes(written, tmp_path, out, chosen):
    source = dequantize(written, tmp_path / "plain")
    report = quantize(source, "mxfp4", out, options=Options(set=chosen))
    result = verify(out, source)
    assert result.problems == () and result.relative_mse == pytest.approx(report.relative_mse, rel=1e-3)
    assert (report.relative_mse > 0) == bool(chosen)
    assert "right source" in verify(out, written.parent / "source").problems[0]


def test_the_error_of_tiny_weights_is_measured(tmp_path, out):
    tensors, config = decoder(layers=1)
    source = write(tmp_path / "source", {n: t * 1e-30 if "mlp" in n else t for n, t in tensors.items()}, config)
    quantize(source, "mxfp4", out)
    before, after = load(source), load(dequantize(out, tmp_path / "plain", dtype="float32"))
    errors = [relative_error(after[name], before[name]) for name in before if "mlp" in name]
    assert verify(out, source).relative_mse == pytest.approx(sum(errors) / len(errors), rel=0.02)
