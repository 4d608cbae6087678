"""CUDA kernels for 4-bit tables on Hopper cards, compiled at run time. Everything else goes through Triton."""
