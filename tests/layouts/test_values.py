"""Layouts, strides, queries and the notation, case by case."""

import pickle

import pytest

from tilewright.layouts import (
    F2,
    E,
    Layout,
    LayoutError,
    Swizzle,
    blocked_product,
    coalesce,
    compatible,
    complement,
    composition,
    congruent,
    coprofile,
    cosize,
    depth,
    idx2crd,
    left_inverse,
    logical_divide,
    logical_product,
    make_layout,
    parse,
    rank,
    right_inverse,
    shape,
    size,
    stride,
    tiler_to_layout,
    weakly_congruent,
    zipped_divide,
)

ACCUMULATOR = parse("((4,8),(2,2)):((32,1),(16,8))")


def test_one_stride_starts_a_dense_run():
    assert str(Layout((4, 8))) == "(4,8):(1,4)"
    assert str(Layout(((2, 3), 4), 2)) == "((2,3),4):((2,4),12)"
    assert str(Layout(((2, 3), 4), (E(1), E(0)))) == "((2,3),4):((1@1,2@1),1@0)"


def test_equality_compares_structure():
    assert len({parse(text) for text in ("8:1", "(8):(1)", "(4,2):(1,4)", " 8 : 1 ")}) == 3


def test_a_layout_is_immutable_and_survives_pickling():
    layout = parse("(4,(2,2)):(F3,(F1,0))")
    assert str(pickle.loads(pickle.dumps(layout))) == str(layout)
    assert pickle.loads(pickle.dumps(layout))(7) == layout(7)
    with pytest.raises(AttributeError):
        layout.shape = 3


def test_modes():
    assert Layout(8)[0] == Layout(8)
    assert list(ACCUMULATOR) == [parse("(4,8):(32,1)"), parse("(2,2):(16,8)")]
    assert make_layout(iter(ACCUMULATOR)) == ACCUMULATOR
    assert (rank(ACCUMULATOR), depth(ACCUMULATOR), rank(8), depth(8)) == (2, 2, 1, 0)
    assert (shape(ACCUMULATOR[1]), stride(ACCUMULATOR[1])) == ((2, 2), (16, 8))


def test_the_last_leaf_never_wraps():
    assert list(map(parse("(2,1):(1,8)"), range(5))) == [0, 1, 8, 9, 16]
    assert idx2crd(13, (2, (3, 1))) == (1, (0, 2))


def test_a_vector_is_a_coordinate():
    assert parse("(4,(2,3),5):(1,(10,100),1000)")(3 * E(0) + 2 * E(1, 1)) == 203
    assert idx2crd(2 * E(0), (4, 8)) == (2, 0)


def test_vectors():
    assert E() == 1
    assert 0 * E(2) == 0 == E(1) + -1 * E(1)
    assert 0 < 9 * E(0) < E(1, 0) < 5 * E(1, 0) < E(1, 1) < E(2)
    assert str(3 * E(1, 2) + E(0)) == "1@0+3@2@1"
    assert cosize(parse("(4,5):(1@0,2@1)")) == 4 * 9


def test_nesting_queries():
    assert congruent(coprofile(Layout(4, E(2, 1))), parse("(_,_,(_,_))"))
    assert congruent(coprofile(Layout((4, 8))), 1)
    assert weakly_congruent((2, 3), (5, (7, 7)))
    assert not weakly_congruent((5, (7, 7)), (2, 3))
    assert not congruent((2, 3), (5, (7, 7)))
    assert compatible((4, 6), (4, (2, 3)))
    assert not compatible((4, 6), (6, 4))
    assert not compatible((24,), 24)


def test_tilers_and_profiles():
    assert tiler_to_layout((4, Layout(5, 3))) == parse("(4,5):(1@0,3@1)")
    assert tiler_to_layout((2, (3, 4))) == parse("(2,(3,4)):(1@0,(1@0@1,1@1@1))")
    assert coalesce(Layout(((2, 2), (2, 2), (2, 2))), (None, 0)) == parse("((2,2),4,(2,2)):((1,2),4,(16,32))")
    assert Layout(4, 2)._complement(extend=20) == parse("(2,3):(1,8)")
    assert logical_divide(Layout(10), 4) == parse("(4,3):(1,4)")


