"""Other ways to run a problem, which race our kernels: cuBLASLt and torch.compile."""
