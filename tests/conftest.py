import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC gives no log for a kernel from the cache.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def dense(tmp_path):
    from tests.support.checkpoints import decoder, write

    return write(tmp_path / "dense", *decoder())


@pytest.fixture
def moe(tmp_path):
    """MiniMax-M2's names, in block FP8, over three shards."""
    from tests.support.checkpoints import decoder, in_fp8, write

    return write(tmp_path / "moe", *in_fp8(*decoder(experts=4)), shards=3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def toy_codec(monkeypatch):
    """Installs a package that has a codec of its own."""
    from schemes import all_schemes

    site = str(Path(__file__).parent / "support" / "toy")
    monkeypatch.syspath_prepend(site)
    all_schemes.cache_clear()
    yield site
    all_schemes.cache_clear()


@pytest.fixture
def triton_only(monkeypatch):
    """On Hopper too."""
    monkeypatch.setattr("schemes.kernels.hopper.launchers.is_available", lambda device: False)
