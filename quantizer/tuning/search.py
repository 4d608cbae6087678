"""Hill-climbs from the heuristic's config, for each number of tokens."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from triton.errors import TritonError

from quantizer.core.devices import cpu_count
from schemes.backends import INTERPRETED
from schemes.kernels import dispatch
from schemes.kernels.configs import GemmConfig, Problem, candidates, neighbours
from schemes.kernels.hopper import launchers as hopper
from schemes.kernels.ops import split_k_counters
from schemes.kernels.triton import launchers as triton

from .shapes import Shape
from .timing import CACHE_BYTES, matrices_in, microseconds, random_packed

LINEAR_TOKENS = (8, 16, 32, 64, 128, 256)
EXPERT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_ROUNDS, _WORTH_MOVING = 3, 0.98
_MOST_COPIES = 24

# One GEMM that waits for its config. Several take turns, so that none finds its weights in L2.
Trial = Callable[..., Tensor]


def _use(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _climb(problem: Problem, trials: list[Trial], device: torch.device) -> GemmConfig:
    first = candidates(problem, device)
    expected = trials[0](config=first[0]).float()
    times: dict[GemmConfig, float] = {}

    def cost(config: GemmConfig) -> float:
        if config not in times:
            try:
                # A fast config that computes something else must never be saved.
                right = (trials[0](config=config).float() - expected).norm() <= 0.02 * expected.norm()
                calls = [partial(trial, config=config) for trial in trials]
                times[config] = microseconds(calls, repeats=1 if INTERPRETED else 3)[0] if right else math.inf
            except TritonError:  # It needs more shared memory than the card has.
                times[config] = math.inf
        return times[config]

    best = min(first, key=cost)
    for _ in range(_ROUNDS):
        rivals = [config for config in neighbours(problem, best) if config not in times]
        # Compiling takes far longer than timing, and can be done side by side. Errors come up again in `cost`.
        with ThreadPoolExecutor(1 if INTERPRETED else cpu_count(), initializer=_use, initargs=(device,)) as compilers:
            for config in rivals:
                compilers.submit(trials[0], config=config)
        rival = min(rivals, key=cost, default=best)
        if not cost(rival) < _WORTH_MOVING * cost(best):
            break
        best = rival
    return best


def tune_shape(shape: Shape, device: torch.device, max_tokens: int) -> Iterator[tuple[Problem, GemmConfig]]:
    _use(device)
    dtype, n, k = torch.float16 if INTERPRETED else torch.bfloat16, shape.out_features, shape.in_features
    if shape.experts:
        bank = random_packed(shape.scheme, shape.local, n, k, device)
        slots = torch.arange(shape.experts, dtype=torch.int32, device=device)
        slots[shape.local :] = -1
        for m in (count for count in EXPERT_TOKENS if count <= max_tokens):
            topk_ids = torch.rand(8, m, shape.experts, device=device).topk(shape.top_k).indices.int()
            problem = dispatch.expert_problem(bank, topk_ids[0], shape.experts)
            x = torch.randn(m * (shape.top_k if shape.down else 1), k, dtype=dtype, device=device)
            if hopper.grouped_plan(x, bank, m, shape.top_k, shape.experts):  # The CUDA kernels have nothing to tune.
                continue
            gemm = partial(triton.gemm, x, bank, x.new_zeros(m * shape.top_k, n), slots=slots)
            routes = (triton.route(ids, shape.experts, candidates(problem, device)[0].block_m) for ids in topk_ids)
            yield problem, _climb(problem, [partial(gemm, routes=own) for own in routes], device)
        return
    copies = min(_MOST_COPIES, -(-CACHE_BYTES // shape.scheme.nbytes(n, k)))
    matrices, counters = matrices_in(random_packed(shape.scheme, copies, n, k, device)), split_k_counters(device)
    for m in (count for count in LINEAR_TOKENS if count <= max(max_tokens, LINEAR_TOKENS[0])):
        x, problem = torch.randn(m, k, dtype=dtype, device=device), dispatch.linear_problem(matrices[0], m)
        if not hopper.linear_plan(x, matrices[0]):
            yield problem, _climb(problem, [partial(dispatch.linear, x, w, None, counters) for w in matrices], device)
