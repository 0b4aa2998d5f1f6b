"""Each operation obeys its law or raises, on random layouts.

A refusal passes, so every law that allows one also demands that a fair share of its examples were answered.
"""

import functools
import itertools
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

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
    coprofile,
    cosize,
    crd2idx,
    depth,
    filter,
    idx2crd,
    left_inverse,
    logical_divide,
    logical_product,
    make_layout,
    nullspace,
    parse,
    raked_product,
    right_inverse,
    size,
    tiler_to_layout,
    weakly_congruent,
    zipped_divide,
)

EXAMPLES = 200
QUICK = settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
EXTENTS = (2, 4, 3, 1, 6)
STEPS = (1, 2, 4, 0, 3, 6, 8, 12, 16, 24, 5, 48, 64)
AXES = (E(0), E(1), E(3, 1))
BASIS_STEPS = tuple(step * axis for step in (1, 2, 4, 0, 3, 6, 8, 12) for axis in AXES)
XOR_STEPS = tuple(map(F2, (1, 2, 3, 4, 0, 6, 8, 9, 12, 18)))


def grouped(leaves, grouping):
    """Leaves as one layout: bare or flat, or with a neighbouring pair nested."""
    parts = [Layout(*leaf) for leaf in leaves]
    if len(parts) == 1 and grouping:
        return parts[0]
    if grouping < len(parts) - 1:
        parts[grouping : grouping + 2] = [make_layout(parts[grouping : grouping + 2])]
    return make_layout(parts)


def layouts(steps=STEPS, extents=EXTENTS, most=4):
    leaves = st.lists(st.sampled_from(list(itertools.product(extents, steps))), min_size=1, max_size=most)
    return st.builds(grouped, leaves, st.integers(0, most))


def pairs(modes):
    return st.tuples(modes, modes).map(make_layout)


@st.composite
def tiles(draw):
    """Layouts that tile: some of the leaves of a dense layout, in any order."""
    dense = Layout(tuple(draw(st.lists(st.sampled_from(EXTENTS), min_size=1, max_size=4))))
    leaves = draw(st.permutations(dense.leaves))[: draw(st.integers(1, 3))]
    return grouped(leaves, draw(st.integers(0, 3)))


INTEGER, SMALL, BASIS = layouts(), layouts(most=2), layouts(BASIS_STEPS, most=3)
ADDITIVE = INTEGER | BASIS
ANY = ADDITIVE | layouts(XOR_STEPS, most=3)


def law(*strategies, answered=1.0):
    """Checks a law on random operands. At least the share `answered` of them must not be refused."""

    def decorate(check):
        def test():
            outcomes = []

            @QUICK
            @given(st.tuples(*strategies))
            def run(operands):
                try:
                    check(*operands)
                except Refused:
                    outcomes.append(False)
                else:
                    outcomes.append(True)

            run()
            assert sum(outcomes) >= answered * len(outcomes)

        return test

    return decorate


class Refused(Exception):
    """The operation under test raised. An error anywhere else in a law still fails it."""


def attempt(operation, *operands):
    try:
        return operation(*operands)
    except LayoutError as error:
        raise Refused from error


def values(layout, beyond=0):
    return [layout(index) for index in range(size(layout) + beyond)]


@law(INTEGER)
def test_evaluation_is_the_sum_of_digit_times_stride(a):
    slowest_first = [[digit * stride for digit in range(extent)] for extent, stride in reversed(a.leaves)]
    assert values(a) == [sum(terms) for terms in itertools.product(*slowest_first)]


@law(ANY, st.integers(0, 2000))
def test_an_index_and_its_coordinate_are_one_point(a, index):
    coordinate = idx2crd(index, a.shape)
    assert a(coordinate) == a(index)
    assert crd2idx(coordinate, a.shape) == index


@law(ANY)
def test_the_notation_reads_back(a):
    assert parse(str(a)) == a
    assert values(parse(str(a))) == values(a)


@law(INTEGER)
def test_cosize_is_the_largest_offset_plus_one(a):
    assert cosize(a) == max(values(a)) + 1


@law(ANY)
def test_coalesce_keeps_the_values(a):
    result = coalesce(a)
    assert depth(result) <= 1
    assert values(result) == values(a)
    assert coalesce(result) == result


@law(ANY)
def test_coalesce_by_mode_keeps_each_mode(a):
    assert list(coalesce(a, (1,) * len(a))) == [coalesce(mode) for mode in a]


@law(ANY)
def test_nullspace_and_filter_split_a_layout(a):
    kernel = nullspace(a)
    assert {a(index) for index in values(kernel)} == {0}
    assert len(set(values(kernel))) == size(kernel) == size(a) // size(filter(a))
    assert set(values(filter(a))) == set(values(a))


def check_composition(a, b):
    result = attempt(composition, a, b)
    assert compatible(b, result)
    assert values(result) == [a(offset) for offset in values(b)]


test_composition = law(ANY, layouts(most=3), answered=0.3)(check_composition)
test_composition_of_crowded_leaves = law(layouts(extents=(6, 4, 8)), layouts((1, 2, 3), (2, 3), 3), answered=0.2)(
    check_composition
)
test_composition_with_basis_strides = law(
    pairs(SMALL), layouts([step * E(axis) for step in (1, 2, 3, 4) for axis in (0, 1)], most=3), answered=0.3
)(check_composition)
test_composition_under_xor_strides = law(
    layouts(XOR_STEPS, (2, 4, 8), 3), layouts((1, 2, 4, 8, 16), (2, 4), 3), answered=0.3
)(check_composition)


