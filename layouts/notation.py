"""Reading the notation that `str(layout)` writes.

value   = sum [":" sum]
sum     = term {"+" term}
term    = product {"@" integer}
product = power {"*" power}
power   = atom ["**" integer]
atom    = integer | "F" integer | capital | "_" | "(" values ")" | "<" values ">" | name ["(" values ")"]
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from tilewright.layouts.errors import LayoutError
from tilewright.layouts.layout import Layout, to_text
from tilewright.layouts.scalars import as_scalar, is_symbolic, symbol
from tilewright.layouts.strides import F2, Vector, on_axis

MAX_CHARACTERS = 4000
MAX_NESTING = 32
MAX_EXPONENT = 64

_INTEGER = re.compile(r"-?[0-9]+")
_TOKEN = re.compile(rf"{_INTEGER.pattern}|\w+|\*\*|\S")
_CLOSING = {"(": ")", "<": ">"}


def parse(text: str) -> Any:
    """The layout, tiler, shape, coordinate or stride that `text` spells."""
    return Reader(text).read()


class Reader:
    """A recursive-descent parser. It calls the names in `functions`, and knows no others."""

    def __init__(self, text: str, functions: Mapping[str, Callable[..., Any]] | None = None) -> None:
        if not isinstance(text, str):
            raise LayoutError(f"Expected text to parse, got {text!r}.")
        if len(text) > MAX_CHARACTERS:
            raise LayoutError(f"Expected at most {MAX_CHARACTERS} characters, got {len(text)}.")
        self._text = text
        self._functions = functions or {}
        self._tokens = [(match[0], match.start()) for match in _TOKEN.finditer(text)] + [("", len(text))]
        self._position = 0
        self._nesting = 0

    def read(self) -> Any:
        value = self._value()
        if self._next:
            self._fail("the end")
        return value

    @property
    def _next(self) -> str:
        return self._tokens[self._position][0]

    def _take(self) -> str:
        self._position += 1
        return self._tokens[self._position - 1][0]

    def _accept(self, token: str) -> bool:
        return self._next == token and bool(self._take())

    def _fail(self, expected: str) -> NoReturn:
        token, start = self._tokens[self._position]
        found = repr(token) if token else "the end"
        raise LayoutError(f"Expected {expected} at character {start + 1} of {self._text!r}, got {found}.")

    def _value(self) -> Any:
        left = self._sum()
        return Layout(left, self._sum()) if self._accept(":") else left

    def _sum(self) -> Any:
        total = self._term()
        while self._accept("+"):
            total = _operand(total) + _operand(self._term())
        return total

    def _term(self) -> Any:
        term, axes = self._product(), 0
        while self._accept("@"):
            axes += 1
            self._check_nesting(self._nesting + axes)
            term = on_axis(_operand(term), (self._integer(),))
        return term

    def _product(self) -> Any:
        product = self._power()
        while self._accept("*"):
            product = _operand(product) * _operand(self._power())
        return product

    def _power(self) -> Any:
        base = self._atom()
        if not self._accept("**"):
            return base
        base, exponent = _operand(base), self._integer()
        if not (is_symbolic(base) and base.is_Symbol and 0 < exponent <= MAX_EXPONENT):
            raise LayoutError(f"Expected a symbol to a power from 1 to {MAX_EXPONENT}, got {base}**{exponent}.")
        return base**exponent

    def _atom(self) -> Any:
        token = self._next
        if _INTEGER.fullmatch(token):
            return self._integer()
        if token in _CLOSING:
            return self._values()
        if self._accept("_"):
            return None
        if re.fullmatch("F[0-9]+", token):
            return F2(int(self._take()[1:]))
        if re.fullmatch("[A-Z]", token):
            return symbol(self._take())
        if token in self._functions:
            function = self._functions[self._take()]
            return function(*self._values()) if self._next == "(" else function()
        if self._functions and token.isidentifier():
            raise LayoutError(f"Unknown name {token!r}: expected one of {', '.join(self._functions)}.")
        self._fail("a value")

    def _integer(self) -> int:
        if not _INTEGER.fullmatch(self._next):
            self._fail("an integer")
        return int(self._take())

    def _values(self) -> tuple[Any, ...]:
        self._nesting += 1
        self._check_nesting(self._nesting)
        closing, values = _CLOSING[self._take()], []
        while not self._accept(closing):
            values.append(self._value())
            if not self._accept(",") and self._next != closing:
                self._fail(f"',' or '{closing}'")
        self._nesting -= 1
        return tuple(values)

    def _check_nesting(self, nesting: int) -> None:
        if nesting > MAX_NESTING:
            self._fail(f"at most {MAX_NESTING} levels of nesting")


def _operand(value: Any) -> Any:
    """`value` as a side of `+`, `*` or `@`. There, and only there, `(x)` groups instead of being a tuple."""
    if isinstance(value, tuple) and len(value) == 1:
        return _operand(value[0])
    if isinstance(value, tuple) or value is None:
        raise LayoutError(f"Expected a number, a symbol or a vector to compute with, got {to_text(value)}.")
    return value if isinstance(value, F2 | Vector) else as_scalar(value, "an operand")
