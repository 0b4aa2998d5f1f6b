"""Source to cubin, with ptxas's report. It needs no driver."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tilewright.kernels.errors import CompileError, SetupError
from tilewright.kernels.plan import Kernel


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


@cache
def version() -> tuple[int, int]:
    try:
        return tuple(_call("nvrtcVersion"))
    except (ImportError, RuntimeError) as error:
        raise SetupError(
            "NVRTC was not found. CUDA builds of torch bring it; beside a CPU build, install nvidia-cuda-nvrtc."
        ) from error


def flags(kernel: Kernel) -> list[str]:
    # A hit in the driver's own cache comes with no report. NVRTC 12.8 has neither that cache nor the flag.
    uncached = ["--no-cache"] if version() >= (12, 9) else []
    return [f"-arch={kernel.arch}", "-std=c++17", "-default-device", "-Xptxas=-v", *uncached]


def compile_kernel(kernel: Kernel) -> Cubin:
    options = [flag.encode() for flag in flags(kernel)]
    (program,) = _call("nvrtcCreateProgram", kernel.source.encode(), f"{kernel.name}.cu".encode(), 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(options), options)
        return Cubin(_read("nvrtcGetCUBIN", program), _log(program))
    except CompileError as error:
        raise CompileError(f"{kernel.name} did not compile for {kernel.arch}: {error}\n{_log(program)}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def _log(program: Any) -> str:
    return _read("nvrtcGetProgramLog", program).rstrip(b"\0").decode()


def _read(getter: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"{getter}Size", program)[0])  # NVRTC writes into it, so it cannot be `bytes`
    _call(getter, program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc  # loaded on first use, to keep the package's import quick

    status, *results = getattr(nvrtc, function)(*arguments)
    if status:
        raise CompileError(f"{function} returned {status.name}")
    return results
