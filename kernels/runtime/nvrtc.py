"""Source to cubin, with ptxas's report. It needs no driver.

It calls NVRTC through ctypes, which releases the GIL and loads any version from any path, as cuda.bindings does not.
"""

import re
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tilewright.kernels.errors import CompileError, SetupError
from tilewright.kernels.plan import Kernel

_path: str | None = None


@dataclass(frozen=True, slots=True)
class Cubin:
    image: bytes = field(repr=False)
    report: str

    @property
    def flaw(self) -> str | None:
        """Why this kernel would be slow whatever its shape."""
        if spilled_bytes := sum(map(int, re.findall(r"(\d+) bytes spill stores", self.report))):
            return f"it spills {spilled_bytes} bytes of registers"
        serialised = re.search(r"Potential Performance Loss: (.*)", self.report)
        return f"ptxas serialised it: {serialised[1]}" if serialised else None


def library_path() -> str:
    """The NVRTC that this process compiles with: one that torch has loaded, or else the first that is installed."""
    global _path
    if _path is None:
        from cuda import pathfinder  # only here, since workers are given the path

        try:
            _path = str(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        except RuntimeError as error:
            raise SetupError(
                "NVRTC was not found. CUDA builds of torch bring it; beside a CPU build, install nvidia-cuda-nvrtc."
            ) from error
    return _path


def use_library(path: str) -> None:
    """Makes this process compile with exactly that NVRTC. A worker calls it with its parent's `library_path()`."""
    global _path
    _load(path)
    _path = path


def version() -> tuple[int, int]:
    return _load(library_path())[1]


def flags(kernel: Kernel) -> list[str]:
    # A hit in the driver's own cache comes with no report. NVRTC 12.8 has neither that cache nor the flag.
    uncached = ["--no-cache"] if version() >= (12, 9) else []
    return [f"-arch={kernel.arch}", "-std=c++17", "-default-device", "-Xptxas=-v", *uncached]


def compile_kernel(kernel: Kernel) -> Cubin:
    options, program = [flag.encode() for flag in flags(kernel)], c_void_p()
    _call("nvrtcCreateProgram", byref(program), kernel.source.encode(), f"{kernel.name}.cu".encode(), 0, None, None)
    try:
        _call("nvrtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        return Cubin(_read("nvrtcGetCUBIN", program), _log(program))
    except CompileError as error:
        compiler = "NVRTC {}.{}".format(*version())
        raise CompileError(
            f"{kernel.name} did not compile for {kernel.arch} under {compiler}: {error}\n{_log(program)}"
        ) from None
    finally:
        _call("nvrtcDestroyProgram", byref(program))


@cache
def _load(path: str) -> tuple[CDLL, tuple[int, int]]:
    major, minor = c_int(), c_int()
    try:
        library = CDLL(path)
        library.nvrtcVersion(byref(major), byref(minor))
        # NVRTC opens this by name when it compiles, and some wheels do not have it look in its own folder.
        for builtins in Path(path).parent.glob(f"libnvrtc-builtins.so.{major.value}.{minor.value}"):
            CDLL(str(builtins))
    except (OSError, AttributeError) as error:
        raise SetupError(f"Expected NVRTC at {path}, but it did not load: {error}") from error
    library.nvrtcGetErrorString.restype = c_char_p
    return library, (major.value, minor.value)


def _log(program: c_void_p) -> str:
    return _read("nvrtcGetProgramLog", program).rstrip(b"\0").decode()


def _read(getter: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(f"{getter}Size", program, byref(size))
    buffer = create_string_buffer(size.value)
    _call(getter, program, buffer)
    return buffer.raw


def _call(function: str, *arguments: object) -> None:
    library, _ = _load(library_path())
    if status := getattr(library, function)(*arguments):
        raise CompileError(f"{function} returned {library.nvrtcGetErrorString(status).decode()}")
