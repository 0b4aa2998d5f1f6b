"""The functions of epilogues. Each takes traced values and torch tensors, and the elementwise ones numbers too."""

from collections.abc import Callable
from operator import index
from typing import Any

from tilewright.kernels.epilogue.value import Value, apply
from tilewright.kernels.errors import EpilogueTypeError, EpilogueValueError

__all__ = [
    "abs", "ceil", "clamp", "column_index", "column_logsumexp", "column_max", "column_sum", "cos", "erf",
    "even_columns", "exp", "exp2", "expm1", "floor", "gelu", "gelu_tanh", "leaky_relu", "log", "log1p", "maximum",
    "minimum", "ndtr", "partial_sums", "partner", "relu", "repeat", "rotate", "rotate_half", "round", "row_index",
    "row_logsumexp", "row_max", "row_sum", "row_sumexp", "rsqrt", "sigmoid", "silu", "sin", "softplus", "sqrt", "tanh",
    "total", "where",
]  # fmt: skip


def _apply(op: str, *operands: Any) -> Any:
    for operand in operands:
        if isinstance(operand, Value):
            return apply(op, *operands)
    from tilewright.kernels.epilogue import on_torch  # only here, since compile workers do without torch

    return on_torch.apply(op, *operands)


def _unary(op: str, doc: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return Value(x._tape, (op, x._place)) if isinstance(x, Value) else _apply(op, x)

    function.__name__, function.__qualname__, function.__doc__ = op, op, doc
    return function


abs = _unary("abs", "The absolute value.")
floor = _unary("floor", "The integer at or below x.")
ceil = _unary("ceil", "The integer at or above x.")
round = _unary("round", "The nearest integer; a tie goes to the even one.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
exp = _unary("exp", "e to the power x.")
exp2 = _unary("exp2", "2 to the power x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
ndtr = _unary("ndtr", "The standard normal distribution function.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
softplus = _unary("softplus", "log(1 + exp(x)), without overflow.")
relu = _unary("relu", "maximum(x, 0).")
gelu = _unary("gelu", "x times the standard normal distribution function of x.")
gelu_tanh = _unary("gelu_tanh", "GELU's approximation by tanh, as in GPT-2.")
silu = _unary("silu", "x * sigmoid(x).")

row_sum = _unary("row_sum", "Each row's sum, as an output of shape (M, 1).")
even_columns = _unary("even_columns", "Every other column from the first, as an output of shape (M, ceil(N / 2)).")
row_max = _unary("row_max", "Each row's maximum, as an output of shape (M, 1).")
row_logsumexp = _unary("row_logsumexp", "log(sum(exp(x))) of each row, without overflow, as an output of shape (M, 1).")
row_sumexp = _unary("row_sumexp", "The sum of exp(x - the row's maximum) of each row, as an output of shape (M, 1).")
column_sum = _unary("column_sum", "Each column's sum, as an output of shape (1, N).")
column_max = _unary("column_max", "Each column's maximum, as an output of shape (1, N).")
column_logsumexp = _unary("column_logsumexp", "log(sum(exp(x))) of each column, as an output of shape (1, N).")
partial_sums = _unary("partial_sums", "The sum of every 16 columns of each row, as an output for `total` to read.")
total = _unary("total", "Each row's sum, from an input that holds the `partial_sums` of an (M, K) matrix.")


def minimum(x: Any, y: Any) -> Any:
    """The lesser of the two, or NaN if either is."""
    return _apply("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    """The greater of the two, or NaN if either is."""
    return _apply("maximum", x, y)


def where(condition: Any, x: Any, y: Any) -> Any:
    """x where the condition holds or is not zero, and y elsewhere."""
    if isinstance(condition, int | float):
        return x if condition else y
    return _apply("where", condition, x, y)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """x, kept between the bounds that are given."""
    if min is None and max is None:
        raise EpilogueTypeError("Expected clamp to have a min or a max, but got neither.")
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """x where it is positive, and x * negative_slope elsewhere."""
    return where(x > 0, x, x * negative_slope)


def row_index(acc: Any) -> Any:
    """Each element's row in its matrix, from 0."""
    return Value(acc._tape, ("row_index",)) if isinstance(acc, Value) else _apply("row_index", acc)


def column_index(acc: Any) -> Any:
    """Each element's column, from 0."""
    return Value(acc._tape, ("column_index",)) if isinstance(acc, Value) else _apply("column_index", acc)


def partner(x: Any, distance: int) -> Any:
    """x at the column `distance` away, within each run of twice as many columns."""
    return _over_columns("partner", x, distance)


def rotate_half(x: Any, distance: int) -> Any:
    """`partner`, negated in the first half of each run."""
    return _over_columns("rotate_half", x, distance)


def repeat(table: Any, period: int, like: Any) -> Any:
    """An input of `period` columns, repeated until it is as wide as `like`."""
    return _over_columns("repeat", table, period, like)


def rotate(x: Any, cos: Any, sin: Any, head_size: int, interleaved: bool = False) -> Any:
    """A rotary embedding of each head, by inputs of `head_size` columns. Pairs are half a head apart, or neighbours."""
    if index(head_size) % 2:
        raise EpilogueValueError(f"Expected an even head size, but got {head_size}.")
    turned = rotate_half(x, 1 if interleaved else head_size // 2)
    return x * repeat(cos, head_size, x) + turned * repeat(sin, head_size, x)


def _over_columns(op: str, x: Any, columns: int, *like: Any) -> Any:
    if isinstance(x, Value):
        return Value(x._tape, (f"{op} {index(columns)}", x._place))
    if not hasattr(x, "shape"):
        raise EpilogueTypeError(f"Expected {op} to take a run-time value, but got {type(x).__name__}.")
    return _apply(op, x, columns, *like)
