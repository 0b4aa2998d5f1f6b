"""NVRTC and the cubin cache: races, damage, keys, rejections, and missing libraries."""

import subprocess
import sys
import zlib
from dataclasses import replace

import pytest

from tilewright.kernels.errors import CompileError, NotCompiledError
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import nvrtc
from tilewright.kernels.runtime.cache import CubinCache

ONE = Kernel("one", 'extern "C" __global__ void one(int* out) { *out = 1; }', "sm_90a", 32)
BROKEN = replace(ONE, source=ONE.source.replace("1", "undeclared"))
SPILLING = replace(
    ONE,
    source="""extern "C" __global__ void __launch_bounds__(1024, 2) one(volatile float* data) {
      float held[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = data[i];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) data[63 - i] = held[i];
    }""",
)
SERIALISED = replace(
    ONE,
    source="""extern "C" __global__ void one(float* out, unsigned long long tile) {
      float d[4] = {};
      asm volatile("wgmma.fence.sync.aligned;");
      for (int i = 0; i < 2; ++i)
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
      printf("%f", d[0] + d[1] + d[2] + d[3]);
    }""",
)


@pytest.fixture
def cubins(tmp_path):
    return CubinCache(tmp_path / "cubins")


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that reach NVRTC in this process."""
    seen, compile_kernel = [], nvrtc.compile_kernel
    monkeypatch.setattr(nvrtc, "compile_kernel", lambda kernel: seen.append(kernel) or compile_kernel(kernel))
    return seen


def python(script, *arguments):
    command = [sys.executable, "-P", "-c", script, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_kernel_is_compiled_once(cubins, compiles):
    assert ONE not in cubins
    first = cubins.get(ONE)
    assert first.image.startswith(b"\x7fELF") and "registers" in first.report
    assert CubinCache(cubins.folder).get(ONE) == first and ONE in cubins
    assert compiles == [ONE]


def test_eight_processes_race_on_an_empty_cache(cubins):
    script = f"""
import pathlib, sys, zlib
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import cache, nvrtc
nvrtc.version()
input("ready\\n")
print(zlib.crc32(cache.CubinCache(pathlib.Path(sys.argv[1])).get(Kernel("one", {ONE.source!r}, "sm_90a", 32)).image))
"""
    ranks = [python(script, cubins.folder) for _ in range(8)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 8
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    checksums = {int(rank.communicate(timeout=120)[0]) for rank in ranks}
    assert checksums == {zlib.crc32(replace(cubins, frozen=True).get(ONE).image)}
    assert list(cubins.folder.iterdir()) == [cubins.path(ONE)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
    ids=["cut to half", "cut to nothing", "a flipped bit"],
)
def test_a_damaged_cubin_is_rebuilt(cubins, compiles, damage):
    good, path = cubins.get(ONE), cubins.path(ONE)
    path.write_bytes(damage(path.read_bytes()))
    assert ONE not in cubins
    assert cubins.get(ONE).image == cubins.get(ONE).image == good.image
    assert compiles == [ONE, ONE]


def test_the_key_holds_the_source_the_target_and_the_compiler(cubins, monkeypatch):
    paths = {cubins.path(kernel) for kernel in (ONE, BROKEN, replace(ONE, arch="sm_80"))}
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    assert len(paths | {cubins.path(ONE)}) == 4


def test_a_folder_that_cannot_be_written_still_gives_the_cubin(tmp_path):
    (tmp_path / "file").touch()
    assert CubinCache(tmp_path / "file" / "cubins").get(ONE).image


def test_a_frozen_cache_reads_but_never_compiles(cubins):
    frozen = replace(cubins, frozen=True)
    with pytest.raises(NotCompiledError, match="`frozen` forbids compiling"):
        frozen.get(ONE)
    assert cubins.get(ONE) == frozen.get(ONE)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(SPILLING, r"it spills \d+ bytes of registers"), (SERIALISED, "ptxas serialised it: wgmma")],
    ids=["spills", "serialised"],
)
def test_a_slow_kernel_is_rejected_and_remembered(cubins, compiles, kernel, reason):
    for _ in range(2):
        with pytest.raises(CompileError, match=f"one was rejected because {reason}"):
            cubins.get(kernel)
    assert replace(cubins, lenient=True).get(kernel).image
    assert compiles == [kernel]


def test_a_parallel_build_reports_each_failure_and_keeps_the_rest(cubins, compiles):
    failures = cubins.build([ONE, BROKEN, SPILLING, ONE])
    assert failures.keys() == {BROKEN, SPILLING}
    assert '"undeclared" is undefined' in failures[BROKEN] and "spills" in failures[SPILLING]
    assert ONE in cubins and compiles == []


def test_a_missing_nvrtc_is_named():
    script = """
import cuda.pathfinder
def find_nothing(name):
    raise cuda.pathfinder.DynamicLibNotFoundError(name)
cuda.pathfinder.load_nvidia_dynamic_lib = find_nothing
from tilewright.kernels.errors import SetupError
from tilewright.kernels.runtime import nvrtc
try:
    nvrtc.version()
except SetupError as error:
    print(error)
"""
    message = python(script).communicate(timeout=120)[0]
    assert message.startswith("NVRTC was not found") and "install nvidia-cuda-nvrtc" in message
