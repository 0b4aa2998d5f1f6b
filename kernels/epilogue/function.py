"""A user's epilogue: the decorator, the binding of its inputs, and errors that point to the user's line."""

import enum
import traceback
from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import FunctionType
from typing import Any

from tilewright.kernels.epilogue.program import MAX_OUTPUTS
from tilewright.kernels.epilogue.value import Value, as_operand
from tilewright.kernels.errors import EpilogueTypeError, EpilogueValueError, TilewrightError

_COMPILE_TIME = (enum.Enum, bool, str, type(None))

# All that decides what an epilogue traces to: its function, the names of its run-time inputs, and its constants as
# (name, type, value). Without the type, `True` and the members of two IntEnums would be taken for one another.
Recipe = tuple[FunctionType, tuple[str, ...], tuple[tuple[str, type, Any], ...]]


class Epilogue:
    """A function of the accumulator, and the inputs that have been bound to it so far."""

    def __init__(self, function: FunctionType, inputs: dict[str, Any]) -> None:
        names, values, constants = [], [], []
        for name, given in inputs.items():
            if isinstance(given, _COMPILE_TIME):
                constants.append((name, type(given), given))
            else:
                names.append(name)
                values.append(given)
        self._function, self._inputs = function, inputs
        self.recipe: Recipe = (function, tuple(names), tuple(constants))
        self.values = tuple(values)  # the run-time inputs, in the order of the recipe's names

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        """With named inputs alone, binds them. Given an accumulator too, runs the function on it."""
        if self._inputs:
            inputs = {**self._inputs, **inputs}
        return self._function(*arguments, **inputs) if arguments else Epilogue(self._function, inputs)

    def __repr__(self) -> str:
        return f"<epilogue {self._function.__name__}({', '.join(self._inputs)})>"


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Makes an elementwise function of the accumulator and of named inputs into device code inside a GEMM.

    Call the result with its inputs by name, and pass that as `epilogue=`. Tensors and numbers are read at run time;
    enums, bools, strings and None are compile-time constants. The function returns one value or two.
    """
    if not isinstance(function, FunctionType):
        raise EpilogueTypeError(f"Expected a Python function as an epilogue, but got {type(function).__name__}.")
    decorated = Epilogue(function, {})
    update_wrapper(decorated, function)
    return decorated


def run_traced(recipe: Recipe, accumulator: Value, inputs: Sequence[Value]) -> tuple[list[Value | float], bool]:
    """The function's results, and whether it returned them as a tuple."""
    function, names, constants = recipe
    arguments = dict(zip(names, inputs, strict=True)) | {name: constant for name, _, constant in constants}
    try:
        returned = function(accumulator, **arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        if not 1 <= len(results) <= MAX_OUTPUTS:
            raise EpilogueTypeError(f"Expected 1 to {MAX_OUTPUTS} results, but got {len(results)}.")
        return list(map(as_operand, results)), isinstance(returned, tuple)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise _located(error, function) from error


def _located(error: Exception, function: FunctionType) -> TilewrightError:
    """The error as one of ours, at the innermost line in the function's own file, or else at its definition."""
    frames = traceback.extract_tb(error.__traceback__)
    in_enum = any(frame.filename == enum.__file__ for frame in frames)
    code = function.__code__
    users = [frame for frame in frames if frame.filename == code.co_filename]
    frame = users[-1] if users else traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
    location = "".join(traceback.format_list([frame])).rstrip()

    kind: type[TilewrightError] = EpilogueValueError if isinstance(error, ValueError | KeyError) else EpilogueTypeError
    message = str(error).removesuffix(".")
    if in_enum and isinstance(error, EpilogueTypeError):
        message = "Expected a constant to build an enum from, but got a run-time value. Pass the enum's member instead"
    elif isinstance(error, KeyError | AttributeError) and (in_enum or _asked_an_enum(error)):
        name = getattr(error, "name", None) or error.args[0]
        kind, message = EpilogueValueError, f"Expected the name of one of the enum's members, but got {name!r}"
    elif isinstance(error, KeyError):
        message = f"Expected a known key, but got {error}"
    return kind(f"{message}.\n{location}")


def _asked_an_enum(error: Exception) -> bool:
    return isinstance(error, AttributeError) and isinstance(error.obj, enum.EnumType)
