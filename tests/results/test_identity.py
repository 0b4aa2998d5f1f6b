"""A fingerprint follows the machine code and the launch, and nothing else. These compile real kernels."""

import re
from dataclasses import replace

import pytest

from tilewright.kernels.config import FamilyName
from tilewright.kernels.errors import SetupError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import H100
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime import identity, nvrtc
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.identity import Measured, Verdict
from tilewright.tuner.workloads.fusions import with_fusion

HOPPER = family(FamilyName.HOPPER)
PROBLEM, CONFIG = with_fusion(Problem.of(256, 512, 1024), "bias_gelu"), HopperConfig(64, 64, 64, 4)


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    return CubinCache(tmp_path_factory.mktemp("cubins"))


@pytest.fixture(scope="module")
def measured(cubins):
    return Measured(CONFIG, PROBLEM, H100, identity.fingerprint(CONFIG, PROBLEM, H100, cubins))


@pytest.fixture
def verdict_after(measured, cubins, monkeypatch):
    """The verdict once the family's kernel has been edited."""
    monkeypatch.setattr(CubinCache, "build", lambda *_: {})  # one kernel compiles sooner than a pool starts

    def verdict(edit):
        plan = HOPPER.plan

        def edited_plan(*arguments):
            (launch,) = (old := plan(*arguments)).launches
            assert edit(launch.kernel) != launch.kernel
            return replace(old, launches=(replace(launch, kernel=edit(launch.kernel)),))

        monkeypatch.setattr(HOPPER, "plan", edited_plan)
        return identity.verify([measured], cubins)[0]

    return verdict


def test_comments_names_and_unused_constants_change_nothing(verdict_after):
    def reworded(kernel):
        source = re.sub(r"\bParams\b", "Arguments", kernel.source).replace(kernel.name, "a_much_longer_kernel_name")
        return replace(
            kernel, name="a_much_longer_kernel_name", source=f"// Note.\nconstexpr int UNUSED = 7;\n{source}"
        )

    assert verdict_after(reworded) is Verdict.SAME


def test_a_coefficient_of_the_epilogue_changes_it(verdict_after):
    def other_coefficients(kernel):
        return replace(kernel, source=re.sub(r"(\d\.\d{3})\d(\d{2,}(?:e-?\d+)?f)", r"\g<1>55\2", kernel.source))

    assert verdict_after(other_coefficients) is Verdict.CHANGED


def test_a_buffer_s_size_changes_it(verdict_after):
    assert verdict_after(lambda kernel: replace(kernel, smem_bytes=kernel.smem_bytes + 128)) is Verdict.CHANGED


def test_a_kernel_that_no_longer_compiles_has_changed(verdict_after):
    assert verdict_after(lambda kernel: replace(kernel, source="no C++")) is Verdict.CHANGED


def test_a_launch_s_numbers_change_it_though_the_cubin_is_the_same(measured, cubins):
    other = replace(CONFIG, prefetch=CONFIG.prefetch + 1)
    assert HOPPER.kernels(other, PROBLEM, H100) == HOPPER.kernels(CONFIG, PROBLEM, H100)
    assert identity.verify([measured, replace(measured, config=other)], cubins) == [Verdict.SAME, Verdict.CHANGED]


@pytest.mark.parametrize(("value", "verdict"), [(0, Verdict.SAME), (1, Verdict.CHANGED)])
def test_a_new_last_parameter_counts_only_if_it_is_set(measured, cubins, monkeypatch, value, verdict):
    plan = HOPPER.plan

    def longer_plan(*arguments):
        (launch,) = (old := plan(*arguments)).launches
        return replace(old, launches=(replace(launch, fields=(*launch.fields, value)),))

    monkeypatch.setattr(HOPPER, "plan", longer_plan)
    assert identity.verify([measured], cubins) == [verdict]


def test_what_another_compiler_built_is_unverified(measured, cubins):
    major, minor = nvrtc.version()
    others = ["", "0123456789ab", f"11.8.89:{'0' * 16}", f"{major}.{minor}.9999:{'0' * 16}"]
    assert set(identity.verify([replace(measured, fingerprint=it) for it in others], cubins)) == {Verdict.UNVERIFIED}


def test_with_no_nvrtc_everything_is_unverified(measured, cubins, monkeypatch):
    def missing():
        raise SetupError("NVRTC was not found.")

    monkeypatch.setattr(nvrtc, "version", missing)
    assert identity.verify([measured], cubins) == [Verdict.UNVERIFIED]
