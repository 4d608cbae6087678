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

from quantizer import Options
from quantizer._jobs.quantize import Job

from ._generated import write_sparse_qwen

PROMPT, STEPS, BATCHES = 128, 128, (1, 16)
# No usage reports, and nothing beyond the loopback interface.
PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
engine_option = click.option("--engine", default="{}", help="Further arguments for vllm.LLM, as JSON.")


def _configured(folder: Path, source: Path, scheme: str | None, options: Options) -> Job:
    job = Job(source, scheme, None, options)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(job.plan.config))
    return job


def _engine(model: Path, extra: str, **settings: Any) -> Any:
    from vllm import LLM

    return LLM(str(model), load_format="dummy", skip_tokenizer_init=True, **settings | json.loads(extra))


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

    pipe.send([seconds(batch, 8) for batch in BATCHES * 2])
    while True:
        batch = pipe.recv()
        pipe.send(batch * STEPS / (seconds(batch, STEPS + 8) - seconds(batch, 8)))


def _rates(pipes: dict[str, Connection]) -> Iterator[str]:
    for pipe in pipes.values():
        pipe.recv()
    for batch in BATCHES:
        rates: dict[str, list[float]] = {name: [] for name in pipes}
        for name, pipe in list(pipes.items()) * 5:
            pipe.send(batch)
            rates[name].append(pipe.recv())
        medians = {name: statistics.median(own) for name, own in rates.items()}
        cells = ", ".join(f"{name} {rate:.0f}/s ({rate / medians['bfloat16']:.2f}x)" for name, rate in medians.items())
        yield f"batch {batch}: {cells}; rotation adds {medians['rfa'] / medians['rfa_rot'] - 1:.1%}"


@click.group(help=__doc__)
def main() -> None:
    os.environ.update(PRIVATE)


@main.command()
@engine_option
def decode(engine: str) -> None:
    """Tokens a second, with every layer matrix quantized. The engines take turns."""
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
            click.echo("\n".join(_rates(pipes)))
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
        predicted = _configured(model, write_sparse_qwen(Path(work, "source")), None, options).plan.fit.memory_per_card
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
