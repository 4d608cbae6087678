"""Reading from the Hub."""

import hashlib
import io
import re
import time
import zipfile
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from quantizer import Options, QuantizeError, plan, quantize, verify
from quantizer.execution.worker import Worker
from quantizer.layerwise import text
from tests.support.checkpoints import contents, refused, succeeds
from tests.support.hub import CUT, Repository

from .requests import STATUSES, both_transports, download_of, downloads, limited, weights_of


def test_a_dry_run_downloads_no_weights(hub, hosted):
    assert plan(f"{hub.url}/org/model/tree/main", "rfa").output_bytes == plan(hosted, "rfa").output_bytes
    assert not downloads(hub)


@both_transports
def test_streaming_holds_a_few_shards_and_survives_faults(hub, hosted, tmp_path, out):
    held = []
    hub.on_request = lambda _: held.append(len(list(out.glob(".partial/*/downloads/*.safetensors"))))
    hub.faults = {
        "api/models": [429, 503, CUT],
        "00002.*s$": [500, CUT],
        download_of(hosted, 3): [CUT] * 3,
        download_of(hosted, 5): [429, 503, 429, 502],
    }
    quantize("org/model", "rfa_rot", out)
    assert weights_of(out) == weights_of(quantize(hosted, "rfa_rot", tmp_path / "local").output)
    assert len(weights_of(hosted)) >= 12 and 0 < max(held) <= 5
    assert not any(hub.faults.values()), hub.faults
    assert not list((tmp_path / "cache").rglob("*.safetensors")) and not (out / ".partial").exists()
    assert hub.repositories["org/model"].commit in (out / "README.md").read_text()


def test_slow_workers_do_not_pile_up_shards(hub, hosted, out, monkeypatch):
    held, run = [], Worker.run

    def slowly(worker, batch):
        time.sleep(0.3)
        held.append(len(list(out.glob(".partial/*/downloads/*.safetensors"))))
        return run(worker, batch)

    monkeypatch.setattr(Worker, "run", slowly)
    quantize("org/model", "fp8_block", out, options=Options(threads=8))
    assert max(held) <= 4


def test_a_lost_connection_is_continued(hub, hosted, tmp_path, out):
    hub.faults = {download_of(hosted, 11): [503] * 999}
    assert "run the same command again" in refused("--model", "org/model", "--scheme", "rfa", "--output", out)
    assert not (out / "config.json").exists()
    (killed := next(out.glob(".partial/*/downloads")) / "of a killed run.incomplete").touch()
    hub.faults, hub.requests, left = {}, [], []
    hub.on_request = lambda line: left.append(killed.exists() and "/v1/data/" in line)
    succeeds("--model", "org/model", "--scheme", "rfa", "--output", out)
    assert downloads(hub) and not any(re.search(download_of(hosted, 2), line) for line in downloads(hub))
    assert not any(left)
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


@pytest.mark.parametrize("route", ["xet-read-token", "/reconstructions/", "/v1/data/"])
def test_a_xet_download_names_each_status_and_continues(hub, small, dense, route):
    for status, words in STATUSES.items():
        if (route, status) != ("xet-read-token", 404):
            hub.faults = {route: [status] * 999}
            assert words in refused(*small)
    hub.faults = {route: [429, 503] * 2}
    succeeds(*small)
    assert not any(hub.faults.values()) and verify(small[-1], dense).ok


def test_a_xet_download_that_is_cut_off_is_a_connection_fault(hub, small):
    hub.faults = {"/v1/data/": [CUT] * 999}
    assert "check the connection" in refused(*small)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_xet_is_not_blamed_on_the_hub(hub, small, monkeypatch):
    real = huggingface_hub.file_download.xet_get
    monkeypatch.setattr(
        huggingface_hub.file_download, "xet_get", lambda **given: real(**given | {"incomplete_path": Path("/dev/full")})
    )
    assert "No space left on device; free some space" in refused(*small) and not hub.waits


def test_the_ratelimit_header_sets_the_wait(hub, small):
    hub.faults = {"api/models": [limited(240), limited(200, remaining=7, status=503)]}
    assert "trying again in 241 seconds" in succeeds(*small, "--dry-run").stderr and hub.waits == [241, 2]
    hub.faults = {"api/models": [limited(3000)]}
    assert "wait 3001 seconds" in refused(*small) and hub.waits == [241, 2]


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
