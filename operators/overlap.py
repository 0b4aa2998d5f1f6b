"""An output may share memory with nothing that the kernel reads, but for an input that is the very same view."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands
from tilewright.operators.form import tensors_of

_MOST_WORK: Any = 100_000  # the exact question is NP-hard; what takes longer than this counts as an overlap


def check_outputs(operands: Operands) -> None:
    tensors = {name: tensor for name, tensor in tensors_of(operands).items() if tensor.numel() and not tensor.is_meta}
    for slot in filter(tensors.__contains__, OUT_SLOTS):
        out = tensors[slot]
        if _overlaps_itself(out):
            raise ArgumentError(f"Expected {slot} to hold each element once, but got the strides {out.stride()}.")
        for name, other in tensors.items():
            if name != slot and _overlap(out, other) and not (name.startswith(INPUT) and _same_view(out, other)):
                raise ArgumentError(f"Expected {slot} to share no memory with {name}, but they overlap.")


def overlap_screen(operands: Operands) -> Callable[[Sequence[Any]], bool]:
    """For later values with these shapes and strides: whether an output's range of addresses meets another tensor's."""
    places = {name: place for place, name in enumerate(operands)}
    spans = {places[name]: _end(tensor) - tensor.data_ptr() for name, tensor in tensors_of(operands).items()}
    pairs = [(places[slot], other) for slot in OUT_SLOTS if slot in places for other in spans if other != places[slot]]
    return lambda values: any(
        -spans[other] < values[other].data_ptr() - values[out].data_ptr() < spans[out] for out, other in pairs
    )


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def _same_view(out: torch.Tensor, other: torch.Tensor) -> bool:
    def layout(tensor: torch.Tensor) -> list[tuple[int, int, int]]:
        axes = zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True)
        return [(place, extent, stride) for place, (extent, stride) in enumerate(axes) if extent > 1]

    return (out.data_ptr(), out.element_size(), layout(out)) == (other.data_ptr(), other.element_size(), layout(other))


def _overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.data_ptr() >= _end(right) or right.data_ptr() >= _end(left):
        return False
    import numpy as np  # two column blocks of one buffer interleave without overlapping, and NumPy can tell

    try:
        return np.shares_memory(np.asarray(_described(left)), np.asarray(_described(right)), max_work=_MOST_WORK)
    except np.exceptions.TooHardError:
        return True


def _end(tensor: torch.Tensor) -> int:
    last = sum([(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _described(tensor: torch.Tensor) -> SimpleNamespace:
    """The tensor's addresses as NumPy reads them. Its memory is never touched."""
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{size}"}
    return SimpleNamespace(__array_interface__={"version": 3, "data": (tensor.data_ptr(), True), **layout})
