"""The stand-in for a run-time value that an epilogue computes with while it is traced."""

import zlib
from numbers import Real
from typing import Any, NoReturn

from tilewright.kernels.epilogue.program import MAX_STEPS
from tilewright.kernels.errors import EpilogueTypeError, EpilogueValueError

_COMMUTATIVE = frozenset({"add", "mul", "minimum", "maximum", "eq", "ne"})
_COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_LOGICAL = frozenset({"mul", "minimum", "maximum"})  # on 1 and 0 these are and, and, or


class Value:
    """One element of an accumulator or an input, or an operation on other values and constants."""

    __slots__ = ("depth", "is_condition", "op", "operands", "rank")
    __array_ufunc__ = None  # so that NumPy's scalars leave `scalar * value` to this class

    def __init__(self, op: str, operands: "tuple[Value | float, ...]" = (), is_condition: bool = False) -> None:
        self.op, self.operands, self.is_condition = op, operands, is_condition
        self.depth: int = max((each.depth + 1 for each in operands if isinstance(each, Value)), default=0)
        # The same for the same formula, in any process and whatever the inputs are called.
        self.rank: int = zlib.crc32(repr((op, *map(_rank, operands))).encode())
        if self.depth > MAX_STEPS:
            raise EpilogueValueError(f"Expected an epilogue of at most {MAX_STEPS} operations, but got more.")

    def __repr__(self) -> str:
        return "<run-time value>"

    def __add__(self, other: Any) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        unchanged = isinstance(other, Real) and other == 1 and not self.is_condition
        return self if unchanged else apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return apply("div", other, self)

    def __pow__(self, other: Any) -> "Value":
        """The general power costs dozens of instructions, so the usual exponents avoid it."""
        match as_operand(other):
            case Value():
                pass
            case 1 | 2 | 3 | 4 as exponent:
                return self if exponent == 1 else self ** (exponent - 1) * self
            case -1 | -2 as exponent:
                return 1 / self**-exponent
            case 0.5 | -0.5 as exponent:
                return apply("sqrt" if exponent > 0 else "rsqrt", self)
        return apply("pow", self, other)

    def __rpow__(self, other: Any) -> "Value":
        return apply("pow", other, self)

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __lt__(self, other: Any) -> "Value":
        return apply("lt", self, other)

    def __le__(self, other: Any) -> "Value":
        return apply("le", self, other)

    def __gt__(self, other: Any) -> "Value":
        return apply("lt", other, self)

    def __ge__(self, other: Any) -> "Value":
        return apply("le", other, self)

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return apply("ne", self, other)

    def __and__(self, other: Any) -> "Value":
        return _logical("mul", self, other)

    def __or__(self, other: Any) -> "Value":
        return _logical("maximum", self, other)

    def __xor__(self, other: Any) -> "Value":
        return _logical("ne", self, other)

    def __invert__(self) -> "Value":
        return _logical("eq", self, False)

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __bool__(self) -> NoReturn:
        raise EpilogueTypeError(
            "Expected a compile-time condition, such as a test of an enum, but got a run-time value. "
            "Use ops.math.where, minimum or maximum to choose between run-time values."
        )

    def _refuse_conversion(self) -> NoReturn:
        raise EpilogueTypeError("Expected a compile-time constant, but got a run-time value. Use ops.math on those.")

    __float__ = __int__ = __index__ = __hash__ = _refuse_conversion

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise EpilogueTypeError(
            f"Expected operators and ops.math on the epilogue's own arguments, but got torch's {function.__name__}."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A run-time value has no {name!r}: use operators and ops.math", name=name, obj=self)


def apply(op: str, *given: Any) -> Value:
    operands = list(map(as_operand, given))
    if op in _COMMUTATIVE:
        operands.sort(key=_rank)
    on_conditions = all(map(_is_condition, given))
    if op == "add" and on_conditions:
        raise EpilogueTypeError("Expected | between two conditions, but got +, which torch would not treat as a sum.")
    return Value(op, tuple(operands), is_condition=op in _COMPARISONS or (on_conditions and op in _LOGICAL))


def as_operand(given: Any) -> Value | float:
    if isinstance(given, Value):
        return given
    if isinstance(given, Real):
        return float(given)
    advice = " Pass it to the epilogue as a named input." if hasattr(given, "shape") else ""
    raise EpilogueTypeError(f"Expected a number or a run-time value, but got {type(given).__name__}.{advice}")


def _logical(op: str, *given: Any) -> Value:
    if not all(map(_is_condition, given)):
        raise EpilogueTypeError("Expected comparisons around &, |, ^ and ~, but got a number. Compare it with 0 first.")
    return apply(op, *given)


def _is_condition(given: Any) -> bool:
    return given.is_condition if isinstance(given, Value) else isinstance(given, bool)


def _rank(operand: Value | float) -> tuple[int, int, str]:
    """An order for the operands of commutative operations: the accumulator's side first, and constants last."""
    if isinstance(operand, Value):
        return -operand.depth, 0 if operand.op.startswith("acc") else operand.rank, operand.op
    return 1, 0, repr(operand)
