"""Finds the fastest tile sizes for the shapes that one parallel layout runs."""
