"""The real Hub client, against a server on the loopback interface."""

import hashlib
import io
import re
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import ModelCard, constants
from huggingface_hub.utils._xet import abort_xet_session

from quantizer import Options, QuantizeError, plan, push, quantize, verify
from quantizer.execution.worker import Worker
from quantizer.layerwise import text
from tests.support.checkpoints import contents, decoder, refused, succeeds, write
from tests.support.hub import CUT, FULL, READER, WRITER, Hub, Repository, sha256

both_transports = pytest.mark.parametrize("transport", ["xet", "lfs"])


@pytest.fixture
def transport():
    return "xet"


@pytest.fixture
def hub(tmp_path, monkeypatch, transport):
    server = Hub()
    xet = {
        "CACHE": str(tmp_path / "xet"),
        "DATA_DEFAULT_CAS_ENDPOINT": server.url,
        "TELEMETRY_ENABLED": "0",
        "XORB_COMPRESSION_POLICY": "none",
        "CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "CLIENT_RETRY_BASE_DELAY": "1ms",
    }
    for name, value in xet.items():
        monkeypatch.setenv(f"HF_XET_{name}", value)
    abort_xet_session()  # The next one reads these settings.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_DISABLE_XET": transport != "xet",
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    server.waits = []
    no_waiting = SimpleNamespace(**{**vars(time), "sleep": server.waits.append})
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", "quantizer.checkpoint.hub_calls"):
        monkeypatch.setattr(f"{module}.time", no_waiting)
    yield server
    abort_xet_session()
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
    return [line for line in hub.requests if re.search(r"\.safetensors whole$|/v1/data/", line)]


def uploads(hub):
    return [line for line in hub.requests if re.search("^PUT|/v1/xorbs/", line)]


def download_of(hosted, number):
    """The request for a shard's bytes, on either transport."""
    (shard,) = hosted.glob(f"*{number:05}-of-*")
    return f"{shard.name} whole|/v1/data/{sha256(shard.read_bytes())}"


@pytest.fixture
def small(hub, dense):
    hub.repositories["org/small"] = Repository(contents(dense))
    return "--model", "org/small", "--scheme", "fp8_block", "--output", dense.with_name("small")


@pytest.fixture
def made(dense, out):
    return quantize(dense, "fp8_block", out, options=Options(shard_size="170kB")).output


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


@both_transports
def test_a_push_survives_faults_shows_the_config_last_and_downloads_again(hub, moe, tmp_path, out):
    hub.faults = {"PUT|/xorbs/": [CUT, 429, 503, 500], "batch": [429], "/commit/": [503]}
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


@both_transports
def test_a_broken_push_continues_without_uploading_again(hub, moe, out):
    flags = "--model", moe, "--scheme", "rfa", "--output", out, "--push", "me/small"
    hub.on_request = lambda _: hub.faults.setdefault("/commit/", [503] * 99) if uploads(hub) else None
    assert "keeps failing" in refused(*flags) and verify(out).ok
    hub.on_request, hub.faults, hub.requests = lambda _: None, {}, []
    succeeds(*flags)
    assert len(uploads(hub)) == 1  # the wheel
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


STATUSES = {429: "rate-limiting", 503: "keeps failing", 400: "(HTTP 400", 403: "(HTTP 403", 404: "(HTTP 404"}


@pytest.mark.parametrize("route", ["xet-read-token", "/reconstructions/", "/v1/data/"])
def test_a_xet_download_names_each_status_and_continues(hub, small, dense, route):
    for status, words in STATUSES.items():
        if (route, status) != ("xet-read-token", 404):
            hub.faults = {route: [status] * 999}
            assert words in refused(*small)
    hub.faults = {route: [429, 503] * 2}
    succeeds(*small)
    assert not any(hub.faults.values()) and verify(small[-1], dense).ok


@pytest.mark.parametrize("route", ["xet-write-token", "/xorbs/", "/shards"])
def test_a_xet_upload_names_each_status_and_continues(hub, made, route):
    for status, words in STATUSES.items():
        if (route, status) != ("xet-write-token", 404):
            hub.faults = {route: [status] * 999}
            assert words in refused("push", made, "me/small")
    assert "config.json" not in hub.repositories["me/small"].files
    hub.faults = {route: [429, 503] * 3}
    succeeds("push", made, "me/small")
    assert not any(hub.faults.values())
    assert hub.repositories["me/small"].files == contents(made) | {".gitattributes": b""}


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


def limited(seconds, remaining=0, status=429):
    return status, {"error": "slow down"}, {"RateLimit": f'"api";r={remaining};t={seconds}'}


