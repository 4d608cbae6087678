"""Times quantizing, each part beside its peer or limit in the same run. docs/performance.md has the method.

python -m scripts.bench_quantize --help
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import psutil
import torch

import quantizer
from quantizer import Options, Report, dequantize, quantize, verify
from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.checkpoint.reader import Reader
from quantizer.core.devices import cpu_count
from quantizer.formats.names import MANIFEST
from quantizer.model.model import read_model
from quantizer.pipeline.job import open_job, plan_job
from quantizer.tuning.timing import microseconds
from schemes import get_scheme
from schemes.codecs.base import Hints

from .generated import write_minimax
from .limits import moving_seconds, searches
from .peers import Ggml, llm_compressor

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMING = Options(device="cuda", gpu_streaming=True)
ram_disk = click.option("--folder", type=click.Path(path_type=Path), default="/dev/shm", show_default=True)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        yield Path(name)


def timed(
    source: str | Path, scheme: str, work: Path, options: Options, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, int, Report]:
    """Seconds, and the weights that were quantized."""
    start = clock()
    report = quantize(source, scheme, work / "output", options=options)
    seconds = clock() - start
    shutil.rmtree(work / "output")
    return seconds, sum(role.weights for role in report.roles if role.scheme != "keep"), report


def warm_up(work: Path, scheme: str, options: Options) -> None:
    """Compiles and loads the kernels."""
    timed(write_minimax(work / "warm", 1, 8, 1024), scheme, work, options)
    shutil.rmtree(work / "warm")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@ram_disk
@click.option("--llama-cpp", required=True, type=click.Path(path_type=Path), help="The folder it is installed in.")
@click.option("--scheme", default="mxfp4_16", show_default=True)
def cpu(folder: Path, llama_cpp: Path, scheme: str) -> None:
    """A scheme beside llama.cpp's IQ4_NL on SmolLM2, in weights per CPU-second on one thread."""
    options, checkpoint = (
        Options(device="cpu", threads=1, set={"attention": "same"}, importance="off"),
        open_checkpoint(SMOLLM2),
    )
    source = checkpoint.store.path("config.json").parent
    matrices = [matrix for group in read_model(checkpoint).groups for matrix, _ in group.members]
    reader, ggml = Reader(checkpoint.paths()), Ggml(llama_cpp)
    torch.set_num_threads(1)
    ours = theirs = 0.0
    with scratch(folder) as work, (work / "peer").open("wb") as sink:
        warm_up(work, scheme, options)
        for turn in range(5):
            seconds, weights, _ = timed(source, scheme, work, options, time.process_time)
            start = time.process_time()
            for matrix in matrices[turn::5]:
                sink.write(ggml.quantize(reader.rows(matrix, 0, matrix.rows)).data)
            ours, theirs = ours + seconds / 5, theirs + time.process_time() - start
    click.echo(
        f"{scheme} {weights / ours / 1e6:.3g} M/s, IQ4_NL {weights / theirs / 1e6:.2f} M/s: {theirs / ours:.2f} times"
    )


