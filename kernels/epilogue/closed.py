"""Functions that read nothing that can change, and so need to run only once. Any doubt counts against a function."""

import dis
import enum
import math
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue import math as our_math

_MODULES = frozenset({"tilewright.operators", "torch", our_math.__name__, math.__name__})
_BUILTINS = frozenset({"abs", "float", "range", "sum"})
_METHODS = (FunctionType, property, classmethod, staticmethod)
_CASTING = ("to", *(dtype.torch_name for dtype in DType))
_ATTRIBUTES = frozenset({"math", *_CASTING, *our_math.__all__, *dir(math)} - set(dir(ModuleType)))


def globals_if_closed(function: FunctionType) -> dict[str, Any] | None:
    """The globals that it reads, if they are only enums and modules of mathematics. A builtin's value is None."""
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return None
    loaded, attributes = _names(function.__code__)
    found = {name: function.__globals__.get(name) for name in loaded}
    for name, value in found.items():
        if isinstance(value, enum.EnumType) and has_no_methods(value):
            attributes = attributes.difference(value.__members__)
        elif isinstance(value, ModuleType):
            if value.__name__ not in _MODULES:
                return None
        elif name not in _BUILTINS or name in function.__globals__:
            return None
    return None if attributes else found


def has_no_methods(kind: type) -> bool:
    """Of a user's own, which might read anything."""
    bases = (base for base in kind.__mro__ if base.__module__ not in ("builtins", enum.__name__))
    methods = (member for base in bases for member in vars(base).values() if isinstance(member, _METHODS))
    return all(getattr(method, "__module__", None) == enum.__name__ for method in methods)


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it loads, and the other names that it uses and that are not known to be harmless."""
    named = [each for each in dis.get_instructions(code) if each.opcode in dis.hasname]
    loaded = frozenset(each.argval for each in named if each.opname == "LOAD_GLOBAL")
    others = frozenset(
        each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else each.opname
        for each in named
        if each.opname != "LOAD_GLOBAL"
    )
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return loaded.union(*(each[0] for each in inner)), others.union(*(each[1] for each in inner)) - _ATTRIBUTES
