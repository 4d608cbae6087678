import triton
import triton.language as tl


@triton.jit
def hadamard32(x: tl.tensor) -> tl.tensor:
    """The orthonormal Hadamard transform of each row of a float32 [rows, 32] tile."""
    rows: tl.constexpr = x.shape[0]
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, [rows, 16, 2]))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), [0, 2, 1]), [rows, 32])
    return x * 32**-0.5
