"""The orthonormal Hadamard transform on runs of 32 features, for each backend."""
