"""`tilewright bench`, on a fake card."""

import json
from dataclasses import replace

import pytest
from fake_card import CUBLASLT_US, EPILOGUE_US, GOOD, KEY, NO_PDL_US, PROBLEM, QUICK_TORCH_M, THAT, TORCH_US, time_us

from tilewright.kernels.errors import CompileError
from tilewright.kernels.gpu import H100
from tilewright.kernels.runtime import identity
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.nvrtc import Cubin
from tilewright.operators import settings
from tilewright.results import Record
from tilewright.results.runs import Run
from tilewright.tuner.bench.rows import PLAIN, BenchRow
from tilewright.tuner.bench.running import bench_each
from tilewright.tuner.measure.baselines import Baselines, plain_problem
from tilewright.tuner.measure.methods import SUSTAINED
from tilewright.tuner.tuning.loop import Request
from tilewright.tuner.tuning.winners import tune_each
from tilewright.tuner.workloads import Entry, read_workloads


def workload(tmp_path, *rows):
    path = tmp_path / "shapes.csv"
    path.write_text("\n".join(["group,m,n,k,dtype,epilogue", *rows]))
    return path


def saved_run():
    (run,) = Run.read_all(settings.home().runs)
    return run


def test_a_row_holds_every_peer_of_one_race(timer, command):
    settings.home().store.add(Record(KEY, GOOD, 1.0, 2.0))
    (printed,) = json.loads(command("bench", "32x64x64", "--format", "json").out)
    (row,) = saved_run().measurements
    assert (row.config, row.origin) == (GOOD, "tuned")
    expected_us = time_us(GOOD), time_us(GOOD) + NO_PDL_US, TORCH_US, min(filter(None, CUBLASLT_US))
    assert (row.time_us, row.no_pdl_us, row.torch_us, row.cublaslt_us) == pytest.approx(expected_us)
    assert 1e-3 < row.error < 1.1 * row.torch_error < 3e-3
    assert printed["over_torch"] == pytest.approx(TORCH_US / time_us(GOOD))


def test_a_run_tells_whether_a_row_s_kernel_has_changed(timer, command, change_kernels):
    command("bench", "32x64x64", "16x64x64")
    assert identity.verify(saved_run().measured(), settings.cubins()) == ["same"] * 2
    change_kernels()
    assert identity.verify(saved_run().measured(), settings.cubins()) == ["changed"] * 2


def test_losses_wrong_results_and_unsupported_shapes_are_listed(timer, command, tmp_path):
    settings.home().store.add(Record(KEY, THAT["is 5% off"], 1.0, 2.0))
    rows = "a,32,64,64,bf16,", f"a,{QUICK_TORCH_M},128,64,bf16,", "b,8,8,8,int32,", "b,4096,4096,4096,bf16,"
    printed = command("bench", workload(tmp_path, *rows))
    assert "Unsupported: 32x64x64 bf16. Wrong result" in printed.err
    assert f"Loss: {QUICK_TORCH_M}x128x64 bf16 runs at 0." in printed.err
    assert "Unsupported: 8x8x8 int32. No family takes" in printed.err
    assert "Unsupported: 4096x4096x4096 bf16. Measuring it takes" in printed.err
    assert [(it.group, it.unsupported, it.losses) for it in saved_run().by_group()] == [("a", 1, 1), ("b", 2, 0)]
    assert "worst_over_torch" in printed.out


def test_torch_counts_only_with_fallback(timer, command, tmp_path):
    settings.home().store.add(Record(KEY, GOOD, 2.0, 1.0))
    for flags, config, expected_us in [([], GOOD, time_us(GOOD)), (["--fallback"], None, TORCH_US)]:
        command("bench", "32x64x64", "--output", tmp_path / "run.json", *flags)
        (row,) = Run.read(tmp_path / "run.json").measurements
        assert (row.config, row.time_us, row.origin) == (config, pytest.approx(expected_us), "tuned")


