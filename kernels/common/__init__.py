"""The helper kernels, which any family may launch around its GEMM."""
