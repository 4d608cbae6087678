"""What bench_kernels times: our kernels and their peers, each on more weights than the L2 cache holds."""

import json
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from quantizer.tuning.timing import CACHE_BYTES, matrices_in, random_packed
from schemes import get_scheme
from schemes.kernels import ops
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.repack import prepare

from .generated import EXPERTS, HIDDEN, INNER, TOP

GPU = torch.device("cuda")
BASELINE, HUMMING, INT8 = "bfloat16", "Humming ", "+int8"
EXPERT_SIZES = (2 * INNER, HIDDEN), (HIDDEN, INNER)
_MOST_PRODUCTS = 1 << 40  # in one graph: a few milliseconds, on more weights than L2 holds even at 4096 tokens
Calls = list[Callable[[], object]]
Side = Callable[[int], Calls]  # from a number of tokens


def suits(name: str, size: tuple[int, int] | None) -> bool:
    if size is None:
        return True
    if name.startswith(HUMMING):
        return size[0] % 128 == size[1] % 128 == 0
    scheme = get_scheme(name.removesuffix(INT8))
    return size[0] % scheme.row_alignment == 0 and size[1] % scheme.column_alignment == 0


def _copies(n: int, k: int, bits: float) -> int:
    return min(128, max(2, int(CACHE_BYTES * 8 / (n * k * bits)) + 1))


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, device=GPU, dtype=torch.bfloat16)


def _humming(dtype: str, n: int, k: int) -> Callable[[Tensor], Tensor]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    settings = {"dtype": dtype, "group_size": 128}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=settings, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(_random(n, k))
    layer.transform()

    @cache
    def config(tokens: int) -> str:
        """Its own choice. Without it, Humming compiles dozens of kernels for each shape."""
        return json.dumps(get_heuristics_config(layer.humming_config, tokens))

    return lambda x: layer(x, tuning_config=config(len(x)))


def linear_side(name: str, n: int, k: int) -> Side:
    layers: list[Callable[[Tensor], Tensor]]
    if name == BASELINE:
        layers = [partial(F.linear, weight=_random(n, k) * 0.02) for _ in range(_copies(n, k, 16))]
    elif name.startswith(HUMMING):
        layers = [_humming(name.removeprefix(HUMMING), n, k) for _ in range(_copies(n, k, int(name[-1])))]
    else:
        scheme, counters = get_scheme(name.removesuffix(INT8)), ops.split_k_counters(GPU)
        copies = random_packed(scheme, _copies(n, k, scheme.nominal_bits), n, k, GPU, name.endswith(INT8))
        layers = [partial(ops.linear, packed=own, bias=None, counters=counters) for own in matrices_in(copies)]

    def calls(tokens: int) -> Calls:
        x, most = _random(tokens, k), max(2, _MOST_PRODUCTS // (tokens * n * k))
        return [partial(layer, x) for layer in (layers * (1 + 8 // len(layers)))[:most]]

    return calls


def _vllm_gemms(x: Tensor, routes: list[tuple[Tensor, Tensor]], weights: tuple[Tensor, Tensor]) -> Calls:
    """Only vLLM's two grouped GEMMs are timed: its routing, activation and sum cost it nothing here."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.fused_moe import (
        invoke_fused_moe_triton_kernel,
        try_get_optimal_moe_config,
    )
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    config = try_get_optimal_moe_config(weights[0].shape, weights[1].shape, TOP, None, len(x))
    inner, outs = _random(len(x) * TOP, INNER), [_random(len(x), TOP, width) for width in (2 * INNER, HIDDEN)]
    unquantized = dict.fromkeys(
        ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False
    )

    def gemms(topk_weights: Tensor, aligned: tuple[Tensor, ...]) -> None:
        for a, w, out, top_k in zip((x, inner), weights, outs, (TOP, 1), strict=True):
            invoke_fused_moe_triton_kernel(
                a, w, out, None, None, topk_weights, *aligned, top_k == 1, top_k, config, tl.bfloat16, **unquantized
            )

    return [
        partial(gemms, topk_weights, moe_align_block_size(topk_ids, config["BLOCK_SIZE_M"], EXPERTS))
        for topk_weights, topk_ids in routes
    ]


def expert_side(name: str) -> Side:
    """Without vLLM, the baseline is our own whole layer on bfloat16 weights."""
    slots, plain = torch.arange(EXPERTS, device=GPU).int(), []
    if name == BASELINE:
        plain = [_random(EXPERTS, *size) for size in EXPERT_SIZES]
        banks = [prepare(None, {"weight": weight}, weight.shape[2]) for weight in plain]
    else:
        scheme = get_scheme(name.removesuffix(INT8))
        banks = [random_packed(scheme, EXPERTS, *size, GPU, name.endswith(INT8)) for size in EXPERT_SIZES]
    layer = Experts([(banks[0], slots)], [(banks[1], slots)], slots, Activation())

    def calls(tokens: int) -> Calls:
        torch.manual_seed(tokens)  # Every side gets the same routes.
        x, tops = _random(tokens, HIDDEN), [torch.rand(tokens, EXPERTS, device=GPU).topk(TOP) for _ in range(8)]
        routes = [(top.values, top.indices.int()) for top in tops]
        if plain and find_spec("vllm"):
            return _vllm_gemms(x, routes, (plain[0], plain[1]))
        return [partial(ops.routed_experts, x, *route, layer) for route in routes]

    return calls
