"""Real vLLM in an environment of its own, which has nibblewise only from the wheel inside an output.

On a GPU, set NIBBLEWISE_VLLM_PYTHON to a Python that has vLLM and nibblewise, and any further engine arguments,
as JSON, in NIBBLEWISE_VLLM_ARGUMENTS.
"""

import itertools
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from quantizer import dequantize
from tests.support.models import in_transformers

ON_GPU = torch.cuda.is_available()
PROMPT = 100 if ON_GPU else 48  # On a GPU, long enough for the kernel for many rows.
INSIDE = Path(__file__).with_name("inside")
PYTHON = Path(os.environ.get("NIBBLEWISE_VLLM_PYTHON") or Path(__file__).parents[2] / ".venv-vllm/bin/python")
VERSION = next((path.name[5:9] for path in PYTHON.parents[1].glob("lib/*/site-packages/vllm-*.dist-info")), "")
# No usage reports, and nothing beyond the loopback interface.
PRIVATE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
}
ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
ENGINE = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"custom_ops": ["none"]},
    **json.loads(os.environ.get("NIBBLEWISE_VLLM_ARGUMENTS", "{}")),
}


def environment(folder):
    inherited = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE")}
    paths = os.pathsep.join(filter(None, [str(INSIDE), os.environ.get("PYTHONPATH") if ON_GPU else None]))
    # From 0.34 on, vLLM's CPU runner has Triton kernels of its own.
    if not ON_GPU and VERSION >= "0.34":
        inherited |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    own = {"PYTHONPATH": paths, "VLLM_CACHE_ROOT": str(PYTHON.parents[1] / "cache" if not ON_GPU else folder)}
    return inherited | PRIVATE | ({} if ON_GPU else ON_CPU) | own | {"VLLM_CONFIG_ROOT": str(folder)}


class Vllm:
    def __init__(self, folder, **variables):
        self._folder, self._numbers = folder, itertools.count()
        self._process = subprocess.Popen(
            [PYTHON, INSIDE / "cases.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=environment(folder) | variables,
        )

    def ask(self, task, model, variables=None, **engine):
        stem = self._folder / str(next(self._numbers))
        ids = torch.randint(3, 200, (PROMPT,), generator=torch.Generator().manual_seed(0)).tolist()
        case = {
            "task": task,
            "ids": ids,
            "environment": variables or {},
            "engine": {"model": str(model), **ENGINE, **engine},
        }
        print(json.dumps(case | {"log": f"{stem}.log", "result": f"{stem}.json"}), file=self._process.stdin, flush=True)
        assert any(line == "answered\n" for line in self._process.stdout), "vLLM did not start"
        print(stem.with_suffix(".log").read_text()[-7000:])
        return json.loads(stem.with_suffix(".json").read_text())

    def gaps(self, model, variables=None, reference=None, **engine):
        """Between vLLM's log-probabilities, of a prompt and of what it generates, and those of transformers."""
        self.last = self.ask("log_probabilities", model, variables, **engine)
        assert "error" not in self.last, self.last["error"]
        plain = self._folder / f"plain{next(self._numbers)}"
        reference = reference or in_transformers(dequantize(model, plain, dtype="float32"))
        ids = torch.tensor(self.last["ids"])
        with torch.no_grad():
            expected = reference(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        gaps = (torch.tensor(self.last["values"]) - expected).abs()
        print(f"GAP largest {gaps.max():.1e}, mean {gaps.mean():.1e}")
        return gaps

    def close(self):
        self._process.stdin.close()
        self._process.wait()


@contextmanager
def serving(model):
    """`vllm serve`, with no flag that concerns quantization. Gives its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value).strip(chr(34))}")
        for key, value in ENGINE.items()
    ]
    command = [PYTHON.with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}", *flags]
    server = subprocess.Popen(command, env=environment(model.parent), cwd=model.parent, start_new_session=True)
    try:
        for _ in range(600):
            assert server.poll() is None, "vLLM stopped"
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
