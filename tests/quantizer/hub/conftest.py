"""The real Hub client, against a server on the loopback interface."""

import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet import abort_xet_session

from quantizer import Options, quantize
from tests.support.checkpoints import contents, decoder, write
from tests.support.hub import WRITER, Hub, Repository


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


@pytest.fixture
def small(hub, dense):
    hub.repositories["org/small"] = Repository(contents(dense))
    return "--model", "org/small", "--scheme", "fp8_block", "--output", dense.with_name("small")


@pytest.fixture
def made(dense, out):
    return quantize(dense, "fp8_block", out, options=Options(shard_size="170kB")).output
