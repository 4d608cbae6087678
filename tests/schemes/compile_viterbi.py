"""python -m tests.schemes.compile_viterbi ARCHITECTURE BITS...: compiles the trellis search for that GPU."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

from schemes import get_scheme
from schemes.codecs.trellis.gpu import viterbi
from schemes.kernels.architectures import ARCHITECTURES
from scripts.compiling import compile_instead

CARD, WIDTHS = ARCHITECTURES[sys.argv[1]], sys.argv[2:]


def on_compiled(name, values, binary):
    # The search is several times slower if a state's edges, on the second of five axes, lie in different threads.
    spreads = re.findall(r"(?:threadsPerWarp|warpsPerCTA) = \[\d+, (\d+), \d+, \d+, \d+\]", binary.asm["ttgir"])
    assert set(spreads) == {"1"}, values["BITS"]
    # Its costs are subnormal floats, which must not be flushed to zero.
    if CARD.is_amd:
        assert ".amdhsa_float_denorm_mode_32 3" in binary.asm["amdgcn"]
    else:
        assert "fma.rn.f32" in binary.asm["ptx"]
        assert ".ftz" not in binary.asm["ptx"]


compile_instead(CARD, on_compiled)
torch.version.hip = "7.0" if CARD.is_amd else None
torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=1, warp_size=CARD.warp_size)
for bits in WIDTHS:
    with patch.object(torch.Tensor, "is_cuda", True):
        viterbi(get_scheme(f"tcq{bits}").codec.code, torch.zeros(9, 256).int())
