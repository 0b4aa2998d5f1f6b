"""The family's device code. `gemm.cuh` is the place to start reading."""
