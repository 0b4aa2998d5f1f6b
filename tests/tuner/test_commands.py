"""`explain` and `doctor`, and what the commands say with no GPU."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from fake_card import GOOD, KEY, PROBLEM

from tilewright.kernels.errors import SetupError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import H100
from tilewright.kernels.runtime import driver, nvrtc
from tilewright.operators import dispatch, settings
from tilewright.results import Record

RECORD = Record(KEY, GOOD, 1.0, 2.0)


def missing(what):
    def fail(*arguments):
        raise SetupError(f"{what} was not found.")

    return fail


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    for function in ("describe", "device_count"):
        monkeypatch.setattr(driver, function, missing("The NVIDIA driver"))


def checks(printed):
    return {row["check"]: (row["status"], row["detail"]) for row in json.loads(printed.out)}


def test_explain_names_the_origin_and_keeps_a_replay_apart(command):
    settings.home().store.add(RECORD, replace(RECORD, key=KEY.with_m(4000), replayed=True))
    printed = command("explain", "32x64x64", "4000x64x64", "--format", "json")
    rows = json.loads(printed.out)
    assert [row["origin"] for row in rows] == ["tuned", "model"]
    assert (rows[0]["config"], rows[0]["replayed"], rows[1]["replayed"]) == (str(GOOD), None, str(GOOD))
    assert "No GPU was found" in printed.err and "The NVIDIA driver" in printed.err


def test_explain_prints_our_source_even_where_torch_won(command):
    settings.home().store.add(replace(RECORD, time_us=3.0))
    printed = command("explain", "32x64x64", "--source")
    assert printed.out == family(GOOD.family).kernels(GOOD, PROBLEM, H100)[0].source + "\n"
    assert "torch runs instead" in printed.err


def test_explain_draws_the_winners_tiling(command, tmp_path):
    config = dispatch.choose(replace(PROBLEM, k=128), H100, replace(dispatch.settings.current(), fallback=False)).config
    tiling = family(config.family).tiling(config, replace(PROBLEM, k=128), H100)
    printed = command("explain", "32x64x128", "--draw", "--svg", tmp_path / "tile.svg")
    assert f"A {tiling.rows} x {tiling.cols} tile" in printed.out
    assert ElementTree.parse(tmp_path / "tile.svg").getroot().tag.endswith("svg")


def test_explain_refuses_what_it_cannot_show(command):
    assert "Expected one problem" in command("explain", "8x8x8", "9x9x9", "--source", status=2).err
    assert "No family takes" in command("explain", "8x8x8", "--dtype", "int32", "--source", status=2).err
    assert "fallback" in command("explain", "8x8x8", "--dtype", "int32").out


def test_doctor_names_what_is_missing_and_still_compiles(command):
    found = checks(command("doctor", "--format", "json", status=1))
    assert found["driver"] == ("FAILED", "The NVIDIA driver was not found.")
    assert (found["compile"][0], found["launch"][0]) == ("ok", "skipped")


def test_doctor_finds_a_damaged_store_and_a_missing_compiler(command, home, monkeypatch):
    (home / "store.jsonl").write_text("{torn")
    monkeypatch.setattr(nvrtc, "version", missing("NVRTC"))
    found = checks(command("doctor", "--format", "json", status=1))
    assert [found[name][0] for name in ("store", "nvrtc", "compile")] == ["FAILED", "FAILED", "skipped"]


def test_doctor_runs_a_kernel_where_all_is_well(timer, command, monkeypatch):
    monkeypatch.setattr(driver, "describe", lambda index: H100)
    monkeypatch.setattr(driver, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "driver_version", lambda: "13.0")
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda kernel: nvrtc.Cubin(b"", ""))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert checks(command("doctor", "--format", "json"))["launch"] == ("ok", "128x128x128 bf16 gave the right result")


def test_tuning_with_no_gpu_names_the_cause(command, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "error: The NVIDIA driver" in command("tune", "32x64x64", status=2).err
