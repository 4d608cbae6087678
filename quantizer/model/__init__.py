"""A checkpoint read through its family: fused groups and parallel geometry."""
