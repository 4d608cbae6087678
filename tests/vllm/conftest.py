import subprocess

import pytest

from quantizer import quantize
from tests.support.checkpoints import decoder, write

from .harness import ON_GPU, PYTHON, Vllm


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    assert PYTHON.exists(), "scripts/test.sh builds the environment for vLLM"
    folder = tmp_path_factory.mktemp("vllm")
    if not ON_GPU:
        output = quantize(write(folder / "source", *decoder()), "rfa", folder / "output").output
        (wheel,) = output.glob("kernels/*.whl")
        install = [PYTHON, "-m", "pip", "install", "--quiet", wheel]
        subprocess.run([*install, "--force-reinstall", "--no-deps"], check=True)
        subprocess.run([*install, "--no-index"], check=True)  # All that it needs is in a vLLM environment already.
    server = Vllm(folder)
    yield server
    server.close()
