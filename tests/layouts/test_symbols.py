"""Symbolic results agree with the numeric ones, and sympy stays optional."""

import itertools
import subprocess
import sys

import pytest

from tilewright.layouts import (
    E,
    Layout,
    LayoutError,
    coalesce,
    complement,
    composition,
    cosize,
    left_inverse,
    logical_divide,
    logical_product,
    parse,
    right_inverse,
    size,
)

N, M, X = map(parse, "NMX")


def substituted(value, numbers):
    if isinstance(value, Layout):
        return Layout(substituted(value.shape, numbers), substituted(value.stride, numbers))
    if isinstance(value, tuple):
        return tuple(substituted(entry, numbers) for entry in value)
    return value if isinstance(value, int) else value.subs(numbers)


@pytest.mark.parametrize(
    ("operation", "operands"),
    [
        (coalesce, "<(N,M,4):(X,N*X,M*N*X)>"),
        (composition, "<(4,N):(X,1),8*M:2>"),
        (composition, "<(4,N):(X,1),3:4*M>"),
        (composition, "<(N,M):(X,1),1:5>"),
        (complement, "<(N,M):(2,4*N)>"),
        (complement, "<4:2,(16,N,3)>"),
        (complement, "<N:1,12>"),
        (right_inverse, "<(M,N):(N,1)>"),
        (left_inverse, "<(M,N):(2*N,1)>"),
        (logical_divide, "<(8,N):(1,X),4>"),
        (logical_product, "<N:1,(M,2):(2,1)>"),
    ],
)
def test_substituting_before_or_after_gives_one_function(operation, operands):
    operands = parse(operands)
    symbolic = operation(*operands)
    for n, m, x in itertools.product((2, 3), (2, 5), (1, 7)):
        numbers = {N: n, M: m, X: x}
        after, before = substituted(symbolic, numbers), operation(*substituted(operands, numbers))
        assert list(map(after, range(size(after)))) == list(map(before, range(size(before))))


@pytest.mark.parametrize(
    ("operation", "operands"),
    [
        (composition, "<(N,4):(1,X),2:1>"),
        (composition, "<(4,8):(1,X),N:1>"),
        (composition, "<(4,8):(1,X),2:N>"),
        (complement, "<256:1,(32,N,8)>"),
        (complement, "<(M,2):(2*N,N)>"),
        (left_inverse, "<(N,M):(1,X)>"),
        (logical_divide, "<64:1,(4,2):(1,X)>"),
    ],
)
def test_an_answer_that_depends_on_the_symbols_is_refused(operation, operands):
    operands = parse(operands)
    with pytest.raises(LayoutError):
        operation(*operands)


def test_symbols_scale_vectors_and_evaluate():
    assert N * E(1) == E(1) * N == parse("N@1")
    assert Layout((N, M))(2, 3) == 2 + 3 * N
    assert type(Layout((N, M))(0)) is int
    assert cosize(Layout(N, X)) == X * (N - 1) + 1


@pytest.mark.parametrize(
    "layout", [Layout((N, N, M)), Layout(M * (N + 1), (N + 1) * E(1)), Layout(N + 1, 2 * X * E(0))]
)
def test_symbolic_notation_reads_back(layout):
    assert " " not in str(layout)
    assert parse(str(layout)) == layout


@pytest.mark.parametrize(("extent", "stride"), [(-N, 1), (N, -X), (N, X / X / 2)])
def test_a_symbolic_value_that_is_provably_illegal_is_refused(extent, stride):
    with pytest.raises(LayoutError):
        Layout(extent, stride)


def test_a_symbol_without_sympy_names_the_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy", None)
    assert parse("4:2") == Layout(4, 2)
    with pytest.raises(LayoutError, match="needs sympy"):
        parse("N:1")


def test_the_algebra_imports_no_other_package():
    script = (
        "import sys; from tilewright.layouts import *; zipped_divide(parse('(8,8):(1@0,1@1)'), (2, 4));"
        "print(*{'sympy', 'numpy', 'torch', 'cuda', 'rich'} & set(sys.modules), filter.__module__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["builtins"]
