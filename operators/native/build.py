"""Building `launch_cache.cpp` against the installed torch, whose C++ interface changes with each release."""

import os
import platform
import subprocess
import tempfile
from contextlib import suppress
from ctypes import PyDLL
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
    try:
        return PyDLL(str(_path(home)))
    except OSError:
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
            subprocess.run(command, pass_fds=[file.fileno()], capture_output=True, check=True, text=True)
            with suppress(OSError):  # a read-only home costs the next process a build, nothing more
                publish(_path(home), file.read(), fsync=True)
            return cached(home) or PyDLL(path)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "")[:500] or error
        raise SetupError(f"The launch cache of ops.enable could not be built with {compiler}: {cause}") from error


def _path(home: Home) -> Path:
    key = "\0".join([_SOURCE.read_text(encoding="utf-8"), torch.__version__, torch.version.git_version, *_FLAGS])
    return home.cache / "native" / f"{platform.machine()}-{sha256(key.encode()).hexdigest()[:32]}.so"
