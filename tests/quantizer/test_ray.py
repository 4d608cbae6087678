"""A real Ray cluster of two nodes, on the loopback interface."""

import itertools
import time

import pytest

from quantizer import Options, quantize
from quantizer.execution import ray_executor
from tests.support.checkpoints import contents, succeeds
from tests.support.models import tiny, with_tokenizer

pytestmark = pytest.mark.slow
# No usage reports, and no looking for an outside address.
PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}


@pytest.fixture
def nodes(monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was told to stay on loopback"
    # The head's API server asks cloud metadata services who it is, even with usage reports off.
    monkeypatch.setattr(node.Node, "start_api_server", lambda head, **_: setattr(head, "_webui_url", ""))
    each = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    started = Cluster(initialize_head=True, head_node_args=each | {"include_dashboard": False})
    yield started, started.add_node(**each)
    started.shutdown()


def test_the_bytes_are_the_same_when_a_node_is_killed_midway(nodes, moe, tmp_path, out, monkeypatch):
    (started, second), calls, run, writers = nodes, itertools.count(), ray_executor.RayExecutor.run, []
    expected = contents(
        quantize(moe, "rfa_s", tmp_path / "expected", options=Options(shard_size="50kB", device="cpu")).output
    )

    def fatal(executor, batch):
        outcomes = run(executor, batch)
        writers.append(executor)
        if second.node_id[:8] in executor.name and next(calls) == 0:
            started.remove_node(second, allow_graceful=False)
            for _ in range(600):  # Its worker outlives it by a moment, and this batch is never reported.
                run(executor, batch)
                time.sleep(0.1)
        return outcomes

    monkeypatch.setattr(ray_executor.RayExecutor, "run", fatal)
    result = succeeds(
        "--model", moe, "--scheme", "rfa_s", "--shard-size", "50kB", "--output", out, "--ray", started.address
    )
    assert "died; its work is being redone" in result.stderr and len(set(writers)) == 2
    assert contents(out) == expected


def test_a_calibrated_run_encodes_on_the_nodes(nodes, tmp_path, out, monkeypatch):
    source, text = with_tokenizer(tiny(tmp_path / "source", "Qwen3MoeForCausalLM")), tmp_path / "text"
    text.write_text("The quick brown fox jumps over the lazy dog, and runs far away. " * 10)
    flags = "--model", source, "--scheme", "rfa_s", "--calibrate-text", text, "--device", "cpu", "--output"
    succeeds(*flags, tmp_path / "expected")
    monkeypatch.setattr("quantizer.execution.encoding.encode", None)  # So nothing is encoded in this process.
    succeeds(*flags, out, "--ray", nodes[0].address)
    assert contents(out) == contents(tmp_path / "expected")