@main.command()
@ram_disk
@click.option("--threads", "most", default=cpu_count(), show_default=True)
def scaling(folder: Path, most: int) -> None:
    """mxfp4_16 on one CPU thread, on half as many as asked for, and on all."""
    single = 0.0
    with scratch(folder) as work:
        warm_up(work, "mxfp4_16", Options(device="cpu"))
        for threads in sorted({1, max(1, most // 2), most}):
            source = write_minimax(work / "source", -(-threads * 3 // 8), min(256, 32 * threads), 1024)
            before = sum(os.times()[:4])
            seconds, weights, _ = timed(source, "mxfp4_16", work, Options(device="cpu", threads=threads))
            busy, rate = (sum(os.times()[:4]) - before) / seconds, weights / seconds / 1e6
            single, limit = single or rate, searches(threads) / searches(1) / threads
            click.echo(
                f"{threads} threads: {rate:.0f} M/s in {seconds:.0f} s, {rate / single / threads:.0%} scaling, with "
                f"{busy:.1f} busy; the search's inner loop alone scales at {limit:.0%}"
            )
            shutil.rmtree(source)


def _streamed(source: Path, scheme: str, work: Path) -> str:
    """In a process of its own, so that memory is counted from an idle CUDA process."""
    torch.zeros(1, device="cuda")
    process, done = psutil.Process(), threading.Event()
    idle, free, peak = process.memory_info().rss, torch.cuda.mem_get_info()[0], [0]

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    warm_up(work, scheme, STREAMING)
    threading.Thread(target=watch, daemon=True).start()
    seconds, weights, report = timed(source, scheme, work, STREAMING)
    done.set()
    return (
        f"{weights / 1e9:.1f} G weights in {seconds:.2f} s: {weights / seconds / 1e9:.3g} G/s, "
        f"MSE {report.relative_mse}, "
        f"+{(free - torch.cuda.mem_get_info()[0]) / 2**30:.2f} GiB GPU, +{(peak[0] - idle) / 2**30:.2f} GiB RAM"
    )


def _in_new_process(function: Callable[..., str], *arguments: Any) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@main.command()
@ram_disk
@click.option("--layers", default=6, show_default=True)
def gpu(folder: Path, layers: int) -> None:
    """GPU streaming from a RAM disk: rate, memory beside a tenth of the size, and error beside the CPU's."""
    with scratch(folder) as work:
        small = write_minimax(work / "small", 1, round(25.6 * layers), 20000, 2 * 10**8)
        large = write_minimax(work / "large", layers)
        shards = plan_job(open_job(large, "mxfp4_16", STREAMING), None).shards

        def limit() -> None:
            seconds = moving_seconds(large, work, sum(shard.size for shard in shards), len(shards))
            click.echo(f"only reading and writing as many bytes, in {len(shards)} shards: {seconds:.2f} s")

        limit()
        for source, scheme in ((small, "mxfp4_16"), (large, "mxfp4_16"), (large, "rfa_rot")):
            click.echo(f"{scheme}, {source.name}: {_in_new_process(_streamed, source, scheme, work)}")
        limit()
        tiny = write_minimax(work / "tiny", 1, 8, 1024)
        errors = [
            timed(tiny, "mxfp4_16", work, options)[2].relative_mse for options in (STREAMING, Options(device="cpu"))
        ]
        click.echo("relative MSE on the GPU {}, on the CPU {}".format(*errors))


@main.command()
@ram_disk
@click.option("--scheme", default="tcq4", show_default=True, help="For the layer.")
def trellis(folder: Path, scheme: str) -> None:
    """On the GPU: each trellis code's encoder on one matrix, and GPU streaming of a full-size M2.7 layer."""
    hints = Hints(torch.ones(4096, device="cuda"), None, {}, "gpu")

    def rate(name: str, rows: int) -> str:
        codec, weights = get_scheme(name).codec, torch.randn(rows, 4096, device="cuda")
        (taken,) = microseconds([lambda: codec.encode(weights.clone(), hints)])
        return f"{weights.numel() / taken:.0f} M/s on {rows} x 4096"

    for name in ("tcq2", "tcq3", "tcq4", "tcq5"):
        click.echo(f"{name}: {rate(name, 1024)}, {rate(name, 32)}")
    with scratch(folder) as work:
        click.echo(f"{scheme}: {_in_new_process(_streamed, write_minimax(work / 'source', 1), scheme, work)}")


def _evict(folder: Path) -> None:
    os.sync()
    for path in folder.iterdir():
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@main.command()
@click.option("--folder", type=click.Path(path_type=Path), default=".", help="On the disk to measure; it needs 45 GB.")
def disk(folder: Path) -> None:
    """GPU streaming from a cold disk to a synced disk, beside `cp` and `sync`."""
    with scratch(folder) as work:
        source = write_minimax(work / "source", 5)
        _evict(source)
        start = time.perf_counter()
        subprocess.run(["cp", "-r", "--reflink=never", source, work / "copy"], check=True)
        os.sync()
        copying = time.perf_counter() - start
        shutil.rmtree(work / "copy")
        for scheme in ("mxfp4_16", "rfa_rot"):
            warm_up(work, scheme, STREAMING)
            _evict(source)
            seconds, _, report = timed(source, scheme, work, STREAMING)
            click.echo(
                f"{scheme}: {report.source_bytes / 1e9:.1f} GB in {seconds:.1f} s, "
                f"cp {copying:.1f} s: {seconds / copying:.2f} times"
            )


@main.command()
@ram_disk
@click.option("--llm-compressor", "python", required=True, help="A Python that has llm-compressor.")
@click.option("--device", default="cuda:0", show_default=True)
@click.option("--experts", default=256, show_default=True)
@click.option("--layers", default=2, show_default=True)
@click.option("--scheme", "schemes", multiple=True, default=("mxfp4", "nvfp4"), show_default=True)
def peer(folder: Path, python: str, device: str, experts: int, layers: int, schemes: tuple[str, ...]) -> None:
    """The whole command beside llm-compressor's `model_free_ptq`, on M2.7's experts in BF16."""
    with scratch(folder) as work:
        source = dequantize(write_minimax(work / "fp8", layers, experts, 1024), work / "source")
        (source / MANIFEST).unlink()  # The peer would copy it into its output, which it does not describe.
        shutil.rmtree(work / "fp8")
        for scheme in schemes:
            warm_up(work, scheme, Options(device=device))
            our_call = timed(source, scheme, work, Options(device=device))[0]
            start = time.perf_counter()
            flags = ["--model", source, "--scheme", scheme, "--device", device, "--output", work / "ours"]
            subprocess.run([sys.executable, "-m", "quantizer", *map(str, flags)], check=True, capture_output=True)
            middle = time.perf_counter()
            ignore = ("re:.*self_attn.*", "re:.*gate$", "lm_head", "model.embed_tokens")
            their_call = llm_compressor(
                python, source, work / "theirs", f"{scheme.upper()}A16", device, min(4, cpu_count()), *ignore
            )
            ours, theirs = middle - start, time.perf_counter() - middle
            with ThreadPoolExecutor() as pool:
                checks = [pool.submit(verify, work / name, source, device=device) for name in ("ours", "theirs")]
            errors = [check.result().relative_mse for check in checks]
            click.echo(
                f"{scheme}: {ours:.1f} s ({our_call:.1f} without start-up), MSE {errors[0]}; llm-compressor "
                f"{theirs:.1f} s ({their_call:.1f}), MSE {errors[1]}: {theirs / ours:.1f} times"
            )
            for name in ("ours", "theirs"):
                shutil.rmtree(work / name)


@main.command()
@ram_disk
@click.option("--scheme", default="tcq3", show_default=True)
@click.option("--quick", is_flag=True)
@click.option("--gigabytes", default=24.0, show_default=True, help="The card's memory is cut to this.")
def calibrate(folder: Path, scheme: str, quick: bool, gigabytes: float) -> None:
    """All calibration passes and the encoding of one full-size M2.7 layer, on the GPU."""
    import tokenizers

    context = 1e9  # CUDA's own
    torch.cuda.set_per_process_memory_fraction((gigabytes * 1e9 - context) / torch.cuda.mem_get_info()[1])
    with scratch(folder) as work:
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train(
            [str(path) for path in Path(quantizer.__path__[0]).rglob("*.txt")], 8192, 1, show_progress=False
        )
        for name, experts in (("warm", 8), ("source", 256)):
            source = write_minimax(work / name, 1, experts)
            tokenizer.save(str(source / "tokenizer.json"))
            seconds, weights, _ = timed(source, scheme, work, Options(device="cuda", calibrate=True, quick=quick))
    click.echo(
        f"{weights / 1e9:.1f} G weights in {seconds:.1f} s, "
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB of GPU memory in use, "
        f"{torch.cuda.max_memory_reserved() / 1e9:.1f} reserved"
    )


if __name__ == "__main__":
    main()
