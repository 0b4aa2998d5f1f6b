"""What the kernels of TMA architectures share: a pipeline, loaders, schedulers and epilogue ops, and their assembly."""
