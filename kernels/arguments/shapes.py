"""Whether the operands' shapes fit together, and the shape of the result. Extents may be symbolic."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from tilewright.kernels.arguments.gemm_args import GemmArgs, is_number
from tilewright.kernels.errors import ShapeError
from tilewright.kernels.operands import MATRIX_AXES, Role
from tilewright.kernels.problem import Grouping

Shape = tuple[int, ...]

_SCALED = {Role.SCALE_A: Role.A, Role.SCALE_B: Role.B}


def result_shape(args: GemmArgs) -> Shape:
    """It raises unless every operand fits."""
    a, b, grouping = tuple(args.a.shape), tuple(args.b.shape), args.grouping
    if len(a) < 2 or len(b) < 2:
        raise ShapeError(f"Expected a and b to be matrices or batches of them, but got the shapes {a} and {b}.")
    if a[-1] != b[-2]:
        raise ShapeError(f"Expected as many columns in a as rows in b, but got the shapes {a} and {b}.")
    batch = _batch(a, b) if grouping is Grouping.NONE else _groups(a, b, tuple(args.first(Role.OFFSETS).shape))
    whole = (*batch, a[-2], b[-1])
    result = whole[1:] if grouping is Grouping.M else whole

    for place, tensor in args.tensors().items():
        role, name, shape = args.roles[place], args.label(place), tuple(tensor.shape)
        if role is Role.B and shape != b:
            raise ShapeError(f"Expected the gate and up weights to have one shape, but got {b} and {shape}.")
        if role is Role.OUT and shape != result:
            raise ShapeError(f"Expected {name} to have the result's shape {result}, but got {shape}.")
        if role is Role.INPUT and not _broadcasts(shape, whole):
            raise ShapeError(f"Expected the {name} to broadcast to the shape {whole}, but got {shape}.")
        if role in _SCALED and not _broadcasts(shape[:-2], (scaled := tuple(args.first(_SCALED[role]).shape))[:-2]):
            raise ShapeError(f"Expected {name} to have the batch of its operand {scaled}, but got {shape}.")
    return result


def are_block_scales(given: Mapping[str, Any]) -> bool:
    """Whether a call's `scale_a` and `scale_b` go by block. Scales that go by nothing known raise."""
    a, b, offsets = tuple(given["a"].shape), tuple(given["b"].shape), given.get("offsets")
    if len(a) < 2 or len(b) < 2:
        raise ShapeError(f"Expected matrices to scale, but got the shapes {a} and {b}.")
    m, n, extents = a[-2], b[-1], {"m": a[-2], "n": b[-1], "k": a[-1]}
    scales = (given.get("scale_a", 1.0), given.get("scale_b", 1.0))
    of_a, of_b = [() if is_number(scale) else tuple(scale.shape[-2:]) for scale in scales]
    if (all(extent == 1 for extent in of_a) or of_a == (m, 1)) and (
        all(extent == 1 for extent in of_b) or of_b == (1, n)
    ):
        return False
    a_blocks, b_blocks = [
        tuple([axis.elements(extents[axis.extent]) for axis in MATRIX_AXES[role] if axis is not None])
        for role in (Role.SCALE_A, Role.SCALE_B)
    ]
    if of_a == a_blocks and of_b == b_blocks:
        return True
    by_group = ""
    if offsets is not None and len(offsets.shape) == 1:
        groups = offsets.shape[0]
        shapes = f"({m},) and ({groups}, {n})" if len(b) == 3 else f"({groups * m},) and ({groups * n},)"
        by_group = f"of shapes {shapes} (for each group), "
    raise ShapeError(
        f"Expected scale_a and scale_b of one element each (per tensor), of shapes ({m}, 1) and (1, {n}) (per row and "
        f"column), {by_group}or of shapes {a_blocks} and {b_blocks} (per block), but got {of_a} and {of_b}."
    )


def _batch(a: Shape, b: Shape) -> Shape:
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(left != 1 and right != 1 and left != right for left, right in pairs):
        raise ShapeError(f"Expected the batches of a and b to broadcast, but got the shapes {a} and {b}.")
    return tuple(right if left == 1 else left for left, right in pairs)


def _groups(a: Shape, b: Shape, offsets: Shape) -> Shape:
    if len(a) != 2 or len(b) > 3:
        raise ShapeError(f"Expected a grouped a of 2 dimensions and b of 2 or 3, but got the shapes {a} and {b}.")
    if len(offsets) != 1 or (len(b) == 3 and offsets[0] != b[0]):
        raise ShapeError(f"Expected one offset for each group, but got offsets of shape {offsets} and b of shape {b}.")
    return offsets


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent == 1 or extent == wanted for extent, wanted in pairs)
