"""Where launching meets torch's GPUs. Callers go through the module (`devices.f()`), so a test can stand in a card."""

from collections.abc import Callable
from functools import partial

import torch

from tilewright.kernels.posing.views import dense_strides
from tilewright.kernels.runtime.driver import describe, open_device

__all__ = ["allocator", "current_stream", "describe", "gpu_index", "open_device"]


def gpu_index(device: torch.device) -> int | None:
    """The driver's number for a torch device, or None if it is no NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _public_stream(index: int) -> int:
    return torch.cuda.current_stream(index).cuda_stream


# The raw handle of torch's current stream on a GPU. The private getter builds no Stream object, and CPU builds lack it.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def allocator(device: torch.device, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """A function that makes an uninitialised dense tensor, from the current stream's pool."""
    anywhere = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    # Inductor's way to allocate on the current device skips the dispatcher, which is a fifth of a call's host time.
    here = partial(torch._C._dynamo.guards._empty_strided_cuda, tuple(shape), dense_strides(shape), dtype)  # type: ignore[attr-defined]
    if torch.cuda.device_count() == 1:
        return here
    index, current_device = device.index, torch._C._cuda_getDevice
    return lambda: here() if current_device() == index else anywhere()
