"""Matrix multiplication for PyTorch, on generated and tuned kernels: `import tilewright.operators as ops`."""

from tilewright.operators.settings import GlobalOptions, options

__all__ = ["GlobalOptions", "options"]