def test_the_ratelimit_header_sets_the_wait(hub, small):
    hub.faults = {"api/models": [limited(240), limited(200, remaining=7, status=503)]}
    assert "trying again in 241 seconds" in succeeds(*small, "--dry-run").stderr and hub.waits == [241, 2]
    hub.faults = {"api/models": [limited(3000)]}
    assert "wait 3001 seconds" in refused(*small) and hub.waits == [241, 2]


def test_the_reply_that_xet_hides_is_heard(hub, made):
    def after_the_checks(fault):
        hub.faults = {}
        hub.on_request = lambda line: "/commit/" in line and hub.faults.setdefault("xet-write-token", [fault] * 99)
        return refused("push", made, "me/small")

    assert "wait 101 seconds" in after_the_checks(limited(100)) and hub.waits == [101] * 3
    assert "storage quota" in after_the_checks((403, {"error": FULL}, {}))


def test_an_error_page_that_is_no_json_is_retried(hub, made):
    page = b"<html>Try later</html>", {"Content_Type": "text/html"}
    # The second validation is the client's own, which parses the reply before it looks at the status.
    hub.faults = {"validate-yaml": [None, (503, *page)], "GET /api/models": [(200, *page)]}
    succeeds("push", made, "me/small")
    assert not any(hub.faults.values())


def test_a_rejected_card_is_found_before_the_work_and_before_the_upload(hub, dense, out):
    (dense / "README.md").write_text("---\nlicense: Mine\n---\n")
    flags = "--model", dense, "--scheme", "fp8_block", "--output", out
    message = refused(*flags, "--push", "me/small")
    assert "rejects the model card" in message and '"license" with value "Mine"' in message and not out.exists()
    succeeds(*flags)
    assert "rejects the model card" in refused("push", out, "me/small")
    card = (out / "README.md").read_text().replace("Mine", "mit") + "caf\xe9"
    (out / "README.md").write_text(card, encoding="latin-1")
    assert "save it as UTF-8" in refused("push", out, "me/small")
    (out / "README.md").write_text(card, encoding="utf-8")
    hub.faults = {"/commit/": [(400, {"error": "YAML metadata verification failed"}, {})]}
    assert "rejects the model card" in refused("push", out, "me/small")
    assert not uploads(hub) and not hub.repositories["me/small"].history
    succeeds("push", out, "me/small")
    assert "README.md" in hub.repositories["me/small"].history[0]


@both_transports
def test_a_full_quota_is_found_before_the_work_and_deletes_nothing(hub, dense, made, tmp_path):
    hub.repositories["me/small"] = Repository({"old.safetensors": b"old"})
    hub.quota = sum(map(len, weights_of(made).values())) - 1
    flags = "--model", dense, "--scheme", "fp8_block", "--shard-size", "170kB", "--output", tmp_path / "new"
    for command in ((*flags, "--push", "me/small"), ("push", made, "me/small")):
        message = refused(*command, "--overwrite")
        assert "storage quota" in message and FULL in message and "token" not in message
    assert not (tmp_path / "new").exists() and not uploads(hub) and not hub.repositories["me/small"].history
    hub.quota += 1
    for _ in range(2):  # What is there already does not count twice.
        succeeds(*flags, "--push", "me/small", "--overwrite")


@pytest.mark.parametrize(
    ("route", "replies", "uploaded"),
    [("xet-write-token", [(403, {"error": FULL}, {})], 0), ("/commit/", [None, (400, {"error": FULL}, {})], 1)],
)
def test_a_quota_that_the_hub_tells_elsewhere_costs_one_shard_at_most(hub, made, route, replies, uploaded):
    hub.faults = {route: list(replies)}
    assert "storage quota" in refused("push", made, "me/small")
    assert len(hub.blobs) == uploaded < len(weights_of(made)) - 1


def test_a_push_never_leaves_out_a_file_or_a_branch_silently(hub, made):
    assert "main branch" in refused("push", made, f"{hub.url}/me/small/tree/v2") and not hub.requests
    hub.repositories["me/small"] = Repository({".gitignore": b"*.safetensors"})
    hub.on_request = lambda _: hub.repositories["me/small"].files.setdefault(".gitignore", b"*.safetensors")
    assert ".gitignore" in refused("push", made, "me/small", "--overwrite")
    assert "config.json" not in hub.repositories["me/small"].files


def test_the_sources_gitignore_hides_nothing(hub, dense, out):
    (dense / ".gitignore").write_text("*.json\n*.safetensors\n")
    succeeds("--model", dense, "--scheme", "fp8_block", "--output", out, "--push", "me/small")
    assert hub.repositories["me/small"].files == contents(out) | {".gitattributes": b""}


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
