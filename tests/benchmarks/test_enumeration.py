"""Host time of listing the legal tilings, and of ranking a problem's configs."""

from itertools import count

import pytest

from tilewright.kernels.family import GENERATED, family
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.layouts.atoms import wgmma
from tilewright.layouts.tiling import tilings


@pytest.mark.benchmark(group="enumerating")
@pytest.mark.parametrize("name", GENERATED)
def test_ranking_a_new_shapes_configs(benchmark, name):
    """What depends on the dtype and the majors alone is kept from the first round, as it is over a workload."""
    problems = (Problem.of(m, 4096, 4096) for m in count(500, 8))
    ranked = benchmark.pedantic(
        family(name).ranked, setup=lambda: ((next(problems), H100), {}), rounds=3, warmup_rounds=1
    )
    assert len(ranked) > 100


@pytest.mark.benchmark(group="enumerating")
def test_listing_wgmma_tilings(benchmark):
    """Nothing in it is cached."""
    atoms = [wgmma(width, 2) for width in range(8, 257, 8)]
    groups, repeats = [(1, 1), (2, 1), (1, 2)], [(1, 1), (2, 1), (1, 2)]
    found = benchmark.pedantic(lambda: list(tilings(atoms, groups, repeats, max_values=128)), rounds=3)
    assert len(found) == len(groups) * (32 + 16 + 16)  # a repeat halves the widest instruction that fits