def test_xor_strides_spell_a_swizzle():
    swizzled, plain = parse("(8,8):(F9,F1)"), parse("(8,8):(8,1)")
    assert [swizzled(index) for index in range(64)] == [Swizzle(3, 0, 3)(plain(index)) for index in range(64)]
    assert (F2(3) * 3, 3 * F2(3), F2(3) + F2(1)) == (5, 5, 2)
    assert Swizzle(1, 0, -2)(1) == 5


def test_an_xor_offset_is_an_ordinary_coordinate():
    assert Layout(8, 3)(F2(3)) == 9


def test_a_thread_value_layout_finds_coordinates_and_owners():
    assert composition(tiler_to_layout((16, 8)), ACCUMULATOR)(5, 3) == 9 * E(0) + 3 * E(1)
    assert idx2crd(right_inverse(ACCUMULATOR)(9 + 16 * 3), (32, 4)) == (5, 3)


@pytest.mark.parametrize(
    ("operation", "operands"),
    [
        (composition, "<(6,2):(1,10),(3,2):(2,3)>"),  # leaves that are right one by one
        (composition, "<(6,2):(1,10),(2,2):(1,1@0)>"),
        (composition, "<8:F1,(2,2):(1,1)>"),
        (composition, "<8:F1,4:3>"),
        (composition, "<8:1,4:F3>"),
        (composition, "<(4,4):(1,8),2:1@0+1@1>"),
        (composition, "<(4,4):(1,8),2:1@2>"),
        (composition, "<(4,4),2:1>"),
        (complement, "<4:F3>"),
        (complement, "<4:1@0+1@1>"),
        (complement, "<4:1,0>"),
        (left_inverse, "<4:F3>"),
        (cosize, "<4:F3>"),
        (size, "<(4,0)>"),
        (coalesce, "<8:1,(1,1)>"),
        (logical_divide, "<24:1,(4,2):(1,6)>"),
        (zipped_divide, "<(4,4):(1,4),<2,_>>"),
        (logical_product, "<4:2,4:1@0>"),
        (blocked_product, "<4:1,4>"),
        (make_layout, "<<4:1,4>>"),
        (Swizzle, "(-1,0,3)"),
        (Swizzle, "(1,-1,3)"),
        (Swizzle, "(3,0,-2)"),
        (Swizzle, "(1,99999999999,3)"),
    ],
)
def test_an_operation_with_no_lawful_answer_raises(operation, operands):
    operands = parse(operands)
    with pytest.raises(LayoutError):
        operation(*operands)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Layout(4.0),
        lambda: Layout(True),
        lambda: Layout([4, 8]),
        lambda: Layout(4, -1 * E(0)),
        lambda: Layout(4)(-1),
        lambda: Layout((4, 8))(1, 2, 3),
        lambda: Layout((4, 8))(E(2)),
        lambda: Layout((4, 8))[2],
        lambda: E(0) + 1,
        lambda: E(0) < 1,
        lambda: E(0) * E(1),
        lambda: E(0) + E(0, 1),
        lambda: E(-1),
        lambda: parse(8),
    ],
)
def test_a_malformed_value_raises(mistake):
    with pytest.raises(LayoutError):
        mistake()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a value at character 1"),
        ("(4,8", "',' or '\\)' at character 5"),
        ("4:1:2", "the end at character 4"),
        ("4:1.5", "the end at character 4"),
        ("4:1@x", "an integer"),
        ("0:1", "an extent to be an integer of at least 1, got 0"),
        ("4:-1", "a stride to be an integer of at least 0, got -1"),
        ("4:(1,2)", "one stride"),
        ("(4,8):(1,2,3)", "nested like"),
        ("(4,8):(F1,4)", "XOR strides or none"),
        ("(1,2)*3", "to compute with"),
        ("9**99", "a symbol to a power"),
        ("4:1@99999999999", "an axis from 0"),
        ("(" * 1000, "levels of nesting"),
        ("4:1" + "@0" * 1000, "levels of nesting"),
        ("1" * 5000, "at most 4000 characters"),
        ("print(1)", "a value at character 1"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_notation_names_its_fault(text, message):
    with pytest.raises(LayoutError, match=message):
        parse(text)
