"""Every file of a source is used, copied, or skipped for a true reason, and none may cost more than the limits."""

import json
import os
import re
import shutil

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from model_registry import all_families
from quantizer import Options, QuantizeError, plan, quantize, verify
from quantizer.checkpoint import BITS
from tests.support.checkpoints import (
    INDEX,
    config_of,
    contents,
    decoder,
    edit_json,
    in_fp8,
    load,
    refused,
    succeeds,
    weight,
    write,
)

DRY = "--scheme", "mxfp4", "--dry-run"


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_other_modules_and_adapters_are_copied_whole(dense, tmp_path, out):
    write(dense / "2_Dense", {"linear.weight": weight(8, 128)}, {})
    write(dense / "reward", *decoder())  # The model's names and shapes, but other values.
    write(dense / "tied_head", {"lm_head.weight": load(dense)["lm_head.weight"]}, {})
    save_file({"base_model.model.q_proj.lora_A.weight": weight(4, 128)}, dense / "adapter_model.safetensors")
    add(dense, "adapter_config.json", "modules.json", "3_Dense/pytorch_model.bin", "sparse_linear.pt", "model_head.pkl")
    add(dense, "campplus.onnx", "voices/a.npz", "original/figure.png")
    others = {name: data for name, data in contents(dense).items() if name not in ("model.safetensors", "config.json")}
    report = quantize(dense, "mxfp4", out)
    assert not report.skipped_files and others.items() <= contents(out).items() and verify(out, dense).ok
    assert "2_Dense/model.safetensors" in " ".join(report.notes)
    assert "2_Dense/model.safetensors" in succeeds("dequantize", out, "--output", tmp_path / "plain").stderr
    assert others.items() <= contents(tmp_path / "plain").items()


def test_files_that_belong_together_go_together(dense):
    write(dense / "fp32", {name: t.float() for name, t in load(dense).items()}, {}, shards=2)
    shutil.copy(dense / "model.safetensors", dense / "backup.safetensors")
    copies = ["backup.safetensors", *(f"fp32/{path.name}" for path in (dense / "fp32").iterdir())]
    exports = ["consolidated.safetensors", "params.json", "original/consolidated.00.pth", "original/params.json"]
    exports += ["openvino/openvino_model.bin", "openvino/openvino_model.xml", "model.onnx", "model.onnx.data"]
    exports += ["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "Q4/model-Q4.gguf"]
    training = ["optimizer.pt", "checkpoint-5/model.safetensors", "checkpoint-5/config.json"]
    add(dense, *exports, *training, "._model.safetensors")
    assert plan(dense, "mxfp4").skipped_files == {
        **dict.fromkeys(copies, "another copy of the weights"),
        **dict.fromkeys(exports, "the model in another format"),
        **dict.fromkeys(training, "training state"),
        "._model.safetensors": "macOS metadata",
    }


def test_another_version_beside_the_model_is_not_called_a_copy(dense):
    tensors = in_fp8(*decoder())[0]
    tensors |= {name.replace("weight_scale_inv", "input_scale"): torch.ones(1) for name in tensors if "scale" in name}
    save_file(tensors, dense / "model.fp8.safetensors")
    save_file(decoder()[0], dense / "ema.safetensors")
    report = plan(dense, "mxfp4")
    assert set(report.skipped_files.values()) == {"other values for the model's tensors"}
    assert report.tensors.keys() == decoder()[0].keys()
    assert all(word in " ".join(report.notes) for word in ("ema.safetensors", "input_scale"))


def test_a_broken_link_is_found_before_the_work(dense):
    os.symlink("nowhere", dense / "tokenizer.json")
    assert "broken link" in refused("--model", dense, *DRY)


def test_transformers_finds_the_weights_though_the_source_named_their_file(dense, tmp_path, out):
    from transformers import AutoModelForCausalLM

    edit_json(dense / "config.json", lambda config: config.update(transformers_weights="model.safetensors"))
    assert "transformers_weights" in succeeds("dequantize", dense, "--output", out).stderr
    assert torch.equal(AutoModelForCausalLM.from_pretrained(out).lm_head.weight, load(dense)["lm_head.weight"])


@pytest.mark.parametrize(("shards", "leftover"), [(1, False), (1, True), (2, False)])
def test_a_stale_index_beside_complete_weights_is_ignored(tmp_path, out, shards, leftover):
    model = decoder(layers=1)
    old, new = write(tmp_path / "old", *model, shards=3), write(tmp_path / "new", *model, shards=shards)
    for name in [INDEX, *["model-00001-of-00003.safetensors"] * leftover]:
        shutil.copy(old / name, new)
    assert "is stale" in " ".join(quantize(new, "mxfp4", out).notes) and verify(out, old).ok


def test_an_index_is_not_stale_if_the_weights_are_incomplete(moe):
    first = moe / "model-00001-of-00003.safetensors"
    first.rename(moe / "model.safetensors")
    assert f"{first.name} is missing" in refused("--model", moe, *DRY)


def safetensors_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_every_dtype_of_the_library_is_carried_over(dense, tmp_path, out):
    safetensors_file(tmp_path / "bad", {"a": {"dtype": "?"}})
    with pytest.raises(safetensors.SafetensorError) as error:
        safetensors.deserialize((tmp_path / "bad").read_bytes())
    known, header, end = re.findall(r"`(\w+)`", str(error.value)), {}, 0
    assert {"C64", "F4", "F8_E5M2FNUZ"} < set(known)
    for dtype in known:
        header[f"extra.{dtype}"] = {"dtype": dtype, "shape": [2, 4], "data_offsets": [end, end := end + BITS[dtype]]}
    safetensors_file(dense / "extra.safetensors", header, bytes(n % 251 for n in range(end)))
    quantize(dense, "mxfp4", out)
    succeeds("dequantize", out, "--output", tmp_path / "plain")
    expected = dict(safetensors.deserialize((dense / "extra.safetensors").read_bytes()))
    for folder in (out, tmp_path / "plain"):
        found = dict(safetensors.deserialize(next(folder.glob("*.safetensors")).read_bytes()))
        assert {name: found[name] for name in expected} == expected
    assert verify(out, dense).ok


def test_e5m2fnuz_weights_are_decoded_and_f4_ones_refused(tmp_path, out):
    (tensors, config), name = decoder(layers=1), "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: (codes := tensors[name].to(torch.float8_e5m2fnuz)), f"{name}_scale": torch.tensor([2.0])}
    succeeds("dequantize", write(tmp_path / "fp8", tensors, config), "--output", out)
    assert torch.equal(load_file(next(out.glob("*.safetensors")))[name].float(), 2 * codes.float())
    tensors[name] = codes.view(torch.float4_e2m1fn_x2)
    assert "is F4, which cannot be decoded" in refused("--model", write(tmp_path / "f4", tensors, config), *DRY)


@pytest.mark.parametrize("depth", [64, 65, 600, 5000])
def test_a_config_may_be_nested_as_deep_as_the_limit(dense, depth):
    nested = "[" * (depth - 1) + "1" + "]" * (depth - 1)
    (dense / "config.json").write_text(json.dumps(config_of(dense))[:-1] + f', "deep": {nested}}}')
    if depth == 64:
        succeeds("--model", dense, *DRY)
    else:
        assert "the limit is 64" in refused("--model", dense, *DRY)


def test_a_costly_header_is_refused_unparsed(dense, monkeypatch):
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda data, **how: loads(data, **how) if len(data) < 1e6 else pytest.fail())
    safetensors_file(dense / "model.safetensors", b'{"a":[' + b"{}," * 1_600_000 + b"{}]}")
    assert "limit of 3,000,000 JSON values" in refused("--model", dense, *DRY)
    (dense / "model.safetensors").write_bytes((90_000_000).to_bytes(8, "little"))
    os.truncate(dense / "model.safetensors", 90_000_008)
    assert "limit of 64,000,000 bytes" in refused("--model", dense, *DRY)


