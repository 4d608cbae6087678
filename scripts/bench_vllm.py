"""Real vLLM on a GPU, with Qwen3-8B's shapes and dummy weights. docs/performance.md has the method.

python -m scripts.bench_vllm decode|memory [--engine JSON]
"""

import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import torch

from quantizer import Options
from quantizer.pipeline.job import open_job, plan_job
from quantizer.planning.plan import Plan

from .generated import write_sparse_qwen

PROMPT, STEPS, BATCHES = 128, 128, (1, 16)
# No usage reports, and nothing beyond the loopback interface.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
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

    return LLM(str(model), load_format="dummy", skip_tokenizer_init=True, **settings | json.loads(extra))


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


def _decoder(model: Path, extra: str, pipe: Connection) -> None:
    from vllm import SamplingParams

    size = {"max_model_len": 2048, "max_num_batched_tokens": 2048, "max_num_seqs": 16}
    engine = _engine(model, extra, **size, kv_cache_memory_bytes=2 << 30, gpu_memory_utilization=0.25)

    def seconds(batch: int, tokens: int) -> float:
        prompts = [{"prompt_token_ids": list(range(5 + n, 5 + n + PROMPT))} for n in range(batch)]
        start = time.perf_counter()
        engine.generate(
            prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False), use_tqdm=False
        )
        return time.perf_counter() - start

    graph = _LastGraph()
    pipe.send([seconds(batch, 8) for batch in BATCHES * 2])
    while True:
        batch = pipe.recv()
        short = seconds(batch, 8)
        pipe.send(((seconds(batch, STEPS + 8) - short) * 1e3 / STEPS, graph.milliseconds()))


def _timings(pipes: dict[str, Connection]) -> Iterator[str]:
    for pipe in pipes.values():
        pipe.recv()
    for batch in BATCHES:
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in pipes}
        for name, pipe in list(pipes.items()) * 5:
            pipe.send(batch)
            times[name].append(pipe.recv())
        for column, part in enumerate(("a step", "its graph alone")):
            ms = {name: statistics.median(pair[column] for pair in own) for name, own in times.items()}
            cells = ", ".join(f"{name} {own:.2f} ms ({ms['bfloat16'] / own:.2f}x)" for name, own in ms.items())
            yield f"batch {batch}, {part}: {cells}; rotation adds {ms['rfa_rot'] / ms['rfa'] - 1:.1%}"


@click.group(help=__doc__)
def main() -> None:
    os.environ.update(PRIVATE)


@main.command()
@engine_option
def decode(engine: str) -> None:
    """The time of a decoding step, with every layer matrix quantized. The engines take turns."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as work:
        models = {"bfloat16": write_sparse_qwen(Path(work, "source"))}
        for scheme in ("rfa", "rfa_rot"):
            models[scheme] = Path(work, scheme)
            _configured(models[scheme], models["bfloat16"], scheme, Options(set={"attention": "same"}))
        pipes = {}
        for name, model in models.items():
            pipes[name], theirs = context.Pipe()
            context.Process(target=_decoder, args=(model, engine, theirs)).start()
            theirs.close()
        try:
            for line in _timings(pipes):
                click.echo(line)
        finally:
            for child in context.active_children():
                child.kill()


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
