"""Gives schemes/kernels/hopper/costs.py its constants. `sweep` needs a Hopper card, and takes about three minutes.

python -m scripts.hopper_costs sweep times.jsonl
python -m scripts.hopper_costs fit times.jsonl
"""

import json
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

from quantizer.tuning.timing import CACHE_BYTES, captured, matrices_in, random_packed, replay_microseconds
from schemes import get_scheme
from schemes.int8 import LEAST_TOKENS
from schemes.kernels import dispatch
from schemes.kernels.configs import DEQUANTIZE
from schemes.kernels.device import sm_count
from schemes.kernels.hopper import costs, launchers
from schemes.kernels.hopper.configs import Config, DecodeConfig, Plan, PrefillConfig, grid
from schemes.kernels.hopper.formats import BLOCK_K, Weights, weights_of
from schemes.kernels.ops import split_k_counters

from .bench_sides import GPU, INT8, Calls, suits
from .compiling import prepared

NAMES = ["tcq3", "tcq4", "rfi2", "rfi3", "rfi6", "rfa", "rfa_rot", "int4", "mxfp4_16", "fp8_block"]
NAMES += [name + INT8 for name in ("tcq4", "rfa_rot", "rfi6")]
SIZES = (
    *((16384, 8192), (8192, 3072), (3072, 768), (3072, 6144), (1024, 3072), (4096, 160), (4096, 1280), (320, 4096)),
    *((5632, 4096), (2048, 5120), (5120, 2176), (4096, 11264), (14336, 4096), (2560, 4096), (5120, 6144)),
)
# Decode first: after a prefill GEMM the card lowers its clock.
TOKENS = (1, 4, 8, 16, 32, 64, 96, 128), (256, 384, 512, 608, 1024, 2048, 4096)
KINDS = {kind.__name__: kind for kind in (DecodeConfig, PrefillConfig)}
Problem = tuple[Weights, int, int, int, int]  # with M, N, K and the SMs
Times = dict[Problem, dict[Config | None, float]]  # None dequantizes the matrix first


@cache
def weights_named(name: str) -> Weights:
    packed = prepared(get_scheme(name.removesuffix(INT8)), 1, 128, 256)
    weights = weights_of(packed, torch.bfloat16, name.endswith(INT8))
    assert weights
    return weights


def _worth_timing(config: Config, m: int, n: int, k: int) -> bool:
    """K is split only if SMs would be idle, and each part has a step."""
    blocks, most = math.prod(grid(config, m, n)), 1.1 * sm_count(GPU) * max(config.blocks_per_sm, 1 + (m <= 16))
    return config.split_k == 1 or (blocks <= most and k >= 0.7 * BLOCK_K * config.split_k * config.slices_k)


def _sides(name: str, tokens: Sequence[int], n: int, k: int) -> Iterator[tuple[int, Config | None, Calls]]:
    scheme, weights, counters = get_scheme(name.removesuffix(INT8)), weights_named(name), split_k_counters(GPU)
    if not suits(name, (n, k)):
        return
    matrices = matrices_in(random_packed(scheme, 12 if n * k < 4e7 else 4, n, k, GPU, weights.int8))
    for m in (m for m in tokens if m >= LEAST_TOKENS or not weights.int8):
        x, out = (torch.randn(m, width, device=GPU, dtype=torch.bfloat16) for width in (k, n))
        own = matrices[: max(2, int(5e10 / (m * n * k)))]
        for config in (config for config in costs.suitable(weights, m) if _worth_timing(config, m, n, k)):
            yield m, config, [partial(launchers.linear, x, one, out, None, Plan(weights, config)) for one in own]
        if m > costs.MOST_DECODE_M:
            yield m, None, [partial(dispatch.linear, x, one, None, counters, DEQUANTIZE) for one in own]


def _cold_microseconds(graph: torch.cuda.CUDAGraph, filler: Tensor) -> float:
    filler.sum()  # Empties L2, and keeps the card busy while the graph is launched.
    return replay_microseconds(graph)


