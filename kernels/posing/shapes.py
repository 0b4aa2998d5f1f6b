"""Whether the operands' shapes fit together, and the shape of the result. Extents may be symbolic."""

from collections.abc import Sequence
from itertools import zip_longest

from tilewright.kernels.errors import ShapeError
from tilewright.kernels.operands import OUT_SLOTS
from tilewright.kernels.posing.terms import INPUT, Operands, is_number
from tilewright.kernels.problem import Grouping

Shape = tuple[int, ...]


def grouping_of(operands: Operands) -> Grouping:
    if "offsets" not in operands:
        return Grouping.NONE
    return Grouping.M if len(operands["b"].shape) == 3 else Grouping.K


def result_shape(operands: Operands) -> Shape:
    """For matrices and batches of them. It raises unless every operand fits."""
    shapes = {name: tuple(value.shape) for name, value in operands.items() if not is_number(value)}
    a, b = shapes["a"], shapes["b"]
    if len(a) < 2 or len(b) < 2:
        raise ShapeError(f"Expected a and b to be matrices or batches of them, but got the shapes {a} and {b}.")
    if a[-1] != b[-2]:
        raise ShapeError(f"Expected as many columns in a as rows in b, but got the shapes {a} and {b}.")
    if shapes.get("b_up", b) != b:
        raise ShapeError(f"Expected the gate and up weights to have one shape, but got {b} and {shapes['b_up']}.")
    grouping = grouping_of(operands)
    batch = _batch(a, b) if grouping is Grouping.NONE else _groups(a, b, shapes["offsets"])
    whole = (*batch, a[-2], b[-1])
    result = whole[1:] if grouping is Grouping.M else whole

    for name, shape in shapes.items():
        if name in OUT_SLOTS and shape != result:
            raise ShapeError(f"Expected {name} to have the result's shape {result}, but got {shape}.")
        if name.startswith(INPUT) and not _broadcasts(shape, whole):
            raise ShapeError(f"Expected the {name} to broadcast to the shape {whole}, but got {shape}.")
        if name in ("scale_a", "scale_b") and not _broadcasts(shape[:-2], shapes[name[-1]][:-2]):
            raise ShapeError(f"Expected {name} to have the batch of its operand {shapes[name[-1]]}, but got {shape}.")
    return result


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
