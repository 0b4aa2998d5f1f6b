"""An output may share memory with nothing that the kernel reads, but for an input that is the very same view."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from tilewright.kernels.arguments.gemm_args import GemmArgs
from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.operands import Role

_MOST_WORK: Any = 100_000  # the exact question is NP-hard; what takes longer than this counts as an overlap


def check_outputs(args: GemmArgs) -> None:
    tensors = {place: tensor for place, tensor in args.tensors().items() if tensor.numel() and not tensor.is_meta}
    for place in filter(tensors.__contains__, args.places(Role.OUT)):
        out, name = tensors[place], args.label(place)
        if _overlaps_itself(out):
            raise ArgumentError(f"Expected {name} to hold each element once, but got the strides {out.stride()}.")
        for other, tensor in tensors.items():
            in_place = _may_be_in_place(args, place, other) and out.data_ptr() == tensor.data_ptr()
            if other != place and not in_place and _overlap(out, tensor):
                raise ArgumentError(f"Expected {name} to share no memory with {args.label(other)}, but they overlap.")


def overlap_screen(args: GemmArgs, order: Sequence[int]) -> Callable[[Sequence[Any]], bool]:
    """Whether a later call of these shapes and strides needs `check_outputs`, from its addresses alone.

    `order` gives each operand's place among those addresses.
    """
    spans = {place: _end(tensor) - tensor.data_ptr() for place, tensor in args.tensors().items()}
    pairs = [
        (order[out], order[other], -spans[other], spans[out], 0 if _may_be_in_place(args, out, other) else None)
        for out in args.places(Role.OUT)
        for other in spans
        if other != out
    ]

    def ranges_meet(addresses: Sequence[Any]) -> bool:
        for out, other, least, most, harmless in pairs:
            if least < (distance := addresses[other] - addresses[out]) < most and distance != harmless:
                return True
        return False

    return ranges_meet


def _may_be_in_place(args: GemmArgs, out: int, other: int) -> bool:
    """Whether the operand at `other` is an input that has an output's own layout."""

    def layout(tensor: torch.Tensor) -> list[tuple[int, ...]]:
        axes = enumerate(zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True))
        return [(tensor.element_size(),), *((axis, extent, stride) for axis, (extent, stride) in axes if extent > 1)]

    if not Program.parse(args.program).allows_in_place:
        return False
    is_stored = args.siblings == 1 and args.roles[:out].count(Role.OUT) in Program.parse(args.program).stored
    return is_stored and args.roles[other] is Role.INPUT and layout(args.values[out]) == layout(args.values[other])


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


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
