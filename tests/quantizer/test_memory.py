"""Amax memory of whole commands, each in a process of its own. `pytest -s` shows the figures."""

import re
import subprocess
import sys
import time

import pytest

from tests.support.models import tiny, with_tokenizer
from tests.support.tables import full_size

pytestmark = pytest.mark.slow
MIB = 2**20
# A child's `ru_maxrss` starts from its parent's, so the child reports its own.
REPORTING = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from quantizer.cli import main
main()
"""


def peak(*arguments):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", REPORTING, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    size = int(re.search(r"VmHWM:\s+(\d+) kB", done.stderr)[1]) * 1024
    print(f"\n{time.perf_counter() - start:.1f} s, {size / MIB:.0f} MiB")
    return size


@pytest.mark.sweep
def test_perplexity_takes_no_more_at_ten_times_the_layers(tmp_path):
    (text := tmp_path / "text").write_text("Sphinx of black quartz, judge my vow. " * 8)
    peaks = []
    for layers in (2, 20):  # of 33 MiB each, in float32
        model = tiny(
            tmp_path / str(layers),
            "Qwen3ForCausalLM",
            num_hidden_layers=layers,
            hidden_size=1024,
            intermediate_size=2304,
        )
        peaks.append(
            peak("perplexity", "--model", with_tokenizer(model), "--text", text, "--context", 64, "--device", "cpu")
        )
    assert peaks[1] < peaks[0] + 66 * MIB


@pytest.mark.parametrize(
    ("name", "scheme"), [("MiniMax-M2.7", "mxfp4_16"), pytest.param("Kimi-K3", "mxfp4", marks=pytest.mark.sweep)]
)
def test_planning_a_huge_model(tmp_path, name, scheme):
    assert peak("--model", full_size(tmp_path, name), "--scheme", scheme, "--dry-run", "--json") < 2048 * MIB
