"""Configs drawn from each family's space compile to real cubins, and compute exactly."""

from dataclasses import replace

import pytest
from emulator import SMALL_H100, EmulatedDevice
from harness import CUBINS, Case, check, compiled_sample

from tilewright.kernels.config import Config
from tilewright.kernels.gpu import H100, Gpu
from tilewright.kernels.portable.family import FAMILY as PORTABLE
from tilewright.kernels.problem import Precision, Problem
from tilewright.tuner.workloads.fusions import with_fusion

CARDS = [
    Gpu("A100", 80, 108, 164 * 1024),
    Gpu("A10", 86, 72, 100 * 1024),
    Gpu("L40S", 89, 142, 100 * 1024),
    H100,
    Gpu("B200", 100, 148, 228 * 1024),
    Gpu("RTX 5090", 120, 170, 100 * 1024),
]
# Between them they use every instruction of the portable family.
KINDS = [
    with_fusion(Problem.of(4096, 4096, 4096, b_major="n"), "bias_gelu"),
    Problem.of(4096, 4096, 4096, "fp64"),
    Problem.of(4096, 4096, 4096, "e4m3", out_dtype="e4m3"),
    Problem.of(4096, 4096, 4096, "fp32", precision=Precision.TF32),
    Problem.of(4096, 4096, 4096, "int8"),
    Problem.of(4096, 4096, 4096, "fp32"),
    Problem.of(4095, 4097, 4099, "fp16"),
]
# As (M, N, K): a space depends on its shape.
SHAPES = {"decode": (7, 328, 1096), "ragged": (328, 392, 200)}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("majors", ["kk", "mn"])
def test_sampled_configs_are_exact(family, card, level, shape, majors):
    problem = Problem.of(*shape, "bf16", *majors, a_aligned=True)
    case = Case(problem, card)
    for config in compiled_sample(family, problem, card.gpu, level.pick(2, 25, 250)):
        case.check(config)


def test_configs_for_a_large_problem_are_exact_on_any_m(family, card, level):
    """Stored winners also serve their neighbours in M."""
    problem = Problem.of(8192, 520, 264)
    for config in compiled_sample(family, problem, card.gpu, level.pick(2, 25, 250)):
        for m in (1, 256, 257):
            check(config, problem.with_m(m), card)


@pytest.mark.parametrize("gpu", CARDS, ids=lambda gpu: gpu.arch)
def test_portable_kernels_compile_for_every_card(gpu, level):
    kinds = [problem for problem in KINDS if not PORTABLE.why_unsupported(problem, gpu)]
    assert len(kinds) == len(KINDS) - (gpu.capability < 89)  # only FP8 needs more than sm_80
    turn = CARDS.index(gpu)
    for problem in level.pick([kinds[0], kinds[1 + turn % (len(kinds) - 1)]], kinds, kinds):
        for config in compiled_sample(PORTABLE, problem, gpu, level.pick(1, 2, 10)):
            (kernel,) = PORTABLE.kernels(config, problem, gpu)
            cubin = CUBINS.get(kernel)
            assert cubin.image.startswith(b"\x7fELF") and f"for '{gpu.arch}'" in cubin.report
            assert kernel.smem_bytes <= gpu.smem_per_cta_bytes()


def test_the_fp64_instruction_of_older_cards_is_exact(emulator):
    card, problem = EmulatedDevice(replace(SMALL_H100, capability=80)), Problem.of(70, 90, 50, "fp64", b_major="n")
    (config,) = compiled_sample(PORTABLE, problem, card.gpu, 1)
    assert "m8n8k4" in PORTABLE.kernels(config, problem, card.gpu)[0].source
    check(config, problem, card)


@pytest.mark.parametrize("problem", KINDS, ids=lambda problem: problem.dtype)
def test_a_portable_shortlist_fits_a_small_card(problem):
    for gpu in CARDS[:2]:
        if not PORTABLE.why_unsupported(problem, gpu):
            shortlist = PORTABLE.shortlist(problem, gpu)
            assert shortlist
            assert not any(PORTABLE.why_illegal(config, problem, gpu) for config in shortlist)


def test_a_space_is_legal_distinct_ranked_and_storable(family):
    problem = Problem.of(640, 4096, 4096)
    configs, times_us = zip(*family.ranked(problem, H100), strict=True)
    assert len(set(configs)) == len(set(map(str, configs))) == len(configs) > 100
    assert list(times_us) == sorted(times_us) and times_us[0] > problem.flops / 1e9  # no faster than 1 PFLOP/s
    for config in configs[::7]:
        assert family.why_illegal(config, problem, H100) is None
        assert Config.from_json(config.to_json()) == config
