"""Real vLLM on a GPU, with Qwen3-8B's shapes and random weights. docs/performance.md has the method.

python -m scripts.bench_vllm decode|speed|memory [--engine JSON]
"""

import json
import math
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from quantizer import Options
from quantizer.pipeline.job import open_job, plan_job
from quantizer.planning.plan import Plan
from schemes import Scheme
from schemes.encoding import Statistics, encode
from schemes.nn import Bank, Rows

from .generated import write_sparse_qwen

PROMPT, LONG_PROMPT, STEPS, BATCHES = 128, 8192, 128, (1, 16)
FIRST_REQUESTS = (1, 5), (1, 40), (1, PROMPT), (3, 100), (1, 700), (16, PROMPT), (1, LONG_PROMPT)  # batch, length
SLAB, SPREAD = 128, 0.02  # the rows whose scales repeat down a matrix; the weights' standard deviation
HEADS, INT8 = {"tcq3": "rfi6"}, "+int8"
ENGINE = {
    "max_model_len": LONG_PROMPT + 16,
    "max_num_batched_tokens": LONG_PROMPT,
    "max_num_seqs": max(BATCHES),
    "enable_prefix_caching": False,
    "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
    "kv_cache_memory_bytes": 1400 << 20,
    "gpu_memory_utilization": 0.05,  # With the cache's size given, this is only what must be free at the start.
}
# No usage reports, and nothing beyond the loopback interface.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
engine_option = click.option("--engine", default="{}", help="Further arguments for vllm.LLM, as JSON.")


def _configured(folder: Path, source: Path, scheme: str | None, options: Options) -> Plan:
    plan = plan_job(open_job(source, scheme, options), None)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(plan.config))
    return plan


def _engine(model: Path, extra: str, **settings: Any) -> Any:
    from vllm import LLM

    for key, value in json.loads(extra).items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return LLM(str(model), load_format="dummy", skip_tokenizer_init=True, **settings)


class _LastGraph:
    """Times the graph that vLLM replayed last: a step's layers, without the head, sampling or any work of the host."""

    def __init__(self) -> None:
        self._replay = replay = torch.cuda.CUDAGraph.replay

        def remembered(graph: torch.cuda.CUDAGraph) -> None:
            self._graph = graph
            replay(graph)

        torch.cuda.CUDAGraph.replay = remembered  # type: ignore[method-assign, assignment]

    def milliseconds(self, replays: int = 50) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(replays):
            self._replay(self._graph)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / replays


@cache
def _encoded(scheme: Scheme, columns: int, device: torch.device) -> dict[str, torch.Tensor]:
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(torch.float32):
        return encode(scheme, torch.randn(SLAB, columns, device=device) * SPREAD, Statistics()).tensors


def _with_random_weights(model: Path, extra: str, **settings: Any) -> Any:
    """A GPU is faster on equal values. The dummy loader leaves our banks full of ones, and the norms near zero."""
    repack = Bank.repack

    def filled_first(bank: Bank, *arguments: Any, **named: Any) -> None:
        assert bank.scheme
        rows, columns = bank.shape
        runs = [Rows(0, first, SLAB) for first in range(0, rows, SLAB)]
        for suffix, tensor in _encoded(bank.scheme, columns, bank.device).items():
            bank.load(0, suffix, tensor, (SLAB, columns), runs)
        bank.staged[bank.scheme.codes_suffix].view(torch.uint8).random_(256)
        repack(bank, *arguments, **named)

    Bank.repack = filled_first  # type: ignore[method-assign, assignment]
    engine = _engine(model, extra, **settings)
    for module in engine.llm_engine.model_executor.driver_worker.worker.get_model().modules():
        if (weight := getattr(module, "weight", None)) is not None:
            weight.data.normal_(0 if weight.ndim > 1 else 1, SPREAD)
    return engine


class _Timer:
    """One engine, in a process of its own."""

    def __init__(self, model: Path, extra: str, settings: dict[str, Any]) -> None:
        self._engine, self._graph = _with_random_weights(model, extra, **ENGINE | settings), _LastGraph()
        torch.cuda.empty_cache()

    def _generate(self, batch: int, length: int, tokens: int, **more: Any) -> Any:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": list(range(5 + n, 5 + n + length))} for n in range(batch)]
        asked = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more)
        return self._engine.generate(prompts, asked, use_tqdm=False)

    def request(self, batch: int, length: int, tokens: int) -> float:
        start = time.perf_counter()
        self._generate(batch, length, tokens)
        return (time.perf_counter() - start) * 1e3

    def step(self, batch: int) -> tuple[float, float]:
        short = self.request(batch, PROMPT, 8)
        return (self.request(batch, PROMPT, STEPS + 8) - short) / STEPS, self._graph.milliseconds()

    def first_requests(self) -> str:
        from triton import knobs

        compiled: Counter[str] = Counter()
        knobs.runtime.jit_post_compile_hook = lambda fn, **_: compiled.update([fn.name])
        times = {shape: [self.request(*shape, 4) for _ in range(2)] for shape in FIRST_REQUESTS}
        (batch, length), (first, warm) = max(times.items(), key=lambda item: item[1][0] - item[1][1])
        kernels = ", ".join(f"{count} of {name}" for name, count in compiled.items()) or "nothing"
        if not math.isfinite(self._generate(1, PROMPT, 2, logprobs=0)[0].outputs[0].cumulative_logprob):
            raise ArithmeticError("the logits are not finite, so the timings would be too good")
        return f"{first:.0f} ms, then {warm:.0f} ms ({batch} x {length} tokens); Triton compiled {kernels}"


