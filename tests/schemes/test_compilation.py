"""Every kernel compiles for each card. That shows neither results nor speed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import quantizer
import schemes
from schemes.kernels.architectures import ARCHITECTURES
from tests.support import sampled


@pytest.mark.slow
@pytest.mark.parametrize("target", sampled(list(ARCHITECTURES), "gfx1201"))
def test_every_kernel_compiles(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.schemes.compile_for", target]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    sources = [path.read_text() for package in (quantizer, schemes) for path in Path(package.__path__[0]).rglob("*.py")]
    kernels = {name for source in sources for name in re.findall(r"@triton.jit.*\ndef (\w+_kernel)\(", source)}
    assert set(json.loads(done.stdout)) == kernels