def _sweep(number: int, meeting: Barrier, card: Lock, path: Path) -> None:
    """All processes compile side by side, and then take turns on the card."""
    name, filler = NAMES[number], torch.empty(CACHE_BYTES // 4, device=GPU)
    for tokens, (n, k) in product(TOKENS, SIZES):
        sides, pool = list(_sides(name, tokens, n, k)), torch.cuda.graph_pool_handle()
        graphs = [captured(calls, pool) for *_, calls in sides]
        torch.cuda.synchronize()
        meeting.wait()
        with card, path.open("a") as file:
            for (m, config, calls), graph in zip(sides, graphs, strict=True):
                time = min(_cold_microseconds(graph, filler) for _ in range(2)) / len(calls)
                print(json.dumps([name, m, n, k, sm_count(GPU), type(config).__name__, config, time]), file=file)
        del sides, graphs
        torch.cuda.empty_cache()
        meeting.wait()


def read(path: Path) -> Times:
    """Without the configs that costs.py no longer lists."""
    times: Times = defaultdict(dict)
    for name, m, n, k, sms, kind, fields, time in map(json.loads, path.read_text().splitlines()):
        config = KINDS[kind](*fields) if fields else None
        if config is None or costs.listed(config) in costs.COSTS:
            times[weights_named(name), m, n, k, sms][config] = time
    return times


def _fitted(model: Callable[[Tensor], Tensor], start: Sequence[float], times: Sequence[tuple[float, float]]) -> Tensor:
    """Positive constants, by least squares of the relative errors. Of the `times`, each has its problem's best."""
    (measured, best), logs = torch.tensor(times).double().T, torch.tensor(start).double().clamp(min=1e-3).log()
    importance = (best / measured).pow(3).clamp(min=0.2)  # A config that is far off need not be estimated well.
    search = torch.optim.LBFGS([logs.requires_grad_()], max_iter=600, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        value = (importance * (model(logs.exp()) / measured).log()).square().sum()
        logs.grad = torch.autograd.grad(value, logs)[0]
        return value.detach()

    search.step(loss)
    return logs.detach().exp().round(decimals=3)


def _fit_fused(times: Times) -> tuple[dict[Config, costs.Cost], costs.Rates]:
    cases = [(problem, config) for problem, own in times.items() for config in own if config]
    amounts: Any = torch.tensor([costs.work(problem[0], config, *problem[1:]) for problem, config in cases]).T
    listed, count = list(costs.COSTS), len(costs.COSTS)
    places = torch.tensor([listed.index(costs.listed(config)) for _, config in cases])

    def model(constants: Any) -> Any:
        own = constants[: 3 * count].view(count, 3)[places].T
        return costs.microseconds(costs.Cost(*own), costs.Rates(*constants[3 * count :]), costs.Work(*amounts))

    start = [*(value for cost in costs.COSTS.values() for value in cost), *costs.RATES]
    found = _fitted(model, start, [(times[problem][config], min(times[problem].values())) for problem, config in cases])
    each = (costs.Cost(*own) for own in found[: 3 * count].view(count, 3).tolist())
    return dict(zip(costs.COSTS, each, strict=True)), costs.Rates(*found[3 * count :].tolist())


def _fit_dequantized(times: Times, int8: bool) -> tuple[float, ...]:
    problems = [problem for problem, own in times.items() if None in own and problem[0].int8 == int8]
    amounts = torch.tensor([costs.dequantized_work(*problem) for problem in problems]).double()
    measured = [(times[problem][None], min(times[problem].values())) for problem in problems]
    return tuple(_fitted(amounts.mv, [1.0] * amounts.shape[1], measured).tolist())


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("path", type=click.Path(path_type=Path))
def sweep(path: Path) -> None:
    """Times every config that costs.py lists, in a process for each scheme."""
    path.touch(exist_ok=False)
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(NAMES)), context.Lock(), path
    torch.multiprocessing.start_processes(_sweep, shared, len(NAMES))


@main.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
def fit(path: Path) -> None:
    """Prints the constants, and how good the choices are with them."""
    times = read(path)
    costs.COSTS, costs.RATES = _fit_fused(times)
    costs.DEQUANTIZED_RATES = _fit_dequantized(times, False), _fit_dequantized(times, True)
    for config, cost in costs.COSTS.items():
        click.echo(f"    {type(config).__name__}{config[:5]}: Cost{tuple(cost)},")
    click.echo(f"RATES = Rates{tuple(costs.RATES)}\nDEQUANTIZED_RATES = {costs.DEQUANTIZED_RATES}")
    losses = [
        own[min(own, key=partial(costs.estimate, *problem))] / min(own.values()) - 1 for problem, own in times.items()
    ]
    mean = sum(losses) / len(losses)
    click.echo(f"The choice is {mean:.1%} slower than the best on average, and at worst {max(losses):.0%}")


if __name__ == "__main__":
    main()
