"""From Hopper on, a kernel may start while the one before it still runs, which hides the cost of launching it."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this, a kernel may not touch memory."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def admit_next(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
