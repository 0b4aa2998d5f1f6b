"""Where launching meets torch's GPUs. Callers go through the module (`devices.f()`), so a test can stand in a card."""

from collections.abc import Callable

import torch

from tilewright.kernels.runtime.driver import describe, open_device

__all__ = ["current_stream", "describe", "gpu_index", "open_device"]


def gpu_index(device: torch.device) -> int | None:
    """The driver's number for a torch device, or None if it is no NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The raw handle of torch's current stream on a GPU. The private getter builds no Stream object, and CPU builds lack it.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
