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
from schemes.kernels.architectures import ARCHITECTURES
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.ops import split_k_counters
from schemes.nn import Bank

CARD = ARCHITECTURES[sys.argv[1]]
TARGET = GPUTarget(*(("hip", CARD.name) if CARD.is_amd else ("cuda", int(CARD.name[2:]))), CARD.warp_size)
ALIKE = "tcq2", "int4_g64", "int4_g128"  # They take the branches of others.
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
    assert binary.metadata.shared <= CARD.shared_memory, (kernel.__name__, constants, binary.metadata.shared)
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
    banks = ([(prepared(scheme, 4, *shape), slots)] for shape in ((256 + 256 * activation.gated, 256), (256, 256)))
    x = torch.zeros(tokens, 256).bfloat16()
    dispatch.routed_experts(x, topk_ids.float(), topk_ids, Experts(*banks, slots, activation))


JITFunction.run = compile_instead
dispatch.vendor = configs.vendor = lambda device: {"hip": "amd", "cuda": "nvidia"}[TARGET.backend]
dispatch.architecture = configs.architecture = lambda device: CARD
dispatch.has_pdl = lambda device: not CARD.is_amd and TARGET.arch >= 90
dispatch.has_wgmma = lambda device: CARD.name == "sm90"
for scheme in {repack.format_of(repack.scheme_key(s)): s for s in all_schemes() if s.name not in ALIKE}.values():
    # 16 and 128 rows take the widest and the tallest tiles. On AMD's cards only their height varies.
    for rows in (128, 2048) if CARD.is_amd else (16, 128, 2048):
        linear(scheme, rows, torch.bfloat16)
# The rest does not depend on the format's decoder, or on its search's constants.
rotated = get_scheme("rfa_rot")
for rows, dtype in ((16, torch.float16), (1, torch.bfloat16), (1, torch.float32)):
    linear(rotated, rows, dtype)
for scheme, tokens in ((None, 1), (rotated, 1024)):
    experts(scheme, tokens, Activation())
for kind in ("silu", "capped_silu", "gelu", "gelu_tanh", "situ", "relu2"):
    experts(rotated, 1, Activation(kind, 7.0, 1.702, 1.0))
gpu.pick_with_ldlq(torch.zeros(16, 16), torch.eye(16), torch.ones(16), rotated.values, torch.ones(2, 16))
rotate_(torch.zeros(4, 64))
for scheme in (rotated, get_scheme("rfi6"), get_scheme("mxfp4")):
    encode(scheme, torch.zeros(4, 64), Statistics(), backend="gpu")
viterbi(get_scheme("tcq4").codec.code, torch.zeros(1, 256).int())
print(json.dumps(compiled))