def _answer(pipe: Connection, *arguments: Any) -> None:
    timer = _Timer(*arguments)
    pipe.send(None)
    while True:
        method, *values = pipe.recv()
        pipe.send(getattr(timer, method)(*values))


@contextmanager
def _started(names: Iterable[str], extra: str) -> Iterator[dict[str, Connection]]:
    """All start at once. If one fails, the others are still timed."""
    context, pipes = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as work:
        source = write_sparse_qwen(Path(work, "bfloat16"))
        try:
            for name in names:
                if not (model := Path(work, scheme := name.removesuffix(INT8))).exists():
                    head = {"head": HEADS[scheme]} if scheme in HEADS else {}
                    _configured(model, source, scheme, Options(set={"attention": "same"} | head))
                settings = {"additional_config": {"nibblewise_activations": "int8"}} if name != scheme else {}
                pipes[name], theirs = context.Pipe()
                context.Process(target=_answer, args=(theirs, model, extra, settings)).start()
                theirs.close()
            running, start = dict(pipes), time.perf_counter()
            for name in pipes:
                _received(running, name)
            click.echo(f"{len(running)} engines started in {time.perf_counter() - start:.0f} s")
            for name in list(running):
                running[name].send(("first_requests",))
                click.echo(f"first request with the longest delay, {name}: {_received(running, name) or 'failed'}")
            yield running
        finally:
            for child in context.active_children():
                child.kill()
    if failed := pipes.keys() - running.keys():
        raise click.ClickException(f"{', '.join(sorted(failed))} failed; the tracebacks are above")


def _received(pipes: dict[str, Connection], name: str) -> Any:
    try:
        return pipes[name].recv()
    except EOFError:
        del pipes[name]


def _in_turns(pipes: dict[str, Connection], *question: Any) -> dict[str, Any]:
    """Each engine's median of five."""
    times: dict[str, list[Any]] = {name: [] for name in pipes}
    for name, pipe in list(pipes.items()) * 5:
        pipe.send(question)
        times[name].append(pipe.recv())
    return {name: np.median(own, axis=0) for name, own in times.items()}


def _cells(ms: dict[str, float]) -> str:
    return ", ".join(f"{name} {own:.2f} ms ({ms.get('bfloat16', math.nan) / own:.2f}x)" for name, own in ms.items())


def _print_steps(pipes: dict[str, Connection]) -> None:
    for batch in BATCHES:
        times = _in_turns(pipes, "step", batch)
        for column, part in enumerate(("a step", "its graph alone")):
            ms = {name: own[column] for name, own in times.items()}
            rotation = f"; rotation adds {ms['rfa_rot'] / ms['rfa'] - 1:.1%}" if {"rfa", "rfa_rot"} <= ms.keys() else ""
            click.echo(f"batch {batch}, {part}: {_cells(ms)}{rotation}")


@click.group(help=__doc__)
def main() -> None:
    os.environ.update(PRIVATE)


@main.command()
@engine_option
def decode(engine: str) -> None:
    """The time of a decoding step, with every layer matrix quantized. The engines take turns."""
    with _started(("bfloat16", "rfa", "rfa_rot"), engine) as pipes:
        _print_steps(pipes)


@main.command()
@engine_option
@click.option("--scheme", "schemes", multiple=True, default=("rfa_rot", "tcq3"), show_default=True)
def speed(engine: str, schemes: tuple[str, ...]) -> None:
    """Reading a long prompt, with and without int8 activations, and a decoding step. tcq3 has an rfi6 head."""
    with _started(["bfloat16", *(scheme + path for scheme in schemes for path in ("", INT8))], engine) as pipes:
        click.echo(f"prompt of {LONG_PROMPT} tokens: {_cells(_in_turns(pipes, 'request', 1, LONG_PROMPT, 1))}")
        _print_steps({name: pipe for name, pipe in pipes.items() if not name.endswith(INT8)})


@main.command()
@engine_option
def memory(engine: str) -> None:
    """What --fit predicts for one 16 GiB card at 32,768 tokens, beside what vLLM takes."""
    context, gibibyte = 32768, 2**30
    with tempfile.TemporaryDirectory() as work:
        model, options = Path(work, "model"), Options(fit="1x16GB", context=context)
        predicted = _configured(model, write_sparse_qwen(Path(work, "source")), None, options).fit.memory_per_card
        server = _engine(
            model,
            engine,
            max_model_len=context,
            gpu_memory_utilization=0.5,
            max_num_batched_tokens=2048,  # With the next, vLLM's defaults on a card of that size.
            max_num_seqs=256,
        )
    worker = server.llm_engine.model_executor.driver_worker.worker
    cache, config = worker.available_kv_cache_memory_bytes, server.llm_engine.vllm_config.cache_config
    real = {
        "weights": worker.model_runner.model_memory_usage,
        "kv_cache": cache * context / (config.num_gpu_blocks * config.block_size),
    }
    real["overhead"] = worker.requested_memory - cache - real["weights"]
    for part, found in {**real, "total": sum(real.values())}.items():
        expected = predicted.get(part) or sum(predicted[name] for name in real)
        sizes = f"predicted {expected / gibibyte:.2f} GiB, vLLM {found / gibibyte:.2f} GiB"
        click.echo(f"{part}: {sizes} ({expected / found - 1:+.1%})")


if __name__ == "__main__":
    main()
