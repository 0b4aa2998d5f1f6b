"""What the portable family refuses, and what its cost model prefers."""

import pytest

from tilewright.kernels.errors import ConfigError
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.portable.family import FAMILY
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.executable import bind

LARGE = Problem.of(4096, 4096, 4096)


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"tile_m": 96}, "tile_m is 96, not one of"),
        ({"stages": -1}, "stages is -1, not one of"),
        ({"warps_m": 4, "warps_n": 4}, "it has 16 warps"),
        ({"tile_m": 16}, "smaller than one m16n8k16 atom"),
        ({"tile_k": 16}, "less than two steps"),
        ({"tile_n": 16}, "smaller than one ldmatrix"),
        ({"tile_m": 256, "tile_n": 256}, "registers, more than 255"),
        ({"tile_k": 256, "stages": 8}, "bytes of shared memory"),
    ],
)
def test_an_illegal_config_is_refused_with_its_reason(emulator, knobs, reason):
    with pytest.raises(ConfigError, match=reason):
        bind(PortableConfig(**knobs), LARGE, {}, emulator, cubins=None)


@pytest.mark.parametrize(
    ("problem", "capability", "reason"),
    [
        (LARGE, 75, "it needs sm_80 or later, not sm_75"),
        (Problem.of(64, 64, 64, "e4m3"), 86, "FP8 needs sm_89 or later, not sm_86"),
        (Problem.of(64, 64, 64, "bf16", b_dtype="fp16"), 90, "no instruction multiplies bf16 by fp16"),
    ],
)
def test_an_unsupported_problem_has_a_reason(problem, capability, reason):
    assert FAMILY.why_unsupported(problem, Gpu("A card", capability, 80, 100 * 1024)) == reason


def test_the_model_wants_wide_tiles_for_a_large_problem_and_many_for_a_thin_one():
    (large, _), (thin, _) = (FAMILY.ranked(problem, H100)[0] for problem in (LARGE, LARGE.with_m(8)))
    assert large.tile_m * large.tile_n == 128 * 256
    assert thin.tile_m <= 32 and LARGE.n // thin.tile_n >= H100.sm_count // 2
