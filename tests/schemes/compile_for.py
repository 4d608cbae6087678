"""python compile_for.py TARGET: runs the launchers with every launch turned into a compilation for that GPU."""

import json
import re
import sys
from collections import Counter

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from schemes import all_schemes, get_scheme
from schemes.codecs.scalar import gpu
from schemes.codecs.trellis.gpu import viterbi
from schemes.encoding import Statistics, encode
from schemes.hadamard.gpu import rotate_
from schemes.kernels import configs, dispatch, repack
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.ops import split_k_counters
from schemes.nn import Bank

TARGETS = {
    "gfx1201": (GPUTarget("hip", "gfx1201", 32), 64 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
}
TARGET, SHARED_MEMORY = TARGETS[sys.argv[1]]
ALIKE = "tcq2", "tcq5"  # They take the same branches as tcq4 and tcq3.
compiled = Counter()


def compile_instead(kernel, *arguments, grid, warmup, **options):
    arguments += (options.pop("PDL"),) if "PDL" in options else ()
    values = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {
        n: "constexpr" if n in constants else mangle_type(v) if torch.is_tensor(v) else "i32" for n, v in values.items()
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    binary = triton.compile(ASTSource(kernel, signature, constants, aligned), target=TARGET, options=options)
    assert binary.metadata.shared <= SHARED_MEMORY, (kernel.__name__, constants, binary.metadata.shared)
    compiled[kernel.__name__] += 1
    if "Choice" in values:  # It is used as an index afterwards.
        values["Choice"].zero_()
    if kernel.__name__ == "gemm_kernel" and values["X"].dtype != torch.float32:
        assert re.search("v_wmma|v_mfma|mma", binary.asm.get("amdgcn") or binary.asm["ptx"]), constants


def prepared(scheme, count, rows, columns):
    return repack.prepare(scheme, Bank(scheme, count, (rows, columns), torch.bfloat16).staged, columns)


def linear(scheme, rows, dtype):
    columns = 1088 if scheme.output_transform else 1024  # Ragged tiles compile differently there.
    x = torch.zeros(rows, columns, dtype=dtype)
    dispatch.linear(x, prepared(scheme, 1, 192, columns), x[0, :192], split_k_counters(x.device))


def experts(scheme, tokens, activation):
    slots, topk_ids = torch.arange(4).int(), torch.zeros(tokens, 2).int()
    banks = ([(prepared(scheme, 4, *shape), slots)] for shape in ((512, 256), (256, 256)))
    x = torch.zeros(tokens, 256).bfloat16()
    dispatch.routed_experts(x, topk_ids.float(), topk_ids, Experts(*banks, slots, activation))


JITFunction.run = compile_instead
dispatch.vendor = configs.vendor = lambda device: {"hip": "amd", "cuda": "nvidia"}[TARGET.backend]
dispatch.has_pdl = lambda device: TARGET.backend == "cuda"
dispatch.has_wgmma = lambda device: True
for scheme in {repack.format_of(repack.scheme_key(s)): s for s in all_schemes() if s.name not in ALIKE}.values():
    linear(scheme, 1, torch.bfloat16)
    linear(scheme, 2048, torch.bfloat16)
# The rest does not depend on the format's decoder, or on its search's constants.
rotated = get_scheme("rfa_rot")
for rows, dtype in ((16, torch.float16), (64, torch.bfloat16), (1, torch.float32)):
    linear(rotated, rows, dtype)
for scheme, tokens in ((None, 1), (rotated, 1024)):
    experts(scheme, tokens, Activation())
for kind in ("silu", "capped_silu", "gelu", "gelu_tanh", "situ"):
    experts(rotated, 1, Activation(kind, 7.0, 1.702, 1.0))
gpu.pick_with_ldlq(torch.zeros(16, 16), torch.eye(16), torch.ones(16), rotated.values, torch.ones(2, 16))
rotate_(torch.zeros(4, 64))
for scheme in (rotated, get_scheme("rfi6"), get_scheme("mxfp4")):
    encode(scheme, torch.zeros(4, 64), Statistics(), backend="gpu")
viterbi(get_scheme("tcq4").codec.code, torch.zeros(1, 256).int())
print(json.dumps(compiled))
