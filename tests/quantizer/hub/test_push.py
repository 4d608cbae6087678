"""Pushing to the Hub."""

from pathlib import Path

import huggingface_hub
import pytest

from quantizer import QuantizeError, push, quantize, verify
from tests.support.checkpoints import contents, refused, succeeds
from tests.support.hub import CUT, FULL, READER, WRITER, Repository

from .requests import STATUSES, both_transports, limited, uploads, weights_of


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
