"""The real Hub client, against a server on the loopback interface."""

import hashlib
import io
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import ModelCard, constants

from quantizer import Options, QuantizeError, plan, push, quantize, verify
from quantizer.layerwise import text
from tests.support.checkpoints import contents, decoder, refused, succeeds, write
from tests.support.hub import CUT, READER, WRITER, Hub, Repository


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    no_waiting = SimpleNamespace(**{**vars(time), "sleep": lambda _: None})
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", "quantizer.checkpoint.hub_calls"):
        monkeypatch.setattr(f"{module}.time", no_waiting)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def hosted(hub, tmp_path):
    """A model with a shard for each of its twelve layers."""
    tensors, config = decoder(layers=12)
    source = quantize(
        write(tmp_path / "whole", tensors, config), "fp8_block", tmp_path / "model", options=Options(shard_size="170kB")
    ).output
    for name in ("nibblewise.json", "README.md"):
        (source / name).unlink()
    hub.repositories["org/model"] = Repository(contents(source))
    return source


def weights_of(folder):
    return {name: data for name, data in contents(folder).items() if name.endswith(".safetensors")}


def downloads(hub):
    return [line for line in hub.requests if line.endswith(".safetensors whole")]


def test_a_dry_run_downloads_no_weights(hub, hosted):
    assert plan(f"{hub.url}/org/model/tree/main", "rfa").output_bytes == plan(hosted, "rfa").output_bytes
    assert not downloads(hub)


def test_streaming_holds_a_few_shards_and_survives_faults(hub, hosted, tmp_path, out):
    held = []
    hub.on_request = lambda _: held.append(len(list(out.glob(".partial/*/downloads/*.safetensors"))))
    hub.faults = {
        "api/models": [429, 503, CUT],
        "00002.*s$": [500, CUT],
        "00003.* whole": [CUT],
        "00005.* whole": [429, 502],
    }
    quantize("org/model", "rfa_rot", out)
    assert weights_of(out) == weights_of(quantize(hosted, "rfa_rot", tmp_path / "local").output)
    assert len(weights_of(hosted)) >= 12 and 0 < max(held) <= 5 and not any(hub.faults.values())
    assert not list((tmp_path / "cache").rglob("*.safetensors")) and not (out / ".partial").exists()
    assert hub.repositories["org/model"].commit in (out / "README.md").read_text()


def test_a_lost_connection_is_continued(hub, hosted, tmp_path, out):
    hub.faults = {"00011.* whole": [503] * 999}
    assert "run the same command again" in refused("--model", "org/model", "--scheme", "rfa", "--output", out)
    assert not (out / "config.json").exists()
    hub.faults, hub.requests = {}, []
    succeeds("--model", "org/model", "--scheme", "rfa", "--output", out)
    assert not any("00002-of" in line for line in downloads(hub))
    assert weights_of(out) == weights_of(quantize(hosted, "rfa", tmp_path / "local").output)


def test_cached_files_are_used_kept_and_enough_offline(hub, hosted, tmp_path, out, monkeypatch):
    snapshot = Path(huggingface_hub.snapshot_download("org/model"))
    hub.requests.clear()
    quantize("org/model", "rfa", out)
    assert not downloads(hub) and weights_of(snapshot) == weights_of(hosted)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(quantize("org/model", "rfa", tmp_path / "offline").output) == contents(out)
    assert "HF_HUB_OFFLINE" in refused("--model", "org/other", "--scheme", "rfa")


def test_each_refusal_has_its_own_message(hub, hosted):
    def message(model, *flags):
        return refused("--model", model, "--scheme", "rfa", "--dry-run", *flags)

    hub.repositories["org/gated"] = Repository(contents(hosted), gated=True)
    assert "is gated" in message("org/gated") and "was not found" in message("org/absent")
    assert "no such revision" in message("org/model", "--revision", "v2")
    assert "MiniMaxAI/MiniMax-M2.7 was not found" in message("minimax-m2.7")
    hub.faults = {"": [429] * 99}
    assert "rate-limiting" in message("org/model")


def test_a_push_survives_faults_shows_the_config_last_and_downloads_again(hub, moe, tmp_path, out):
    hub.faults = {"PUT": [CUT, 500], "batch": [429], "/commit/": [503]}
    result = succeeds(
        "--model", moe, "--scheme", "rfa", "--output", out, "--shard-size", "200kB", "--push", "me/small", "--private"
    )
    repository = hub.repositories["me/small"]
    assert repository.private and not any(hub.faults.values())
    assert ["config.json" in files for files in repository.history] == [False] * (len(repository.history) - 1) + [True]
    again = Path(huggingface_hub.snapshot_download("me/small"))
    assert verify(again, moe).problems == () and contents(again) == contents(out) | {".gitattributes": b""}
    published = b"".join(repository.files.values()) + result.output.encode()
    assert WRITER.encode() not in published and str(tmp_path).encode() not in b"".join(repository.files.values())


def test_a_broken_push_continues_without_uploading_again(hub, moe, out):
    flags = "--model", moe, "--scheme", "rfa", "--output", out, "--push", "me/small"
    hub.on_request = lambda line: hub.faults.setdefault("/commit/", [503] * 99) if line.startswith("PUT") else None
    assert "keeps failing" in refused(*flags) and verify(out).ok
    hub.on_request, hub.faults, hub.requests = lambda _: None, {}, []
    succeeds(*flags)
    assert sum(line.startswith("PUT") for line in hub.requests) == 1  # the wheel
    assert "config.json" in hub.repositories["me/small"].files


@pytest.mark.parametrize(("token", "words"), [("", "needs a token"), (READER, "token's rights")])
def test_write_access_is_checked_before_the_work(hub, moe, out, monkeypatch, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories["me/small"] = Repository()
    assert (
        words in refused("--model", moe, "--scheme", "rfa", "--output", out, "--push", "me/small") and not out.exists()
    )


def test_another_model_is_replaced_only_on_request(hub, hosted, moe, out):
    assert "holds another model" in refused("--model", moe, "--scheme", "rfa", "--output", out, "--push", "org/model")
    quantize(moe, "rfa", out)
    assert "holds another model" in refused("push", out, "org/model")
    assert "is public" in refused("push", out, "org/model", "--private", "--overwrite")
    succeeds("push", out, "org/model", "--overwrite")
    assert hub.repositories["org/model"].files == contents(out)


def test_a_damaged_output_is_not_pushed(hub, moe, out):
    quantize(moe, "rfa", out)
    next(out.glob("kernels/*")).write_bytes(b"")
    with pytest.raises(QuantizeError, match="does not verify"):
        push(out, "me/small")
    assert not hub.requests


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
        "a-img-src-x-b-c",
    )
    prose = "\n".join(line for line in card.text.splitlines() if not line.startswith("    "))
    assert not any(markup in prose for markup in ("<img", "<script", "[b]"))
    assert all(
        words in card.text for words in ("| attention | rfi8 |", "--set attention=rfi8", "pip install", "vllm serve")
    )


def test_wikitext_is_fetched_and_its_hash_checked(hub, monkeypatch):
    with pytest.raises(QuantizeError, match="pass --text"):
        text.fetch_wikitext()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(text.WIKITEXT_MEMBER, "some text")
    hub.repositories[text.WIKITEXT_REPO] = Repository({text.WIKITEXT_ARCHIVE: buffer.getvalue()})
    with pytest.raises(QuantizeError, match="wrong SHA-256"):
        text.fetch_wikitext()
    monkeypatch.setattr(text, "WIKITEXT_SHA256", hashlib.sha256(b"some text").hexdigest())
    assert text.fetch_wikitext() == b"some text"
