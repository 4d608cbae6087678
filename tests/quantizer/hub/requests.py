"""What the tests ask of the server, and read from its log."""

import re

import pytest

from tests.support.checkpoints import contents
from tests.support.hub import sha256

both_transports = pytest.mark.parametrize("transport", ["xet", "lfs"])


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


STATUSES = {429: "rate-limiting", 503: "keeps failing", 400: "(HTTP 400", 403: "(HTTP 403", 404: "(HTTP 404"}


def limited(seconds, remaining=0, status=429):
    return status, {"error": "slow down"}, {"RateLimit": f'"api";r={remaining};t={seconds}'}
