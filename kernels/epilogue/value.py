"""The stand-in for a run-time value, which writes what is done to it on a tape.

An epilogue runs on these at every call, so they do as little as they can. torch.compile traces this module too, and so
guards whatever the epilogue reads.
"""

from numbers import Real
from typing import Any, NoReturn

from tilewright.kernels.epilogue.operations import CASTS
from tilewright.kernels.epilogue.program import MAX_STEPS
from tilewright.kernels.errors import EpilogueTypeError, EpilogueValueError

NEXT_NUMBER = -1  # in place of an operand: the first of the tape's numbers that no earlier operand took
_MOST_PLACES = 64 * MAX_STEPS  # repeated and unused operations take a place, but are no step of the program
_CASTS = {f"torch.{dtype.torch_name}": op for op, dtype in CASTS.items()}


class Tape:
    """Operations, each a name and the places of its operands. None stands for an argument of the function."""

    __slots__ = ("numbers", "operations")

    def __init__(self) -> None:
        self.operations: list[Any] = []
        self.numbers: list[Any] = []

    def place_of(self, operand: Any) -> int:
        if isinstance(operand, Value):
            if operand._tape is not self:
                raise EpilogueValueError(
                    "Expected an epilogue to use its own arguments, but got one kept from another call."
                )
            return operand._place
        if not isinstance(operand, (float, int, Real)):  # the first two are only quicker
            advice = " Pass it to the epilogue as a named input." if hasattr(operand, "shape") else ""
            raise EpilogueTypeError(f"Expected a number or a run-time value, but got {type(operand).__name__}.{advice}")
        self.numbers.append(operand)
        return NEXT_NUMBER


def _operator(op: str, reflected: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        tape = self._tape
        place = tape.place_of(other)
        return Value(tape, (op, place, self._place) if reflected else (op, self._place, place))

    return method


def _comparison(op: str, reflected: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        return _condition(op, other, self) if reflected else _condition(op, self, other)

    return method


def _logical(op: str) -> Any:
    def method(self: "Value", other: Any = False) -> "Value":
        if not (_is_condition(self) and _is_condition(other)):
            raise EpilogueTypeError(
                "Expected comparisons around &, |, ^ and ~, but got a number. Compare it with 0 first."
            )
        return _condition(op, self, other)

    return method


class Value:
    """One element of an accumulator or an input, or the result of an operation on other values and numbers."""

    __slots__ = ("_place", "_tape")
    __array_ufunc__ = None  # so that NumPy's scalars leave `scalar * value` to this class

    def __init__(self, tape: Tape, operation: tuple[Any, ...] | None = None) -> None:
        self._tape = tape
        self._place = place = len(tape.operations)
        tape.operations.append(operation)
        if place > _MOST_PLACES:
            raise EpilogueValueError(f"Expected an epilogue of at most {MAX_STEPS} operations, but got more.")

    def __repr__(self) -> str:
        return "<run-time value>"

    # `graph.py` simplifies "times" and "power" where their second operand is a constant.
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("times")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("pow", reflected=True)
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", reflected=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", reflected=True)
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __and__ = __rand__ = _logical("mul")
    __or__ = __ror__ = _logical("maximum")
    __xor__ = __rxor__ = _logical("ne")
    __invert__ = _logical("eq")

    def __neg__(self) -> "Value":
        return Value(self._tape, ("neg", self._place))

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return Value(self._tape, ("abs", self._place))

    def to(self, dtype: Any) -> "Value":
        """Rounded to a torch dtype. As a result of the epilogue, it is stored in that dtype."""
        if str(dtype) not in _CASTS:
            raise EpilogueTypeError(f"Expected a dtype among {', '.join(_CASTS)}, but got {dtype}.")
        return Value(self._tape, (_CASTS[str(dtype)], self._place))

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


class Condition(Value):
    """The result of a comparison: 1 or 0."""

    __slots__ = ()

    def _plus(self, other: Any) -> Value:
        if _is_condition(other):
            raise EpilogueTypeError(
                "Expected | between two conditions, but got +, which torch would not treat as a sum."
            )
        return apply("add", self, other)

    def _times(self, other: Any) -> Value:
        return apply("mul", self, other)

    __add__ = __radd__ = _plus
    __mul__ = __rmul__ = _times


def apply(op: str, *operands: Any) -> Value:
    """One operation, of whose operands at least one is a `Value`."""
    is_logical = op in ("mul", "minimum", "maximum") and _is_condition(operands[0]) and _is_condition(operands[1])
    return _written(Condition if is_logical else Value, op, operands)


def _condition(op: str, *operands: Any) -> Value:
    return _written(Condition, op, operands)


def _written(kind: type[Value], op: str, operands: tuple[Any, ...]) -> Value:
    for operand in operands:
        if isinstance(operand, Value):
            tape = operand._tape
    return kind(tape, (op, *[tape.place_of(operand) for operand in operands]))


def _is_condition(given: Any) -> bool:
    return isinstance(given, (Condition, bool))