def test_a_kernel_that_is_rejected_is_passed_over(timer, monkeypatch):
    settings.home().store.add(Record(KEY, GOOD, 1.0, 2.0))

    def get(self, kernel):
        if "wgmma" not in kernel.source:
            raise CompileError("it spills")
        return Cubin(b"", "")

    monkeypatch.setattr(CubinCache, "get", get)
    (bench_row,) = bench_each(timer, [Entry(PROBLEM)])
    assert (bench_row.own.config.family, bench_row.own.origin) == ("hopper", "model")


@pytest.mark.parametrize(("epilogue", "n"), [("gated_silu", 32), ("bias_gelu", 64)])
def test_fused_work_races_our_plain_product(timer, tmp_path, epilogue, n):
    (entry,) = read_workloads(workload(tmp_path, f"f,32,{n},64,bf16,{epilogue}"))
    assert plain_problem(entry.problem) == PROBLEM
    settings.home().store.add(Record(KEY, GOOD, 1.0, 2.0))
    (bench_row,) = bench_each(timer, [entry])
    assert bench_row.own.others_us == pytest.approx({PLAIN: time_us(GOOD)})
    assert bench_row.own.time_us == pytest.approx(time_us(bench_row.own.config) + EPILOGUE_US)
    assert bench_row.own.cublaslt_us is None


def test_torch_compile_races_on_request_and_a_peer_that_fails_is_named(timer, command, tmp_path):
    rows = (f"f,{m},64,64,bf16,bias_gelu" for m in (32, QUICK_TORCH_M))
    printed = command("bench", workload(tmp_path, *rows), "--compiled")
    assert [row.others_us.get("torch.compile") for row in saved_run().measurements] == [pytest.approx(TORCH_US), None]
    assert f"Not raced: torch.compile on {QUICK_TORCH_M}x64x64" in printed.err
    assert "Triton is missing" in printed.err


def test_a_record_and_its_row_can_come_from_one_race(timer):
    (tuned,) = tune_each(timer, [Request(KEY, trials=3, baselines=Baselines())])
    row = BenchRow.of(Entry(PROBLEM), KEY, H100, tuned.record.config, tuned.results).own
    assert (row.time_us, row.torch_us, row.origin) == (tuned.record.time_us, tuned.record.torch_us, "tuned")
    assert row.no_pdl_us == pytest.approx(row.time_us + NO_PDL_US)


def test_sustained_load_is_named_in_the_run(timer, command, monkeypatch):
    monkeypatch.setattr("tilewright.tuner.commands.bench.SUSTAINED", replace(SUSTAINED, block_s=0.005))
    command("bench", "32x64x64", "--sustained")
    run = saved_run()
    assert "blocks of 0.005 s" in run.method
    assert run.measurements[0].torch_us == pytest.approx(TORCH_US)


def test_compare_fails_on_a_regression_alone(timer, command, tmp_path):
    path = tmp_path / "old.json"
    command("bench", "32x64x64", "--output", path)
    assert "None of the 1 problems" in command("bench", "32x64x64", "--compare", path).err
    old = Run.read(path)
    replace(old, measurements=(replace(old.measurements[0], time_us=old.measurements[0].time_us / 1.1),)).write(path)
    assert "Regression: 32x64x64 bf16: slower" in command("bench", "32x64x64", "--compare", path, status=1).err
    assert "share a problem" in command("bench", "8x8x8", "--compare", path, status=2).err
    assert "missing.json" in command("bench", "8x8x8", "--compare", tmp_path / "missing.json", status=2).err


def test_an_interrupted_run_keeps_its_rows(timer, command, monkeypatch):
    load = timer.load

    def interrupted(key):
        if key.problem.m == 40:
            raise KeyboardInterrupt
        load(key)

    monkeypatch.setattr(timer, "load", interrupted)
    command("bench", *(f"{m}x64x64" for m in (8, 16, 32, 40)), status=130)
    assert [row.problem.m for row in saved_run().measurements] == [8, 16, 32]
