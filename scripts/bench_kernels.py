"""Times the serving kernels on a GPU, each beside its peers in the same run. docs/performance.md has the method.

python -m scripts.bench_kernels [large] [shapes] [experts]
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec

import click
import torch
import torch.nn.functional as F
from torch import Tensor

from quantizer.tuning.search import tune_shape
from quantizer.tuning.shapes import Shape
from quantizer.tuning.timing import CACHE_BYTES, matrices_in, microseconds, random_packed
from schemes import get_scheme
from schemes.kernels import ops
from schemes.kernels.configs import use_tuned
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.repack import prepare

from .generated import EXPERTS, HIDDEN, INNER, TOP

GPU = torch.device("cuda")
LARGE = 16384, 8192
SCHEMES = "mxfp4_16", "rfa", "rfa_rot", "tcq2", "tcq3", "tcq4", "tcq5"
# N, K, and which of the two tensor parallelism cuts.
SHAPES = {
    "M2.7": [(8192, 3072, 0), (3072, 6144, 1)],
    "Step-3.7": [
        (14336, 4096, 0),
        (4096, 12288, 1),
        (22528, 4096, 0),
        (4096, 11264, 1),
        (2560, 4096, 0),
        (4096, 1280, 1),
    ],
    "Qwen3.6-27B": [(14336, 5120, 0), (16384, 5120, 0), (5120, 6144, 1), (34816, 5120, 0), (5120, 17408, 1)],
}
Calls = list[Callable[[], object]]
Side = Callable[[Tensor], Calls]


def _copies(n: int, k: int, bits: float) -> int:
    return min(128, max(2, int(CACHE_BYTES * 8 / (n * k * bits)) + 1))


def _random(*shape: int) -> Tensor:
    return torch.randn(*shape, device=GPU, dtype=torch.bfloat16)


def bfloat16(n: int, k: int) -> Side:
    weights = [_random(n, k) * 0.02 for _ in range(_copies(n, k, 16))]
    return lambda x: [partial(F.linear, x, weight) for weight in weights * (1 + 8 // len(weights))]


def ours(name: str, n: int, k: int) -> Side:
    scheme = get_scheme(name)
    matrices = matrices_in(random_packed(scheme, _copies(n, k, scheme.nominal_bits), n, k, GPU))
    counters = ops.split_k_counters(GPU)
    return lambda x: [partial(ops.linear, x, packed, None, counters) for packed in matrices * (1 + 8 // len(matrices))]


def torch_int4(n: int, k: int) -> Side:
    pack, gemm = torch.ops.aten._convert_weight_to_int4pack, torch.ops.aten._weight_int4pack_mm  # noqa: SLF001
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=GPU)
    weights = [(pack(codes, 8), _random(k // 32, n, 2)) for _ in range(4)]
    return lambda x: [partial(gemm, x, packed, 32, scales) for packed, scales in weights]


def humming(n: int, k: int) -> Side:
    from humming.layer import HummingLayer

    layers = []
    for _ in range(4):
        settings = {"dtype": "int4", "group_size": 128}
        layers.append(HummingLayer(shape_n=n, shape_k=k, weight_config=settings, torch_dtype=torch.bfloat16).cuda())
        layers[-1].load_from_unquantized(_random(n, k))
        layers[-1].transform()
    return lambda x: [partial(layer, x) for layer in layers * 3]


def _tune(shape: Shape, max_tokens: int) -> None:
    use_tuned({problem.key: config for problem, config in tune_shape(shape, GPU, max_tokens)})


def _speedups(names: Iterable[str], times: list[float], baseline: float) -> str:
    return ", ".join(f"{name} {time:.1f} us ({baseline / time:.2f}x)" for name, time in zip(names, times, strict=True))


def large(tune: bool) -> Iterator[str]:
    sides = {"bfloat16": bfloat16(*LARGE), "torch int4": torch_int4(*LARGE)}
    try:
        sides["Humming int4"] = humming(*LARGE)
    except ImportError:
        yield "Humming is not installed, so it is left out"
    for name in SCHEMES if tune else ():
        _tune(Shape(get_scheme(name), *LARGE), 16)
    sides |= {name: ours(name, *LARGE) for name in SCHEMES}
    for m in (1, 16, 64, 2048):
        times = microseconds(*(side(_random(m, LARGE[1])) for side in sides.values()))
        yield f"{m} tokens: {_speedups(sides, times, times[0])}"


def shapes(tune: bool) -> Iterator[str]:
    for model, matrices in SHAPES.items():
        for tp, (*whole, cut) in ((tp, matrix) for tp in (1, 4, 8) for matrix in matrices):
            n, k = (length // tp if axis == cut else length for axis, length in enumerate(whole))
            if tune:
                _tune(Shape(get_scheme("rfa"), n, k), 64)
            sides = bfloat16(n, k), ours("rfa", n, k)
            times = {m: microseconds(*(side(_random(m, k)) for side in sides), repeats=3) for m in (1, 16, 32, 64)}
            cells = (f"{m}: {theirs / mine:.2f}x ({mine:.1f} us)" for m, (theirs, mine) in times.items())
            yield f"{model} TP {tp} {n} x {k}  " + "  ".join(cells)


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


def experts(tune: bool) -> Iterator[str]:
    sizes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    plain, slots = (_random(EXPERTS, *sizes[0]), _random(EXPERTS, *sizes[1])), torch.arange(EXPERTS, device=GPU).int()
    layers, has_vllm = {}, find_spec("vllm") is not None
    if not has_vllm:
        yield "vLLM is not installed, so the baseline is our own whole layer on bfloat16 weights"
        gate_up, down = ([(prepare(None, {"weight": weight}, weight.shape[2]), slots)] for weight in plain)
        layers["bfloat16"] = Experts(gate_up, down, slots, Activation())
    for name in SCHEMES:
        for is_down, size in enumerate(sizes) if tune else ():
            _tune(Shape(get_scheme(name), *size, EXPERTS, EXPERTS, TOP, bool(is_down)), 128)
        gate_up, down = ([(random_packed(get_scheme(name), EXPERTS, *size, GPU), slots)] for size in sizes)
        layers[name] = Experts(gate_up, down, slots, Activation())
    for tokens in (1, 16, 128, 2048):
        x, tops = _random(tokens, HIDDEN), [torch.rand(tokens, EXPERTS, device=GPU).topk(TOP) for _ in range(8)]
        routes = [(top.values, top.indices.int()) for top in tops]
        sides = {"vLLM bfloat16": _vllm_gemms(x, routes, plain)} if has_vllm else {}
        sides |= {name: [partial(ops.routed_experts, x, *r, layer) for r in routes] for name, layer in layers.items()}
        times = microseconds(*sides.values())
        yield f"{tokens} tokens: {_speedups(sides, times, times[0])}"


PARTS = {"large": large, "shapes": shapes, "experts": experts}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--tune", is_flag=True, help="Run the tuner first, instead of using the heuristic.")
def main(parts: tuple[str, ...], tune: bool) -> None:
    click.echo(torch.cuda.get_device_name())
    for part in parts or PARTS:
        for line in PARTS[part](tune):
            click.echo(line)


if __name__ == "__main__":
    main()
