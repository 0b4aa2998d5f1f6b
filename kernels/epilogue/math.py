"""Elementwise functions for epilogues. Each takes traced values, torch tensors and numbers alike."""

from collections.abc import Callable
from typing import Any

from tilewright.kernels.epilogue.value import Value, apply
from tilewright.kernels.errors import EpilogueTypeError

__all__ = [
    "abs", "ceil", "clamp", "cos", "erf", "exp", "expm1", "floor", "gelu", "gelu_tanh", "leaky_relu", "log", "log1p",
    "maximum", "minimum", "relu", "round", "rsqrt", "sigmoid", "silu", "sin", "softplus", "sqrt", "tanh", "where",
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
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sin = _unary("sin", "The sine of x radians.")
cos = _unary("cos", "The cosine of x radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
softplus = _unary("softplus", "log(1 + exp(x)), without overflow.")
relu = _unary("relu", "maximum(x, 0).")
gelu = _unary("gelu", "x times the standard normal distribution function of x.")
gelu_tanh = _unary("gelu_tanh", "GELU's approximation by tanh, as in GPT-2.")
silu = _unary("silu", "x * sigmoid(x).")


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
