"""Chooses each layer's kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from functools import cache, partial

import torch
from torch import Tensor

from schemes.int8 import LEAST_EXPERT_TOKENS, LEAST_TOKENS

from .configs import GemmConfig, Problem, config_for, gemv_config, m_bucket
from .hopper import launchers as hopper
from .moe import Experts, Gating
from .repack import Packed
from .triton import launchers as triton


def linear_problem(packed: Packed, m: int) -> Problem:
    return Problem(packed.format, packed.out_features, packed.in_features, max(8, m_bucket(m)))


def expert_problem(packed: Packed, topk_ids: Tensor, experts: int) -> Problem:
    tokens, top_k = topk_ids.shape
    return Problem(packed.format, packed.out_features, packed.in_features, m_bucket(tokens), experts, top_k)


def linear(
    x: Tensor, packed: Packed, bias: Tensor | None, counters: Tensor, config: GemmConfig | None = None
) -> Tensor:
    """A `config` forces Triton's GEMM."""
    int8, out = packed.int8_factors.numel() > 0 and len(x) >= LEAST_TOKENS, x.new_empty(len(x), packed.out_features)
    if config is None and (plan := hopper.linear_plan(x, packed, bias, int8)):
        return hopper.linear(x, packed, out, bias, plan)
    problem = linear_problem(packed, len(x))
    if config is None and len(x) == 1 and (own := gemv_config(problem, packed.rotated, x.device, x.dtype)):
        return triton.gemv(x, packed, out, own, bias, counters)
    config = config or config_for(problem, x.device, torch.int8 if int8 else x.dtype)
    if config.block_m:
        return triton.gemm(x, packed, out, config, bias, counters, int8=int8)
    if int8:
        return triton.int8_gemm(x, packed, out, bias, hopper.int8_inputs(x, packed))
    return triton.dequantized_gemm(x, packed, out, bias)


def routed_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    topk_ids = topk_ids.int()
    if hopper.takes_experts(x, topk_ids.shape[1], experts):
        return hopper.routed_experts(x, topk_weights, topk_ids, experts)
    routes_for = cache(partial(triton.route, topk_ids, len(experts.local)))

    def grouped_gemm(x: Tensor, packed: Packed, slots: Tensor, out: Tensor, gating: Gating | None = None) -> None:
        problem = expert_problem(packed, topk_ids, len(slots))
        int8 = packed.int8_factors.numel() > 0 and problem.expert_tokens >= LEAST_EXPERT_TOKENS
        if plan := hopper.grouped_plan(x, packed, len(topk_ids), topk_ids.shape[1], len(slots), int8):
            routes = routes_for(plan.config.block_m, sorts=True)
            hopper.grouped_gemm(x, packed, out, plan, routes, slots, gating)
        else:
            config = config_for(problem, x.device, torch.int8 if int8 else x.dtype)
            triton.gemm(
                x, packed, out, config, routes=routes_for(config.block_m), slots=slots, gating=gating, int8=int8
            )

    projected = x.new_empty(topk_ids.numel(), experts.gate_up[0][0].out_features)
    for packed, slots in experts.gate_up:
        grouped_gemm(x, packed, slots, projected)
    results = x.new_empty(topk_ids.numel(), x.shape[1])
    for packed, slots in experts.down:
        grouped_gemm(projected, packed, slots, results, Gating(experts.activation, topk_ids, slots))
    return triton.combine(results, topk_weights, topk_ids, experts.local)
