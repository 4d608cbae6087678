"""python -m tests.schemes.compile_for ARCHITECTURE: compiles every kernel for that GPU."""

import json
import re
import sys
from collections import Counter

import torch

from schemes import all_schemes, get_scheme
from schemes.codecs.scalar import gpu
from schemes.codecs.trellis.gpu import viterbi
from schemes.encoding import Statistics, encode
from schemes.hadamard.gpu import rotate_
from schemes.kernels import dispatch, repack
from schemes.kernels.architectures import ARCHITECTURES
from schemes.kernels.configs import GemmConfig
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.ops import split_k_counters
from scripts.compiling import compile_instead, prepared

CARD = ARCHITECTURES[sys.argv[1]]
ALIKE = "tcq2", "int4_g64", "int4_g128"  # They take the branches of others.
compiled = Counter()


def on_compiled(name, values, binary):
    constants = {key: value for key, value in values.items() if not torch.is_tensor(value)}
    assert binary.metadata.shared <= CARD.shared_memory, (name, constants, binary.metadata.shared)
    compiled[name] += 1
    if "Choice" in values:  # It is used as an index afterwards.
        values["Choice"].zero_()
    if name.endswith(("gemm_kernel", "gemv_kernel")) and getattr(values["X"], "dtype", None) != torch.float32:
        assert re.search("v_wmma|v_mfma|mma", binary.asm.get("amdgcn") or binary.asm["ptx"]), constants


def linear(scheme, rows, dtype, int8=False):
    columns = 1088 if scheme.output_transform else 1024  # Ragged tiles compile differently there.
    x = torch.zeros(rows, columns, dtype=dtype)
    dispatch.linear(x, prepared(scheme, 1, 192, columns, int8), x[0, :192], split_k_counters(x.device))


def experts(scheme, tokens, activation, int8=False):
    slots, topk_ids = torch.arange(4).int(), torch.zeros(tokens, 2).int()
    shapes = (256 + 256 * activation.gated, 256), (256, 256)
    banks = ([(prepared(scheme, 4, *shape, int8), slots)] for shape in shapes)
    x = torch.zeros(tokens, 256).bfloat16()
    dispatch.routed_experts(x, topk_ids.float(), topk_ids, Experts(*banks, slots, activation))


compile_instead(CARD, on_compiled)
for scheme in {repack.format_of(repack.scheme_key(s)): s for s in all_schemes() if s.name not in ALIKE}.values():
    # 16 and 128 rows take the widest and the tallest tiles. AMD's cards have no GEMV, and only the height varies.
    for rows in (128, 2048) if CARD.is_amd else (1, 16, 128, 2048):
        linear(scheme, rows, torch.bfloat16)
# The rest does not depend on the format's decoder, or on its search's constants.
rotated = get_scheme("rfa_rot")
for rows, dtype in ((16, torch.float16), (1, torch.bfloat16), (1, torch.float32)):
    linear(rotated, rows, dtype)
for scheme in (rotated, get_scheme("tcq4")):  # Also for the cards that leave one token to the GEMM.
    x, config = torch.zeros(1, 1024).bfloat16(), GemmConfig(16, 64, 128, 2, 2, 2)
    dispatch.triton.gemv(x, prepared(scheme, 1, 192, 1024), x[:, :192], config, None, split_k_counters(x.device))
for scheme, tokens in ((None, 1), (rotated, 1024)):
    experts(scheme, tokens, Activation())
for scheme in (rotated, get_scheme("rfi6"), get_scheme("tcq4")):
    linear(scheme, 2048, torch.bfloat16, int8=True)
    experts(scheme, 1024, Activation(), int8=True)
for kind in ("silu", "capped_silu", "gelu", "gelu_tanh", "situ", "relu2"):
    experts(rotated, 1, Activation(kind, 7.0, 1.702, 1.0))
gpu.pick_with_ldlq(torch.zeros(16, 16), torch.eye(16), torch.ones(16), rotated.values, torch.ones(2, 16))
rotate_(torch.zeros(4, 64))
for scheme in (rotated, get_scheme("rfi6"), get_scheme("mxfp4")):
    encode(scheme, torch.zeros(4, 64), Statistics(), backend="gpu")
viterbi(get_scheme("tcq4").codec.code, torch.zeros(1, 256).int())
print(json.dumps(compiled))
