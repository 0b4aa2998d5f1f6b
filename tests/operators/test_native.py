"""The native launch cache repeats what Python did, and nothing else. `test_enable.py` runs under it too."""

import os
import select
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from calling import assert_right, on_our_kernels

import tilewright.operators as ops
from tilewright.operators import aten_kernel, dispatch, override
from tilewright.operators.native import build
from tilewright.operators.native.loader import Loader
from tilewright.results.home import Home

pytestmark = pytest.mark.usefixtures("kernels_only")


@pytest.fixture
def in_python(monkeypatch):
    """The calls that have reached the kernel in Python."""
    calls, find = [], aten_kernel.find
    monkeypatch.setattr(aten_kernel, "find", lambda kind, values: calls.append(kind) or find(kind, values))
    return calls


def settle(call):
    for _ in range(2):
        call()


@pytest.mark.parametrize("k", [64, 8192, 61], ids=["plain", "split", "repacked"])
def test_a_repeated_call_runs_no_python_and_follows_its_tensors(native, in_python, draw, k):
    with ops.enable():
        settle(lambda: torch.addmm(draw(64), draw(8, k), draw(64, k).T))
        in_python.clear()
        operands = [(draw(64), draw(8, k), draw(64, k).T) for _ in range(3)]
        with on_our_kernels(calls=3):
            results = [torch.addmm(*each) for each in operands]
    assert not in_python
    for result, (bias, a, b) in zip(results, operands, strict=True):
        assert_right(result, a.double() @ b.double() + bias.double())


def test_a_call_that_torch_runs_is_repeated_and_counted(native, in_python, x, weight):
    ops.GlobalOptions().fallback = True
    a, b = x.cfloat(), weight.cfloat().T
    with ops.enable():
        settle(lambda: a @ b)
        in_python.clear()
        before, found = ops.stats().families["torch"], a @ b
    assert (in_python, ops.stats().families["torch"]) == ([], before + 1)
    assert torch.equal(found, a @ b)


def test_another_alignment_or_stride_is_another_call(native, draw, weight):
    whole = draw(24 * 128 + 8)
    views = [whole.as_strided((24, 64), (pitch, 1), start) for pitch, start in [(64, 0), (64, 1), (128, 0), (64, 8)]]
    with ops.enable():
        results = [[view @ weight.T for view in views] for _ in range(3)][-1]
    for result, view in zip(results, views, strict=True):
        assert_right(result, view.double() @ weight.double().T)


def test_an_out_that_overlaps_an_operand_never_reaches_our_kernel(native, draw):
    a, b = draw(64, 64), draw(64, 64)
    with ops.enable():
        settle(lambda: torch.mm(a, b, out=torch.empty_like(a)))
        with on_our_kernels(calls=0):
            torch.mm(a, b, out=a)
        dispatch.forget_choices()
        with on_our_kernels(calls=1):
            torch.mm(a, b, out=a), torch.mm(a, b, out=torch.empty_like(a))


def test_options_and_new_winners_are_heeded(native, in_python, grids, draw):
    a, b = draw(256, 64), draw(512, 64).T
    with ops.enable():
        settle(lambda: a @ b)
        with ops.options(sm_limit=2):
            a @ b
            assert grids[-1][1] <= 2
        for change in (dispatch.forget_choices, lambda: setattr(ops.GlobalOptions(), "pdl", False)):
            settle(lambda: a @ b)
            change()
            in_python.clear()
            a @ b
            assert len(in_python) == 1


def test_a_new_thread_gets_the_same_bits(native, x, weight):
    found = []
    with ops.enable():
        settle(lambda: x @ weight.T)
        (thread := threading.Thread(target=lambda: found.extend(x @ weight.T for _ in range(3)))).start()
        thread.join()
        assert [torch.equal(each, x @ weight.T) for each in found] == [True] * 3


def enabled_and_built(monkeypatch):
    monkeypatch.setattr(override, "_loader", loader := Loader())
    with ops.options(precompile=True):
        switch = ops.enable()
    loader._builder.join()
    return switch


def test_it_takes_over_once_it_is_built(native_library, in_python, monkeypatch, x, weight):
    monkeypatch.setattr(build, "load", lambda home: native_library._functions)
    with enabled_and_built(monkeypatch), on_our_kernels(calls=6):
        results = [x @ weight.T for _ in range(6)]
    assert len(in_python) <= 3 and all(torch.equal(each, results[0]) for each in results)
    with on_our_kernels(calls=0):
        x @ weight.T


def test_without_a_compiler_it_warns_once_and_python_serves(monkeypatch, x, weight):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with enabled_and_built(monkeypatch), on_our_kernels(calls=2), pytest.warns(match="no-such-compiler") as caught:
        settle(lambda: x @ weight.T)
    assert len(caught) == 1


def test_it_takes_over_on_a_second_thread_once_the_first_has_stopped(native_library, in_python, monkeypatch, x, weight):
    is_built = threading.Event()
    monkeypatch.setattr(build, "load", lambda home: is_built.wait() and native_library._functions)
    monkeypatch.setattr(override, "_loader", loader := Loader())
    with ops.options(precompile=True), ops.enable():
        (thread := threading.Thread(target=lambda: x @ weight.T)).start()
        thread.join()
        is_built.set()
        loader._builder.join()
        for alone_s, reaches_python in [(3600, True), (0, False)]:
            monkeypatch.setattr(override, "ALONE_S", alone_s)
            for _ in range(4):
                in_python.clear()
                x @ weight.T
            assert bool(in_python) is reaches_python


def test_a_library_that_was_cut_short_is_not_loaded(native_library, home):
    whole, path = Path(native_library._functions._name).read_bytes(), build._path(Home.at(home))
    path.parent.mkdir()
    path.write_bytes(whole[:20000])
    assert build.cached(Home.at(home)) is None


def test_the_compiler_ends_with_the_program(tmp_path):
    os.mkfifo(alive := tmp_path / "alive")
    (compiler := tmp_path / "compiler").write_text(f"#!/bin/sh\nsleep 600 >{shlex.quote(str(alive))} &\nwait\n")
    compiler.chmod(0o755)
    code = "import sys, tilewright.operators as ops; ops.enable(); sys.stdin.read()"
    environment = os.environ | {"CXX": str(compiler), "TILEWRIGHT_PRECOMPILE": "1"}
    program = subprocess.Popen([sys.executable, "-P", "-c", code], stdin=subprocess.PIPE, env=environment)
    with alive.open() as pipe:  # it opens once the compiler's child runs, and ends when that does
        program.communicate()
        assert select.select([pipe], [], [], 60)[0]
