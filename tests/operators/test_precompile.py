"""Compiling ahead, in real worker processes."""

import subprocess
import sys
import threading
import warnings
from dataclasses import replace

import pytest
from calling import assert_right

import tilewright.operators as ops
from tilewright.kernels.errors import CompileError
from tilewright.kernels.family import family
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.pool import Priority
from tilewright.operators import dispatch, precompile, prepare, settings


def prefetched(monkeypatch, problem, **options):
    asked = []
    monkeypatch.setattr(CubinCache, "prefetch", lambda self, *given: asked.append((*given, threading.current_thread())))
    precompile.other_sizes(problem, H100, replace(settings.current(), **{"precompile": True} | options), native=False)
    for thread in threading.enumerate():
        if thread.name == "tilewright-precompile":
            thread.join()
    return asked


def kernels_for(problem):
    config = dispatch.choose(problem, H100).config
    return set(family(config.family).kernels(config, problem, H100)) if config else set()


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (256, 32768), (11008, 2560)])
def test_one_call_asks_for_the_kernels_of_every_m_and_first_for_a_decode_steps(monkeypatch, n, k):
    asked = prefetched(monkeypatch, Problem.of(77, n, k))
    for m in [*range(1, 300, 13), 513, 1000, 4097, 70000]:
        assert kernels_for(Problem.of(m, n, k)) <= {kernel for kernel, _, _ in asked}
    assert kernels_for(Problem.of(1, n, k)) <= {kernel for kernel, priority, _ in asked if priority is Priority.SOON}
    assert threading.current_thread() not in {thread for _, _, thread in asked}


def test_nothing_is_compiled_that_cannot_run(monkeypatch):
    assert not prefetched(monkeypatch, Problem.of(77, 4000, 4000), frozen=True)
    assert not prefetched(monkeypatch, Problem.of(77, 4000, 4000), precompile=False)
    assert not prefetched(monkeypatch, Problem.of(77, 4000, 4000, "fp64"))


FORKS_AND_EXITS = """
import os, sys
from pathlib import Path
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime.cache import CubinCache
from tilewright.kernels.runtime.pool import Priority

def kernel(number):
    return Kernel("one", 'extern "C" __global__ void one(int* out) { *out = %d; }' % number, "sm_90a", 32)

cubins = CubinCache(Path(sys.argv[1]))
jobs = [cubins.start(kernel(number), Priority.IDLE) for number in range(3000)]
cubins.start(kernel(-1)).result()
if (child := os.fork()) == 0:
    sys.exit(not all(cubins.start(kernel(number)).result().image for number in (-2, 2999)))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), bool(cubins.get(kernel(2998)).image), jobs[2000].done())
"""


def test_urgent_work_goes_first_a_forked_child_compiles_and_exit_waits_for_no_queue(tmp_path):
    command = [sys.executable, "-P", "-c", FORKS_AND_EXITS, tmp_path]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["0", "True", "False"]
    assert len(list(tmp_path.iterdir())) < 2000


def test_a_kernel_that_does_not_compile_warns_once_with_the_cause(card, monkeypatch, x, weight):
    def fail(kernel, cubins):
        raise CompileError(f"{kernel.name} did not compile.\nkernel.cu({len(kernel.source)}): error: no such type")

    monkeypatch.setattr(card, "load", fail)
    monkeypatch.setattr(prepare, "_warned_causes", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (24, 8):
            exact = (x[:rows].double() @ weight.double().T).relu()
            assert_right(ops.linear(x[:rows], weight, activation="relu"), exact)
    assert ["no such type" in str(each.message) for each in caught] == [True]
