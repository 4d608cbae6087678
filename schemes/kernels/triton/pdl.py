"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start early, which hides its launch latency."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait(PDL: tl.constexpr, SHORT: tl.constexpr) -> None:
    """Before this, a kernel may not touch memory.

    Only a short kernel lets the next one start: beside a long one, that would be spread unevenly over the
    SMs, and take up to half as long again.
    """
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)
        if SHORT:
            tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
