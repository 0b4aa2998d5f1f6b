"""Atoms, tilings, shared tiles and multicast, against the formulas of the PTX manual."""

from itertools import product

import pytest

from tilewright.layouts import size
from tilewright.layouts.atoms import fma, matrix_copy_rows, mma_sync, wgmma, wide_dmma
from tilewright.layouts.cluster import Cluster
from tilewright.layouts.shared import SharedTile, bank_conflicts, conflict_free_swizzle
from tilewright.layouts.swizzle import Swizzle
from tilewright.layouts.tiling import Tiling, tilings


def image(layout):
    return sorted(layout(index) for index in range(size(layout)))


@pytest.mark.parametrize(
    "atom", [wgmma(8), wgmma(104), mma_sync(), mma_sync(8), wide_dmma(), fma()], ids=lambda it: it.shape
)
def test_an_atom_gives_each_sum_one_owner(atom):
    assert image(atom.accumulator) == list(range(atom.rows * atom.cols))


def test_wgmmas_fragment_is_the_hardwares():
    atom = wgmma(24)
    for thread, value in product(range(128), range(12)):
        warp, lane = divmod(thread, 32)
        row, col = 16 * warp + lane // 4 + 8 * (value // 2 % 2), 8 * (value // 4) + 2 * (lane % 4) + value % 2
        assert atom.accumulator(thread, value) == row + 64 * col


def test_stmatrix_lanes_point_at_the_rows_of_a_16x16_block():
    starts = matrix_copy_rows(wgmma(16).accumulator)
    for thread in range(128):
        warp, lane = divmod(thread, 32)
        assert starts(thread) == 16 * warp + lane % 16 + 64 * 8 * (lane // 16)


def test_enumerated_tilings_cover_their_tiles_once_and_fit():
    found = list(tilings([wgmma(8), wgmma(40)], [(1, 1), (2, 1), (1, 2)], [(1, 1), (2, 1), (2, 2)], max_values=40))
    assert len(found) == 15  # four atoms of 40 columns would take 80 values
    for tiling in found:
        assert tiling.is_exact and tiling.values <= 40
        assert image(tiling.accumulator) == list(range(tiling.rows * tiling.cols))


@pytest.mark.parametrize(("rows", "cols", "groups"), [(192, 64, (2, 1)), (64, 96, (1, 1)), (128, 64, (1, 2))])
def test_a_ragged_division_is_not_exact(rows, cols, groups):
    assert not Tiling(wgmma(64), rows, cols, groups).is_exact


@pytest.mark.parametrize("tiling", [Tiling(wgmma(24), 64, 24), Tiling(wgmma(16), 256, 32, (2, 1))], ids=["one", "four"])
@pytest.mark.parametrize(("by_row", "by_col"), list(product([False, True], repeat=2)))
def test_values_share_a_number_just_when_they_share_the_coordinates_asked_for(tiling, by_row, by_col):
    places = [(tiling.row_of(5, value) * by_row, tiling.col_of(5, value) * by_col) for value in range(tiling.values)]
    firsts = list(dict.fromkeys(places))
    numbers = tiling.distinct_values(by_row, by_col)
    assert [numbers(value) for value in range(tiling.values)] == [firsts.index(place) for place in places]


@pytest.mark.parametrize(("line_bytes", "bits"), [(16, 0), (32, 1), (64, 2), (128, 3)])
def test_the_swizzle_is_the_narrowest_without_conflicts(line_bytes, bits):
    assert conflict_free_swizzle(line_bytes) == Swizzle(bits, 4, 3)
    assert bank_conflicts(line_bytes, Swizzle(0, 4, 3)) == 2**bits


@pytest.mark.parametrize(("span_bytes", "row_major"), list(product([32, 64, 128], [True, False])))
def test_a_shared_tile_has_no_gaps(span_bytes, row_major):
    tile = SharedTile(128, 64, 2, span_bytes, row_major)
    assert image(tile.layout) == list(range(0, tile.bytes, 2))


def test_descriptors_match_known_values():
    along_k, along_m = SharedTile(128, 64, 2, 128), SharedTile(128, 64, 2, 128, row_major=False)
    assert along_k.descriptor >> 32 == along_m.descriptor >> 32 == 0x40000040
    assert along_m.descriptor >> 16 & 0x3FFF == 512
    assert (along_k.layout(0, 16) >> 4, along_m.layout(0, 16) >> 4) == (2, 128)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (2, 1), (1, 4), (2, 2), (4, 2), (2, 4)])
def test_a_multicast_reaches_just_the_ranks_that_need_the_tile(m, n):
    cluster = Cluster(m, n)
    for axis, multicast in enumerate((cluster.a, cluster.b)):
        tile_of = cluster.coordinate(axis)
        for rank in range(cluster.size):
            needing = [other for other in range(cluster.size) if tile_of(other) == tile_of(rank)]
            assert multicast.mask << needing[0] == sum(1 << other for other in needing)
            assert multicast.member_of(rank) == needing.index(rank)