@pytest.mark.parametrize(
    ("data", "size", "words"),
    [
        (b"a = " + b"[" * 5000 + b"]" * 5000, 0, "more than 64 deep"),
        (b"a = " + b"{a = " * 100 + b"1" + b"}" * 100, 0, "more than 64 deep"),
        (b"a." * 5000 + b"a = 1", 0, "limit of 256 dots"),
        (b"", 3 << 30, "limit of 1 MiB"),
        (b"extends = []", 0, "no family '[]'"),
        ('title = "a"'.encode("utf-16"), 0, "save it as UTF-8"),
        ('title = "a"'.encode("utf-16-le"), 0, "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_or_unreadable_family_file_is_refused(dense, tmp_path, data, size, words):
    (family := tmp_path / "family.toml").write_bytes(data)
    os.truncate(family, size or len(data))
    with pytest.raises(QuantizeError, match=re.escape(words)):
        plan(dense, "mxfp4", options=Options(family=family))


def test_a_broken_family_plug_in_leaves_the_others_working(dense, tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    entries = "a = absent:PATH\nb = my_families\nc = my_families:GONE\nd = my_families:GOOD\n"
    (info / "entry_points.txt").write_text(f"[nibblewise.families]\n{entries}")
    (good := tmp_path / "good.toml").write_text('extends = "llama"\nmodel_types = ["mine"]')
    (tmp_path / "my_families.py").write_text(f"GONE, GOOD = 'gone.toml', {str(good)!r}")
    monkeypatch.syspath_prepend(tmp_path)
    edit_json(dense / "config.json", lambda config: config.update(model_type="mine"))
    all_families.cache_clear()
    try:
        with pytest.warns(UserWarning, match="family plug-in .* is ignored") as caught:
            assert plan(dense, "mxfp4").family == "good"
    finally:
        all_families.cache_clear()
    assert len(caught) == 3
