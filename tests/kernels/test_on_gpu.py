"""What only a real card can show: rounding errors beside cuBLAS's, and compute-sanitizer's verdict."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from features.matrix import Feature
from harness import CUBINS

from tilewright.kernels import family as registry
from tilewright.kernels.errors import UnsupportedError
from tilewright.kernels.hopper.config import HopperConfig
from tilewright.kernels.operands import typical_placement
from tilewright.kernels.plan import Kernel
from tilewright.kernels.portable.config import PortableConfig
from tilewright.kernels.problem import Precision, Problem
from tilewright.kernels.runtime.executable import bind

from .test_fp32 import KINDS as FP32_KINDS
from .test_hopper_schedules import KINDS, SCHEDULES, ragged

pytestmark = pytest.mark.gpu

PROBLEMS = [
    Problem.of(16, 128, 16384),
    Problem.of(640, 1024, 4096),
    Problem.of(640, 1024, 4096, "fp16"),
    Problem.of(2048, 2048, 512, "fp32", precision=Precision.TF32),
    pytest.param(Problem.of(4096, 4096, 512, "fp32"), marks=pytest.mark.uses(Feature.FP32)),
]


def favourite(family, problem, gpu):
    """What an untuned call would run."""
    if reason := family.why_unsupported(problem, gpu):
        raise UnsupportedError(reason)
    configs = family.shortlist(problem, gpu)
    return configs[family.predict_us(configs, problem, gpu).argmin()]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_the_error_is_like_cublass_and_the_bits_repeat(family, card, device, request, problem):
    executable = bind(favourite(family, problem, card.gpu), problem, typical_placement(problem), card, CUBINS)
    dtype = getattr(torch, problem.dtype.torch_name)
    a, weight = (torch.randn(rows, problem.k, device=device, dtype=dtype) for rows in (problem.m, problem.n))
    workspace = torch.empty(executable.workspace_bytes, dtype=torch.uint8, device=device)
    outs = [torch.full((problem.m, problem.n), torch.nan, dtype=dtype, device=device) for _ in range(20)]
    for out in outs:
        tensors = [a, weight, out] + [workspace] * (executable.workspace_bytes > 0)
        executable(torch.cuda.current_stream().cuda_stream, *(tensor.data_ptr() for tensor in tensors))
    assert all(torch.equal(out, outs[0]) for out in outs)

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if problem.precision is Precision.TF32 else "highest")
    exact = a.double() @ weight.double().T
    ours, theirs = (float((product - exact).norm() / exact.norm()) for product in (outs[0], a @ weight.T))
    assert ours <= 1.1 * theirs


def test_memcheck_is_clean_on_every_schedule(card, tmp_path):
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not sanitizer:
        pytest.skip("compute-sanitizer is not installed.")
    cases = {"portable": (PortableConfig(), ragged()), "portable, unaligned": (PortableConfig(), ragged(131, 203, 157))}
    if card.gpu.capability == 90:
        cases |= {name: (HopperConfig(**knobs), ragged()) for name, knobs in SCHEDULES.items()}
        cases |= {name: (HopperConfig(**knobs), problem) for name, (problem, knobs) in KINDS.items()}
        cases |= {f"fp32, {name}": (config, problem) for name, (problem, config) in FP32_KINDS.items()}
    # The one error that must be found, or the sanitizer was not looking.
    overrunning = Kernel("overrun", 'extern "C" __global__ void overrun(int* out) { out[25] = 1; }', card.gpu.arch, 1)
    kernels = (registry.family(config.family).kernels(config, problem, card.gpu) for config, problem in cases.values())
    assert CUBINS.build([overrunning, *(kernel for some in kernels for kernel in some)]) == {}
    (job := tmp_path / "job.pickle").write_bytes(pickle.dumps((CUBINS, cases, overrunning)))

    # The bindings look up entry points that an older driver lacks, which would count as errors of the API.
    options = ["--tool", "memcheck", "--report-api-errors", "no", "--show-backtrace", "no"]
    command = [sanitizer, *options, sys.executable, "-P", Path(__file__).with_name("memcheck.py"), job]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    report = done.stdout + done.stderr
    assert re.findall(r"Ran (.*)\.$", report, re.MULTILINE) == list(cases), report[:6000]
    assert "ERROR SUMMARY: 1 error\n" in report and re.search(r"(at|in) overrun", report), report[:6000]
