"""Building `launch_cache.cpp` against the installed torch, whose C++ interface changes with each release."""

import atexit
import os
import platform
import signal
import subprocess
import tempfile
from contextlib import suppress
from ctypes import PyDLL
from functools import partial
from hashlib import sha256
from pathlib import Path

import torch

from tilewright.kernels.atomic_write import publish
from tilewright.kernels.errors import SetupError
from tilewright.results.home import Home

_SOURCE = Path(__file__).with_name("launch_cache.cpp")
_TORCH = Path(torch.__file__).parent
_FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC", "-s", "-w", "-pipe")


def cached(home: Home) -> PyDLL | None:
    """The file ends in its own checksum, since loading a cut library would crash the process."""
    with suppress(OSError):
        stored = (path := _path(home)).read_bytes()
        if stored == _with_checksum(stored[: -sha256().digest_size]):
            return PyDLL(str(path))
    return None


def load(home: Home) -> PyDLL:
    return cached(home) or _build(home)


def _build(home: Home) -> PyDLL:
    """It takes about 15 s, and raises `SetupError` without a compiler."""
    compiler, abi = os.environ.get("CXX", "g++"), f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    libraries = [f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    try:
        with tempfile.TemporaryFile() as file:  # it has no name, so a process that ends first leaves nothing behind
            path = f"/dev/fd/{file.fileno()}"
            command = [compiler, *_FLAGS, abi, str(_SOURCE), "-o", path, *libraries]
            _run(command, file.fileno())
            with suppress(OSError):  # a read-only home costs the next process a build, nothing more
                publish(_path(home), _with_checksum(file.read()), fsync=True)
            return cached(home) or PyDLL(path)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "")[:500] or error
        raise SetupError(f"The launch cache of ops.enable could not be built with {compiler}: {cause}") from error


def _run(command: list[str], output: int) -> None:
    """The compiler and its children end with this process."""
    with subprocess.Popen(command, pass_fds=[output], stderr=subprocess.PIPE, text=True, process_group=0) as process:
        atexit.register(stop := partial(_stop, process, os.getpid()))
        try:
            errors = process.communicate()[1]
        finally:
            stop()
            atexit.unregister(stop)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stderr=errors)


def _stop(process: "subprocess.Popen[str]", parent: int) -> None:
    if process.returncode is None and os.getpid() == parent:  # a forked child inherits the exit handlers
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _with_checksum(library: bytes) -> bytes:
    return library + sha256(library).digest()


def _path(home: Home) -> Path:
    key = "\0".join([_SOURCE.read_text(encoding="utf-8"), torch.__version__, torch.version.git_version, *_FLAGS])
    return home.cache / "native" / f"{platform.machine()}-{sha256(key.encode()).hexdigest()[:32]}.so"
