"""Builds the machine once, and each kernel once, into shared libraries in a cache folder."""

import ctypes
import subprocess
from functools import cache
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from emulator.errors import EmulationError
from emulator.translate import translate

_HERE = Path(__file__).parent
_CPP = _HERE / "cpp"
BUILD_FOLDER = _HERE.parents[1] / "build" / "tests"
_LIBRARY = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", "-pipe", f"-I{_CPP}"]
_MACHINE = ["-O2", "-ftree-vectorize", "-Wall", "-U_FORTIFY_SOURCE"]  # a fortified longjmp refuses to change stacks
# The sanitizer is used only for its hooks, through which the machine sees every plain load and store.
_HOOKS = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]
_KERNEL = ["-O0", "-w", "-fwrapv", "-fno-exceptions", "-nostdlib", "-Wl,-Bsymbolic", "-includebuiltins.h", *_HOOKS]


@cache
def machine_library():
    source = "".join(f'#include "{file.name}"\n' for file in sorted(_CPP.glob("*.cpp")))
    library = ctypes.CDLL(str(_build(source, lambda: source, _MACHINE)))
    library.launch.restype = library.suspicion.restype = ctypes.c_char_p
    return library


def kernel_library(kernel, capability):
    architecture = f"-D__CUDA_ARCH__={capability}0"

    def source():
        return translate(_compiler(["-E", "-P", "-std=c++17", architecture, "-xc++", "-"], kernel.source))

    path = _build(architecture + kernel.source, source, [*_KERNEL, machine_library()._name])
    return ctypes.CDLL(str(path))


def _build(key, source, flags):
    path = BUILD_FOLDER / "emulator" / f"{sha256((_version() + key).encode()).hexdigest()[:24]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            text, draft = path.with_suffix(".cpp"), path.with_suffix(".draft")
            text.write_text(source(), encoding="utf-8")
            _compiler([*_LIBRARY, text, *flags, "-o", draft])
            draft.replace(path)
    return path


@cache
def _version():
    files = [*sorted(_CPP.iterdir()), *(_HERE / f"{name}.py" for name in ("build", "instructions", "translate"))]
    return "".join(file.read_text(encoding="utf-8") for file in files)


def _compiler(arguments, text=None):
    done = subprocess.run(["g++", *arguments], input=text, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise EmulationError(f"g++ failed:\n{done.stderr[:4000]}")
    return done.stdout
