"""A user's epilogue: the decorator, the binding of its inputs, and errors that point to the user's line."""

import enum
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import CodeType, FunctionType
from typing import Any

from tilewright.kernels.epilogue.closed import globals_if_closed, has_no_methods
from tilewright.kernels.epilogue.program import MAX_OUTPUTS
from tilewright.kernels.epilogue.recipe import Recipe, recipe_for
from tilewright.kernels.epilogue.value import Tape, Value
from tilewright.kernels.errors import EpilogueTypeError, EpilogueValueError, TilewrightError

_COMPILE_TIME = (enum.Enum, bool, str, type(None))

Constants = tuple[tuple[str, type, Any], ...]  # the name, type and value of each compile-time input


class Epilogue:
    """A function of the accumulator, and the inputs that have been bound to it so far."""

    def __init__(self, function: FunctionType, closed: bool, inputs: dict[str, Any]) -> None:
        names, values, constants = [], [], []
        for name, given in inputs.items():
            if isinstance(given, _COMPILE_TIME):
                constants.append((name, type(given), given))  # or True would be taken for an IntEnum's member
            else:
                names.append(name)
                values.append(given)
        self._function, self._closed, self._inputs = function, closed, inputs
        self._names, self._values, self._constants = tuple(names), tuple(values), tuple(constants)

    def read(self) -> tuple[Recipe, tuple[Any, ...]]:
        """`recipe` and `values` together, for which the function runs once at most."""
        recipe = closed_recipe(self._function, self._names, self._constants) if self._closed else ()
        if recipe:
            return recipe, self._values
        recipe, numbers = _run(self._function, self._names, self._constants)
        return recipe, self._values + numbers

    @property
    def recipe(self) -> Recipe:
        """All that decides the program, as things stand now."""
        return self.read()[0]

    @property
    def values(self) -> tuple[Any, ...]:
        """The run-time inputs as they stand now, in the order of the recipe's names."""
        return self.read()[1]

    def __call__(self, /, *arguments: Any, **inputs: Any) -> Any:
        """With named inputs alone, binds them. Given an accumulator too, runs the function on it."""
        if self._inputs:
            inputs = {**self._inputs, **inputs}
        return self._function(*arguments, **inputs) if arguments else Epilogue(self._function, self._closed, inputs)

    def __repr__(self) -> str:
        return f"<epilogue {self._function.__name__}({', '.join(self._inputs)})>"


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Makes an elementwise function of the accumulator and of named inputs into device code inside a GEMM.

    Call the result with its inputs by name, and pass that as `epilogue=`. Tensors and numbers are read at run time;
    enums, bools, strings and None are compile-time constants. The function returns one value or a tuple.
    """
    if not isinstance(function, FunctionType):
        raise EpilogueTypeError(f"Expected a Python function as an epilogue, but got {type(function).__name__}.")
    decorated = Epilogue(function, not _is_compiling() and globals_if_closed(function) is not None, {})
    update_wrapper(decorated, function)
    return decorated


def _run(function: FunctionType, names: tuple[str, ...], constants: Constants) -> tuple[Recipe, tuple[float, ...]]:
    """The recipe, and the numbers that follow the named inputs. Only a run shows what a function reads from outside."""
    tape, arguments = Tape(), {}
    accumulator = Value(tape)
    for name in names:
        arguments[name] = Value(tape)
    for name, _, constant in constants:
        arguments[name] = constant
    try:
        returned = function(accumulator, **arguments)
        if not isinstance(returned, tuple):
            results: tuple[int, ...] = (tape.place_of(returned),)
        elif 1 <= len(returned) <= MAX_OUTPUTS:
            results = tuple([tape.place_of(result) for result in returned])
        else:
            raise EpilogueTypeError(f"Expected 1 to {MAX_OUTPUTS} results, but got {len(returned)}.")
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise _located(error, function) from error
    numbers, outline = tape.numbers, (tuple(tape.operations), results, isinstance(returned, tuple))
    known, symbols = _without_symbols(numbers) if numbers and _is_compiling() else (numbers, ())
    recipe, changing = recipe_for((function.__code__, constants), names, outline, known, symbols)
    return recipe, tuple([float(numbers[place]) for place in changing]) if changing else ()


def closed_recipe(function: FunctionType, names: tuple[str, ...], constants: Constants) -> Recipe | tuple[()]:
    """Empty if the function must run after all. torch.compile need not follow this one, as it could not through `~`."""
    recipe, read = _run_once(function, function.__code__, names, constants)  # a reloader may swap the code
    for name, value in read:
        if function.__globals__.get(name) is not value:
            return ()
    return recipe


@lru_cache(maxsize=1024)
def _run_once(
    function: FunctionType, code: CodeType, names: tuple[str, ...], constants: Constants
) -> tuple[Recipe | tuple[()], tuple[tuple[str, Any], ...]]:
    read = globals_if_closed(function)
    if read is None or not all(has_no_methods(kind) for _, kind, _ in constants):
        return (), ()
    recipe, numbers = _run(function, names, constants)
    return () if numbers else recipe, tuple(read.items())


def _is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def _without_symbols(numbers: list[Any]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Under torch.compile: the numbers with 0 for each that it holds as a symbol, and the places of those."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    symbols = tuple([place for place, number in enumerate(numbers) if not has_static_value(number)])
    return tuple([0 if place in symbols else number for place, number in enumerate(numbers)]), symbols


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
