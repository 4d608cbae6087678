"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start early, which hides its launch latency."""

import triton
import triton.language as tl

# A kernel that TRIGGERS lets the next one start beside it. A GEMM that starts so is spread unevenly over the SMs,
# and takes up to half as long again, unless its tiles are too large to crowd.
OFF, WAITS, TRIGGERS = range(3)
_TRIGGERS = tl.constexpr(TRIGGERS)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read only what the kernel before it does not write."""
    if PDL > 0:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)
    if PDL == _TRIGGERS:
        pdl_trigger(PDL)


@triton.jit
def pdl_trigger(PDL: tl.constexpr) -> None:
    """Only after `pdl_wait`. Once every program is past this, the next kernel may start."""
    if PDL > 0:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
