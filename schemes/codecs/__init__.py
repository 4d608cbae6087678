"""A codec stores a matrix as tensors, and decodes them again."""
