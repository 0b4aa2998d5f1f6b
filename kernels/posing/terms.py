"""A call's arguments as named operands and one formula. torch.compile traces this module, on its own tensors.

Operands are named as their slots, but for the inputs of the epilogue, which come last and in the formula's order.
A formula is the text of a program that knows only which of its inputs are numbers: `pose` fills in the rest.
"""

from collections.abc import Mapping
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.function import Epilogue, Recipe
from tilewright.kernels.epilogue.program import NUMBER, Input, InputKind
from tilewright.kernels.epilogue.trace import Activation, trace
from tilewright.kernels.errors import ShapeError
from tilewright.kernels.problem import SCALE_BLOCK

Operands = Mapping[str, Any]  # tensors or views, and numbers

INPUT = "input "  # starts the name of each input of the epilogue
_TENSOR = Input(InputKind.MATRIX, DType.FP32)


def is_number(value: Any) -> bool:
    return isinstance(value, float) or not hasattr(value, "shape")  # NumPy's doubles have a shape


def inputs_of(operands: Operands) -> list[Any]:
    return [value for name, value in operands.items() if name.startswith(INPUT)]


def default_out_dtype(dtype: DType, operands: Operands) -> DType:
    scaled = f"{INPUT}scale_a" in operands or f"{INPUT}scale_b" in operands
    return DType.BF16 if dtype is DType.INT8 and scaled else dtype.product


def compose(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    bias: Any = None,
    activation: Activation | str | None = None,
    epilogue: Epilogue | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    offsets: Any = None,
    gated: bool = False,
) -> tuple[str, dict[str, Any], int, bool]:
    """The formula, the operands, the number of outputs, and whether those go back as a tuple."""
    b, b_up = _halves(b) if gated else (b, None)
    operands = {"a": a, "b": b, "b_up": b_up, "offsets": offsets}
    if offsets is not None:
        bias, scale_a, scale_b = _by_group(a, b, offsets, bias, scale_a, scale_b)
    if (scale_a is not None or scale_b is not None) and _are_block_scales(a, b, scale_a, scale_b, offsets):
        operands.update(scale_a=scale_a, scale_b=scale_b)
        scale_a = scale_b = None
    if c is None or _is(beta, 0):  # and then c is never read
        c, beta = None, 1
    terms = {"scale_a": scale_a, "scale_b": scale_b, "c": c, "bias": bias}
    terms.update(alpha=None if _is(alpha, 1) else alpha, beta=None if _is(beta, 1) else beta)
    terms = {name: value for name, value in terms.items() if value is not None}

    values = (*terms.values(), *(() if epilogue is None else epilogue.values))
    recipe = None if epilogue is None else epilogue.recipe
    numbers = tuple([is_number(value) for value in values])
    formula, order, names, outputs, returns_tuple = formula_for(tuple(terms), numbers, activation, gated, recipe)
    operands = {name: value for name, value in operands.items() if value is not None}
    for name, place in zip(names, order, strict=True):
        operands[name] = values[place]
    return formula, operands, outputs, returns_tuple


def formula_for(
    terms: tuple[str, ...], numbers: tuple[bool, ...], activation: str | None, gated: bool, recipe: Recipe | None
) -> tuple[str, tuple[int, ...], tuple[str, ...], int, bool]:
    """The formula, the places and names of the inputs that it reads, and its outputs as `compose` gives them."""
    inputs = tuple([NUMBER if number else _TENSOR for number in numbers])
    program, order, returns_tuple = trace(terms, inputs, activation, gated, recipe)
    names = [*terms, *(f"{name} of the epilogue" for name in (recipe[1] if recipe else ()))]
    return program.text, order, tuple([INPUT + names[place] for place in order]), program.outputs, returns_tuple


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
formula_for._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is(value: Any, number: int) -> bool:
    return is_number(value) and value == number


def _halves(b: Any) -> tuple[Any, Any]:
    if len(b.shape) < 2 or b.shape[-1] % 2:
        raise ShapeError(f"Expected a gate's weight and as many rows more, but got the shape {tuple(b.shape)[::-1]}.")
    n = b.shape[-1] // 2
    return b.narrow(-1, 0, n), b.narrow(-1, n, n)


def _by_group(a: Any, b: Any, offsets: Any, bias: Any, scale_a: Any, scale_b: Any) -> tuple[Any, Any, Any]:
    """torch's shapes for what differs between groups, as shapes that broadcast against (groups, M, N)."""
    if len(a.shape) != 2 or len(b.shape) < 2 or len(offsets.shape) != 1:
        return bias, scale_a, scale_b  # the check of shapes will say what is wrong
    groups, m, n = offsets.shape[0], a.shape[0], b.shape[-1]
    bias = _reshaped(bias, (groups, n), (groups, 1, n))
    if len(b.shape) == 3:
        return bias, _reshaped(scale_a, (m,), (m, 1)), _reshaped(scale_b, (groups, n), (groups, 1, n))
    return bias, _reshaped(scale_a, (groups * m,), (groups, m, 1)), _reshaped(scale_b, (groups * n,), (groups, 1, n))


def _reshaped(value: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    fits = not is_number(value) and len(value.shape) == len(old) and tuple(value.shape) == old
    return value.reshape(*new) if fits else value


def _are_block_scales(a: Any, b: Any, scale_a: Any, scale_b: Any, offsets: Any) -> bool:
    if len(a.shape) < 2 or len(b.shape) < 2:
        raise ShapeError(f"Expected matrices to scale, but got the shapes {tuple(a.shape)} and {tuple(b.shape)}.")
    m, k, n = a.shape[-2], a.shape[-1], b.shape[-1]
    of_a, of_b = (() if is_number(scale) else tuple(scale.shape[-2:]) for scale in (scale_a, scale_b))
    if (all(extent == 1 for extent in of_a) or of_a == (m, 1)) and (
        all(extent == 1 for extent in of_b) or of_b == (1, n)
    ):
        return False
    k_blocks, n_blocks = (k + SCALE_BLOCK - 1) // SCALE_BLOCK, (n + SCALE_BLOCK - 1) // SCALE_BLOCK
    if of_a == (m, k_blocks) and of_b == (k_blocks, n_blocks):
        return True
    by_group = ""
    if offsets is not None and len(offsets.shape) == 1:
        groups = offsets.shape[0]
        shapes = f"({m},) and ({groups}, {n})" if len(b.shape) == 3 else f"({groups * m},) and ({groups * n},)"
        by_group = f"of shapes {shapes} (for each group), "
    raise ShapeError(
        f"Expected scale_a and scale_b of one element each (per tensor), of shapes ({m}, 1) and (1, {n}) (per row and "
        f"column), {by_group}or of shapes ({m}, {k_blocks}) and ({k_blocks}, {n_blocks}) (per block), "
        f"but got {of_a} and {of_b}."
    )