@law(layouts(XOR_STEPS, (2, 4, 8), 3), st.permutations(Layout((2, 4, 2, 2)).leaves))
def test_xor_strides_compose_with_any_disjoint_powers_of_two(a, leaves):
    check_composition(a, grouped(leaves[:3], 0))


@law(pairs(SMALL), SMALL, SMALL, answered=0.3)
def test_a_tuple_tiler_composes_as_its_layout_does(a, first, second):
    assert attempt(composition, a, (first, second)) == composition(a, tiler_to_layout((first, second)))


@law(INTEGER, answered=0.4)
def test_complement_rises_and_avoids_the_layout(a):
    offsets = values(attempt(complement, a), beyond=10)
    assert all(low < high for low, high in itertools.pairwise(offsets))
    assert not set(offsets[1:]) & set(values(a))


@law(BASIS, answered=0.4)
def test_complement_rises_and_avoids_the_layout_on_each_axis(a):
    result = attempt(complement, a)
    assert weakly_congruent(coprofile(a), result.shape)
    offsets = values(result)
    assert all(low < high for low, high in itertools.pairwise(offsets))
    assert not set(offsets[1:]) & set(values(a))


@law(tiles())
def test_a_tile_and_its_complement_reach_every_offset_once(a):
    whole = make_layout([a, complement(a)])
    assert sorted(values(whole)) == list(range(size(whole)))
    assert [right_inverse(whole)(offset) for offset in values(whole)] == list(range(size(whole)))


@law(tiles(), st.integers(1, 300))
def test_an_extended_complement_covers_the_shape_with_the_fewest_spans(a, extent):
    span = size(a) * size(complement(a))
    whole = make_layout([a, complement(a, extent)])
    assert sorted(values(whole)) == list(range(math.ceil(extent / span) * span))


@law(INTEGER | tiles() | layouts(XOR_STEPS, most=3))
def test_right_inverse_undoes_integer_strides(a):
    result = right_inverse(a)
    assert [a(index) for index in values(result)] == list(range(size(result)))


@law(layouts((*BASIS_STEPS, E(0) + E(1), 2 * E(0) + E(1))))
def test_right_inverse_undoes_basis_strides(a):
    result = right_inverse(a)
    assert weakly_congruent(coprofile(a), result.shape)
    assert [result(a(index)) for index in values(result)] == values(result)


@law(ADDITIVE | tiles(), answered=0.4)
def test_left_inverse(a):
    result, offsets = attempt(left_inverse, a), values(a)
    assert [a(result(offset)) for offset in offsets] == offsets
    if len(set(offsets)) == size(a):
        assert [result(offset) for offset in offsets] == list(range(size(a)))


@law(layouts(most=3), tiles() | SMALL, answered=0.3)
def test_logical_divide_leads_with_the_tile_and_loses_no_value(a, b):
    result = attempt(logical_divide, a, b)
    assert result[0] == composition(a, b)
    assert set(values(result)) >= set(values(a))


@law(pairs(SMALL), st.tuples(st.integers(1, 6), st.integers(1, 6)), answered=0.3)
def test_zipped_divide_regroups_logical_divide(a, tiler):
    tile, rest = attempt(zipped_divide, a, tiler)
    by_mode = logical_divide(a, tiler)
    assert list(tile) == [mode[0] for mode in by_mode]
    assert [values(mode) for mode in rest] == [values(mode[1]) for mode in by_mode]
    assert set(values(make_layout([tile, rest]))) >= set(values(a))


@law(SMALL | layouts(BASIS_STEPS, most=2), SMALL | layouts(BASIS_STEPS, most=2), answered=0.2)
def test_logical_product_makes_disjoint_copies(a, b):
    result = attempt(logical_product, a, b)
    assert result[0] == a
    assert compatible(b, result[1])
    assert len(set(values(result))) == len(set(values(a))) * len(set(values(b)))


@pytest.mark.parametrize(("product", "block_side"), [(blocked_product, 0), (raked_product, 1)])
def test_blocked_and_raked_products_regroup_the_logical_product(product, block_side):
    @law(pairs(layouts(most=1)), pairs(layouts(most=1)), answered=0.3)
    def check(a, b):
        result = attempt(product, a, b)
        assert size(result) == size(a) * size(b)
        assert [mode[block_side] for mode in result] == list(a)
        assert [mode[1 - block_side] for mode in result] == list(logical_product(a, b)[1])

    check()


@law(st.integers(0, 3), st.integers(0, 4), st.integers(-5, 5), st.integers(0, 1 << 14), answered=0.5)
def test_a_swizzle_is_its_own_inverse_and_linear_over_xor(bits, base, shift, offset):
    swizzle = attempt(Swizzle, bits, base, shift)
    assert swizzle(swizzle(offset)) == offset
    images = [swizzle(offset & 1 << bit) for bit in range(15)]
    assert swizzle(offset) == functools.reduce(int.__xor__, images)


@law(*[st.lists(st.sampled_from(BASIS_STEPS), max_size=3).map(sum)] * 3, st.integers(0, 5))
def test_vectors_add_scale_and_order_consistently(u, v, w, factor):
    assert u + v == v + u
    assert factor * (u + v) == u * factor + v * factor
    assert (u < v) + (u == v) + (u > v) == 1
    assert (u < v) == (u + w < v + w)
