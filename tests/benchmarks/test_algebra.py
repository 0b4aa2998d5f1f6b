"""Host time of the algebra. Nothing in it is cached, so every round does the whole work."""

import pytest

from tilewright.layouts import E, composition, parse, tiler_to_layout

WGMMA_64X256_ACCUMULATOR = parse("((4,8,4),(2,2,32)):((128,1,16),(64,8,512))")


@pytest.mark.parametrize(
    ("tile", "last_element"),
    [(parse("(64,256):(4096,1)"), 63 * 4096 + 255), (tiler_to_layout((64, 256)), 63 * E(0) + 255 * E(1))],
    ids=["offsets", "coordinates"],
)
def test_composing_a_wgmma_accumulator(benchmark, tile, last_element):
    per_thread = benchmark(composition, tile, WGMMA_64X256_ACCUMULATOR)
    assert per_thread(127, 127) == last_element
