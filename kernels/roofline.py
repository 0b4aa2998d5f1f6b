"""`rounded_max` lives in `gpu.py`."""

from tilewright.kernels.gpu import rounded_max

__all__ = ["rounded_max"]
