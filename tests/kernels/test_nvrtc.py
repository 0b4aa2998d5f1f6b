"""Every kind of kernel compiles under the NVRTC of CUDA 12 as well as the installed one, and workers share either."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from harness import CUBINS, sample

from tilewright.kernels.config import FamilyName
from tilewright.kernels.dtypes import DType
from tilewright.kernels.epilogue.operations import ARITY
from tilewright.kernels.epilogue.program import Program
from tilewright.kernels.errors import SetupError
from tilewright.kernels.family import GENERATED, family
from tilewright.kernels.gpu import H100
from tilewright.kernels.plan import Kernel
from tilewright.kernels.problem import Grouping, Precision, Problem
from tilewright.kernels.runtime import nvrtc
from tilewright.operators import dispatch

CUDA_12 = Path(__file__).parents[2] / "build/nvrtc12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
ONE = Kernel("one", 'extern "C" __global__ void one(int* out) { *out = 1; }', "sm_90a", 32)

_STEPS = [
    f"{op} {f't{at - 1}' if at else 'acc0'}{' in0' * (arity - 1)}" for at, (op, arity) in enumerate(ARITY.items())
]
EVERY_OPERATION = Program.parse(f"row:fp32;{','.join(_STEPS)};t{len(_STEPS) - 1}")
RESIDUAL = Program.parse("row:bf16,matrix:bf16;add acc0 in0,gelu t0,add t1 in1;t2")
HEAVY = {
    "norm": "matrix:bf16,row:bf16;add acc0 in0,mul t0 in1,mul t0 t0,row_sum t2;t0,t1,t3",
    "rotary": (
        "matrix:bf16,matrix:bf16;"
        "repeat in0 128.0,repeat in1 128.0,rotate_half acc0 64.0,mul acc0 t0,mul t2 t1,add t3 t4;t5"
    ),
}
SCALES = Program.parse("column:fp32,row:fp32,number:fp64;mul in0 in1,mul acc0 t0,add t1 in2;t2,acc0")


def kind(dtype="bf16", *majors, m=512, n=1024, k=4096, **rest):
    return Problem.of(m, n, k, dtype, *majors, **rest)


KINDS = {
    "plain": kind(),
    "transposed": kind("fp16", "m", "n", batch=2),
    "unaligned": kind("fp16", n=1023, k=4095),
    "tf32": kind("fp32", precision=Precision.TF32),
    "fp32": kind("fp32"),
    "fp64": kind("fp64"),
    "int8": kind("int8", "k", "n", epilogue=Program.parse("row:int32;add acc0 in0,relu t0;t1")),
    "promoted": kind("e4m3", b_dtype="e5m2", epilogue=SCALES),
    "fast_accum": kind("e5m2", out_dtype="e4m3", precision=Precision.FAST_ACCUM),
    "block_scaled": kind("e4m3", block_scaled=True),
    "grouped_m": kind(batch=4, grouping=Grouping.M),
    "grouped_k": kind("bf16", "m", "n", batch=4, grouping=Grouping.K),
    "gated": kind(epilogue=Program.parse("gated;;silu acc0,mul t0 acc1;t1")),
    "residual": kind(epilogue=RESIDUAL),
    **{f"math_{out}": kind(m=8, out_dtype=out, epilogue=EVERY_OPERATION) for out in ("bf16", "fp32", "int32")},
}
CASES = [(name, key) for name in GENERATED for key in KINDS if not family(name).why_unsupported(KINDS[key], H100)]


@cache
def configs_of(name, key):
    """Plain products show every schedule. Other kinds get small tiles, which compile soonest."""
    problem = KINDS[key]
    if (name, key) == (FamilyName.HOPPER, "plain"):
        chosen, wanted = [], set().union(*map(features, family(name).configs(problem, H100)))
        while wanted:
            chosen.append(max(family(name).configs(problem, H100), key=lambda config: len(features(config) & wanted)))
            wanted -= features(chosen[-1])
        return chosen
    most = 1024 if problem.epilogue == EVERY_OPERATION else 8192
    return sample(family(name), problem, H100, 1, where=lambda config: config.tile_m * config.tile_n <= most)


def features(config):
    """Whether each knob has its default, alone and with each way to store."""
    defaults = type(config)(config.tile_m, config.tile_n, config.tile_k, config.stages).knobs()
    return {(knob, value == defaults[knob], config.direct_store) for knob, value in config.knobs().items()}


@pytest.fixture
def cuda_12():
    if not CUDA_12.exists():
        pytest.skip("`make test` installs the NVRTC of CUDA 12.")
    return str(CUDA_12)


@pytest.fixture(params=["installed", "12.8"])
def compiler(request):
    installed = nvrtc.library_path()
    if request.param == "12.8":
        nvrtc.use_library(request.getfixturevalue("cuda_12"))
        assert nvrtc.version() == (12, 8)
    yield
    nvrtc.use_library(installed)


@pytest.mark.parametrize(("name", "key"), CASES)
def test_it_compiles_and_is_not_serialised(compiler, name, key):
    lenient = replace(CUBINS, lenient=True)  # dispatch passes over a kernel that spills
    for config in configs_of(name, key):
        for kernel in family(name).kernels(config, KINDS[key], H100):
            assert "Performance Loss" not in lenient.get(kernel).report, config


def test_the_sample_holds_every_dtype_and_helper_kernel():
    assert {dtype for problem in KINDS.values() for dtype in (problem.dtype, problem.out_dtype)} == set(DType)
    sampled = [(family(name), config, KINDS[key]) for name, key in CASES for config in configs_of(name, key)]
    names = {kernel.name for owner, config, problem in sampled for kernel in owner.kernels(config, problem, H100)}
    assert names >= {"tilewright_gemm", "tilewright_repack", "tilewright_sum_slices", "portable_gemm"}


WORKER = f"""
import json, sys
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import nvrtc
nvrtc.use_library(sys.argv[1])
image = nvrtc.compile_kernel(Kernel("one", {ONE.source!r}, "sm_90a", 32)).image
mapped = {{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc.so" in line}}
heavy = {{"torch", "numpy", "cuda"}} & set(sys.modules)
print(json.dumps([nvrtc.version(), image.hex(), sorted(mapped), sorted(heavy)]))
"""


def python(script, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-P", "-c", script, *arguments], timeout=120))


def test_a_worker_loads_its_parents_library_and_nothing_heavy(compiler):
    version, image, mapped, imported = python(WORKER, nvrtc.library_path())
    assert tuple(version) == nvrtc.version() and image == nvrtc.compile_kernel(ONE).image.hex()
    assert mapped == [str(Path(nvrtc.library_path()).resolve())] and imported == []


def test_the_library_that_torch_has_loaded_is_the_one(cuda_12):
    script = """
import ctypes, json, sys
ctypes.CDLL(sys.argv[1], mode=ctypes.RTLD_GLOBAL)  # as a CUDA build of torch does on import
from tilewright.kernels.runtime import nvrtc
print(json.dumps([nvrtc.library_path(), nvrtc.version()]))
"""
    path, version = python(script, cuda_12)
    assert Path(path).samefile(cuda_12) and version == [12, 8]


@pytest.mark.parametrize("path", ["/nowhere/libnvrtc.so.12", "libm.so.6"])
def test_a_path_that_is_no_nvrtc_is_named_and_changes_nothing(path):
    before = nvrtc.library_path()
    with pytest.raises(SetupError, match=f"Expected NVRTC at {path}"):
        nvrtc.use_library(path)
    assert nvrtc.library_path() == before


def test_other_threads_run_during_a_compile():
    kernel = family(FamilyName.PORTABLE).kernels(*configs_of(FamilyName.PORTABLE, "plain"), KINDS["plain"], H100)[0]
    compiling, seen = threading.Thread(target=nvrtc.compile_kernel, args=[kernel]), []
    compiling.start()
    while compiling.is_alive():
        if frame := sys._current_frames().get(compiling.ident):
            seen.append(frame.f_locals.get("function"))
        compiling.join(0.001)
    assert seen.count("nvrtcCompileProgram") > 2  # were the GIL held, it could be seen only on entry and on return


@pytest.mark.parametrize("program", HEAVY.values(), ids=HEAVY)
def test_the_untuned_kernel_of_a_heavy_epilogue_keeps_to_its_registers(compiler, program):
    """The emulator would run one that spills, which a call refuses."""
    problem = kind(m=4096, n=6144, epilogue=Program.parse(program))
    kernels = family(FamilyName.HOPPER).kernels(dispatch.choose(problem, H100).config, problem, H100)
    assert [nvrtc.compile_kernel(kernel).flaw for kernel in kernels] == [None] * len(kernels)
