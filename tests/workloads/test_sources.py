"""Shapes, built-in suites and limits."""

import gzip
import subprocess
import sys
from collections import Counter

import pytest

from tilewright.kernels.dtypes import DType
from tilewright.kernels.errors import ArgumentError, ArgumentTypeError
from tilewright.kernels.family import best_family
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Precision, Problem
from tilewright.tuner.workloads import Entry, ReadSettings, Workload, read_workloads, reading
from tilewright.tuner.workloads.suites import SUITES


def test_shapes_problems_and_lists_of_them_merge():
    problem = Problem.of(16, 4096, 1024)
    workload = read_workloads("16x4096x1024", [problem, "16X4096X1024"], Workload([Entry(problem, 4)]))
    assert list(workload) == [Entry(problem, 7)]


def test_tf32_applies_to_fp32_alone():
    workload = read_workloads("8x8x8", Problem.of(8, 8, 8), settings=ReadSettings(dtype=DType.FP32, tf32=True))
    assert [problem.precision for problem in workload.problems] == [Precision.TF32, Precision.FULL]


def test_the_cost_is_the_count_times_the_recorded_or_estimated_time():
    often, large, slow = (Problem.of(m, 8, 8) for m in (1, 50, 2))
    workload = Workload([Entry(large), Entry(often, 30, "a"), Entry(often, 30, "b"), Entry(slow, time_us=99.0)])
    assert [entry.problem for entry in workload.by_cost(lambda problem: problem.m)] == [slow, often, large]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("16x4096", "Expected MxNxK, a suite \\(dense, .*no such file"),
        ("0x8x8", "1 or more"),
        ("99999999999x8x8", "m between 1 and"),
        ("2000000x2000000x8", "at most 1 TiB"),
        (".", "a readable file"),
    ],
)
def test_a_bad_argument_is_named(source, message):
    with pytest.raises(ArgumentError, match=f"^{source}: .*{message}"):
        read_workloads(source)


@pytest.mark.parametrize("source", [(16, 4096, 4096), b"dense", None])
def test_other_types_are_refused(source):
    with pytest.raises(ArgumentTypeError, match="Expected a workload such as"):
        read_workloads(source)


@pytest.mark.parametrize(("size_bytes", "message"), [(1 << 30, "at most 32 MiB"), (33 << 30, "at most 32 GiB")])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, size_bytes, message):
    with (path := tmp_path / "sparse").open("wb") as file:
        file.truncate(size_bytes)
    with pytest.raises(ArgumentError, match=message):
        read_workloads(path)


def test_the_limit_holds_for_what_a_file_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_STREAMED_BYTES", 100_000)
    with pytest.raises(ArgumentError, match="once unpacked"):
        read(gzip.compress(b'{"traceEvents": [' + b"{}," * 100_000))


@pytest.mark.parametrize("table", ["m,n,k\n" + "x\n" * 100_001, "[" + "{}," * 100_000 + "{}]"], ids=["csv", "json"])
def test_too_many_rows_are_refused_before_the_first_is_read(read, table):
    with pytest.raises(ArgumentError, match="at most 100,000 rows"):
        read(table)


def test_too_many_problems_are_refused(read, monkeypatch):
    monkeypatch.setattr("tilewright.tuner.workloads.workload.MAX_PROBLEMS", 2)
    with pytest.raises(ArgumentError, match="line 5: Expected at most 2 different problems"):
        read("m,n,k\n1,8,8\n2,8,8\n1,8,8\n3,8,8\n")


@pytest.mark.parametrize(
    ("suite", "groups"),
    [
        ("batched", {"batched": 10}),
        ("fused", {"gated_silu": 6, "bias_gelu": 3, "bias_residual": 3}),
        ("scaled", {"fp8_tensor": 8, "fp8_row": 8, "fp8_block": 8, "int8": 7}),
        ("grouped", {"grouped": 12}),
        ("layers", dict.fromkeys(("llama3-8b", "llama3-8b-tp8", "llama3-70b", "llama3-70b-tp8", "qwen3-8b"), 70)),
    ],
)
def test_a_suite_has_its_groups(suite, groups):
    assert Counter(entry.group for entry in read_workloads(suite)) == groups


def test_a_gated_problem_does_the_work_of_both_halves():
    assert read_workloads("fused").problems[0].flops == Problem.of(16, 28672, 4096).flops


def test_groups_and_tokens_narrow_a_suite():
    workload = read_workloads("layers", settings=ReadSettings(tokens=(16,), groups=("llama3-70b-tp8",)))
    shapes = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584), (16032, 8192)]
    assert workload.problems == [Problem.of(16, n, k) for n, k in shapes]
    with pytest.raises(ArgumentError, match=r"one of the groups \(decode, .*'decod'"):
        read_workloads("dense", settings=ReadSettings(groups=("decod",)))


def test_no_untuned_problem_is_in_a_suite_that_gets_tuned():
    tuned = read_workloads(name for name in SUITES if name != "untuned").problems
    assert not set(read_workloads("untuned").problems) & set(tuned)


def test_a_family_takes_every_problem_of_every_suite():
    assert [problem for problem in read_workloads(SUITES).problems if not best_family(problem, H100)] == []


def test_reading_does_not_import_torch(data):
    program = (
        "import sys, tilewright.tuner.workloads as w; w.read_workloads(sys.argv[1:]); print('torch' in sys.modules)"
    )
    command = [sys.executable, "-P", "-c", program, "fused", data / "cpu_trace.json.gz"]
    assert subprocess.check_output(command, text=True) == "False\n"
