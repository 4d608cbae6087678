"""python compile_viterbi.py BACKEND ARCHITECTURE WARP_SIZE BITS...: compiles the trellis search for that GPU."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from schemes import get_scheme
from schemes.codecs.trellis.gpu import viterbi

backend, architecture, warp_size, *widths = (int(word) if word.isdigit() else word for word in sys.argv[1:])


def compile_instead(kernel, *arguments, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr}
    signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in values.items()}
    binary = triton.compile(
        ASTSource(kernel, signature, constants), GPUTarget(backend, architecture, warp_size), options
    )
    # The search is several times slower if a state's edges, on the second of five axes, lie in different threads.
    spreads = re.findall(r"(?:threadsPerWarp|warpsPerCTA) = \[\d+, (\d+), \d+, \d+, \d+\]", binary.asm["ttgir"])
    assert set(spreads) == {"1"}, constants


JITFunction.run = compile_instead
torch.version.hip = "7.0" if backend == "hip" else None
torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=1, warp_size=warp_size)
for bits in widths:
    with patch.object(torch.Tensor, "is_cuda", True):
        viterbi(get_scheme(f"tcq{bits}").codec.code, torch.zeros(2, 256).int())
