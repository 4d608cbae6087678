"""After the warm-up, no number of tokens needs another kernel."""

import inspect

import pytest
import torch
import triton

from schemes import get_scheme
from schemes.kernels import dispatch, ops
from schemes.kernels.hopper import launchers
from schemes.kernels.moe import Activation, Experts
from schemes.nn import QuantizedExperts, QuantizedLinear
from schemes.warmup import token_counts, warm_up
from scripts.compiling import prepared

KERNELS = [name for name in vars(dispatch.triton) if name.endswith("_kernel")]


class Recorder:
    """Stands in for a kernel, and keeps what Triton would compile it for."""

    def __init__(self, name, seen):
        self.name, self.seen = name, seen
        names = inspect.signature(getattr(dispatch.triton, name).fn).parameters
        self.runtime = [at for at, own in enumerate(names) if own in ("m", "pairs", "tiles")]

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            arguments = [tuple(own.block_shape) if hasattr(own, "block_shape") else own for own in arguments]
            kept = (getattr(value, "dtype", value) for at, value in enumerate(arguments) if at not in self.runtime)
            self.seen.add((self.name, *kept, *options.items()))

        return launch


@pytest.mark.parametrize("int8", [False, True])
def test_the_counts_reach_every_kernel(monkeypatch, int8):
    seen, scheme, most = set(), get_scheme("tcq3"), 4500
    for name in KERNELS:
        monkeypatch.setattr(dispatch.triton, name, Recorder(name, seen))
    packed, slots = prepared(scheme, 1, 64, 64, int8), torch.zeros(96).int()
    experts = Experts([(prepared(scheme, 1, 128, 64, int8), slots)], [(packed, slots)], slots, Activation())

    def kernels(counts):
        seen.clear()
        for count in counts:
            x, ids = torch.empty(count, 64), torch.empty(count, 5).int()
            dispatch.linear(x, packed, None, ops.split_k_counters(x.device))
            dispatch.routed_experts(x, ids.float(), ids, experts)
        return set(seen)

    assert kernels(token_counts(most)) == kernels(range(1, most + 1)) > kernels([1, most])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "int8"), [("rfa_rot", False), ("tcq3", True)])
def test_nothing_compiles_afterwards(monkeypatch, name, int8):
    scheme, parts = get_scheme(name), ("gate", "up", "down")
    with torch.device("cuda"):
        linear = QuantizedLinear(scheme, 1280, 2560)
        schemes = {(expert, part): scheme for expert in range(8) for part in parts}
        experts = QuantizedExperts(schemes, [True] * 8, 1280, 256, Activation(), torch.bfloat16)
    for module, top_k in ((linear, 0), (experts, 2)):
        module.repack(int8)
        warm_up(module, torch.bfloat16, 700, top_k)
    compiled, in_cuda = [], launchers._kernel.cache_info().misses
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for count in range(1, 701):
        x = torch.randn(count, 1280, dtype=torch.bfloat16, device="cuda")
        weights, ids = torch.rand(count, 8, device="cuda").topk(2)
        linear(x), experts(x, weights, ids.int())
    assert not compiled and launchers._kernel.cache_info().misses == in_cuda
    experts(x, weights.to(torch.float16 if int8 else torch.float64), ids)  # A new dtype compiles, so the hook works.
    assert compiled
