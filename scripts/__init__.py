"""Benchmarks and checks. Run them from the root of the repository."""
