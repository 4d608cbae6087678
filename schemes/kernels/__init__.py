"""GEMM kernels: x [M, K] times weights [N, K], for M tokens, N out_features, K in_features. `ops` is the way in."""
