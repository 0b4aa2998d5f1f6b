"""Scalars: Python integers, or sympy expressions over positive integers. Only `symbol` imports sympy."""

import operator
import sys
from typing import Any, TypeAlias

from tilewright.layouts.errors import LayoutError

Scalar: TypeAlias = Any  # int | sympy.Expr; sympy is optional, so it cannot be named here


def symbol(name: str) -> Scalar:
    """The positive integer called `name`."""
    try:
        import sympy
    except ImportError:
        raise LayoutError(f"The symbol {name} needs sympy, which is not installed.") from None
    return sympy.Symbol(name, integer=True, positive=True)


def is_symbolic(value: object) -> bool:
    sympy = sys.modules.get("sympy")  # nobody can hold an expression without having imported it
    return sympy is not None and isinstance(value, sympy.Expr) and not value.is_number


def as_scalar(value: Any, role: str = "a value", least: int | None = None) -> Scalar:
    """`value` as a plain `int` or a symbolic expression. `role` names it in the error."""
    if is_symbolic(value):
        if value.is_integer is not False and (least is None or not (value - least).is_negative):
            return value
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        number = operator.index(value)
        if least is None or number >= least:
            return number
    bound = "" if least is None else f" of at least {least}"
    raise LayoutError(f"Expected {role} to be an integer{bound}, got {value!r}.")


def exact_quotient(dividend: Scalar, divisor: Scalar) -> Scalar | None:
    """`dividend / divisor` if that is an integer whatever the symbols stand for, else None."""
    if type(dividend) is int and type(divisor) is int:
        return None if dividend % divisor else dividend // divisor
    quotient = (dividend / divisor).cancel()
    return as_scalar(quotient) if quotient.as_numer_denom()[1] == 1 else None


def is_at_least(value: Scalar, bound: Scalar) -> bool:
    """Whether `value >= bound` whatever the symbols stand for."""
    if type(value) is int and type(bound) is int:
        return value >= bound
    return exact_quotient(value, bound) is not None or bool((value - bound).is_nonnegative)


def is_power_of_two(value: Scalar) -> bool:
    return isinstance(value, int) and value.bit_count() == 1
