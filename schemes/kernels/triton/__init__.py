"""The Triton kernels, written once over a format's compile-time constants."""
