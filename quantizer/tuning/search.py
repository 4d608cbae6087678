"""Hill-climbs from the rule of thumb, for each number of rows."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor
from triton.errors import TritonError

from quantizer.core.devices import cpu_count
from schemes.backends import INTERPRETED
from schemes.kernels import dispatch as launchers
from schemes.kernels.configs import Config, Problem, candidates, neighbours
from schemes.kernels.device import processors, vendor
from schemes.kernels.hopper import launchers as hopper
from schemes.kernels.ops import new_arrivals
from schemes.kernels.repack import Packed

from .shapes import Shape
from .timing import CACHE_BYTES, matrices_in, microseconds, random_packed

LINEAR_ROWS = (8, 16, 32, 64, 128, 256)
EXPERT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_ROUNDS, _WORTH_MOVING = 3, 0.98
_MOST_COPIES = 24

# Runs a config on one of several inputs.
Trial = Callable[[Config, int], Tensor]


def _use(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _climb(problem: Problem, trial: Trial, inputs: int, device: torch.device) -> Config:
    first = list(candidates(problem, vendor(device), processors(device)))
    expected = trial(first[0], 0).float()
    times: dict[Config, float] = {}

    def cost(config: Config) -> float:
        if config not in times:
            try:
                # A fast config that computes something else must never be saved.
                right = (trial(config, 0).float() - expected).norm() <= 0.02 * expected.norm()
                calls = [partial(trial, config, number) for number in range(inputs)]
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
                compilers.submit(trial, config, 0)
        rival = min(rivals, key=cost, default=best)
        if not cost(rival) < _WORTH_MOVING * cost(best):
            break
        best = rival
    return best


def tune_shape(shape: Shape, device: torch.device, most_rows: int) -> Iterator[tuple[Problem, Config]]:
    _use(device)
    dtype = torch.float16 if INTERPRETED else torch.bfloat16
    if shape.experts:
        bank = random_packed(shape.scheme, shape.local, shape.outputs, shape.inputs, device)
        slots = torch.arange(shape.experts, dtype=torch.int32, device=device)
        slots[shape.local :] = -1
        for tokens in (count for count in EXPERT_TOKENS if count <= most_rows):
            choices = torch.rand(8, tokens, shape.experts, device=device).topk(shape.top).indices.int()
            problem = launchers.expert_problem(bank, choices[0], shape.experts)
            x = torch.randn(tokens * (shape.top if shape.down else 1), shape.inputs, dtype=dtype, device=device)
            out = x.new_zeros(tokens * shape.top, shape.outputs)
            rows = next(candidates(problem, vendor(device), processors(device))).rows
            tiles = [launchers.route(chosen, shape.experts, rows) for chosen in choices]
            yield problem, _climb(problem, partial(_expert_trial, x, bank, out, tiles, slots), len(tiles), device)
        return
    copies = min(_MOST_COPIES, -(-CACHE_BYTES // shape.scheme.nbytes(shape.outputs, shape.inputs)))
    matrices = matrices_in(random_packed(shape.scheme, copies, shape.outputs, shape.inputs, device))
    for rows in (count for count in LINEAR_ROWS if count <= max(most_rows, LINEAR_ROWS[0])):
        x, problem = (
            torch.randn(rows, shape.inputs, dtype=dtype, device=device),
            launchers.linear_problem(matrices[0], rows),
        )
        if not hopper.takes_linear(x, matrices[0]):  # That kernel has nothing to tune.
            yield problem, _climb(problem, partial(_linear_trial, x, matrices, new_arrivals(device)), copies, device)


def _linear_trial(x: Tensor, matrices: list[Packed], arrivals: Tensor, config: Config, number: int) -> Tensor:
    return launchers.linear(x, matrices[number], None, arrivals, config)


def _expert_trial(
    x: Tensor, bank: Packed, out: Tensor, tiles: list[launchers.Tiles], slots: Tensor, config: Config, number: int
) -> Tensor:
    return launchers.product(x, bank, out, config, tiles=tiles[number], slots=slots)
