"""Triton kernels, written once over a format's parameters. `ops` is the way in."""
