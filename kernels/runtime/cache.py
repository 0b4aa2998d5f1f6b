"""Cubins on disk, keyed by source, flags and compiler. Files are published by rename, and a damaged one is a miss."""

import zlib
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from tilewright.kernels.errors import CompileError, NotCompiledError
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import nvrtc
from tilewright.kernels.runtime.nvrtc import Cubin

compiled: set[Path] = set()  # the kernels that this process has had to compile


@dataclass(frozen=True, slots=True)
class CubinCache:
    folder: Path
    frozen: bool = False  # never compile
    lenient: bool = False  # give out flawed cubins too, which are right but slow

    def get(self, kernel: Kernel) -> Cubin:
        """The kernel's cubin, compiled here if need be. One that spills or was serialised raises, unless `lenient`."""
        cubin = self._read(kernel) or self._compile(kernel)
        if cubin.flaw and not self.lenient:
            raise CompileError(f"{kernel.name} was rejected because {cubin.flaw}.")
        return cubin

    def __contains__(self, kernel: Kernel) -> bool:
        return self._read(kernel) is not None

    def start(self, kernel: Kernel) -> "Future[Cubin]":
        """`get`, in another process unless the cubin is there: NVRTC hardly scales over threads."""
        from loky import cpu_count, get_reusable_executor  # unlike multiprocessing, it never re-runs the user's script

        if (cubin := self._read(kernel)) and not cubin.flaw:
            ready: Future[Cubin] = Future()
            ready.set_result(cubin)
            return ready
        return get_reusable_executor(max_workers=cpu_count(), timeout=60).submit(self.get, kernel)

    def build(self, kernels: Iterable[Kernel]) -> dict[Kernel, str]:
        """Compiles in parallel, and returns the reason for each kernel that failed."""
        jobs = {kernel: self.start(kernel) for kernel in dict.fromkeys(kernels)}
        failures = {}
        for kernel, job in jobs.items():
            try:
                job.result()
            except CompileError as error:
                failures[kernel] = str(error)
        return failures

    def path(self, kernel: Kernel) -> Path:
        key = "\0".join([str(nvrtc.version()), *nvrtc.flags(kernel), kernel.source])
        return self.folder / f"{sha256(key.encode()).hexdigest()[:32]}.cubin.z"

    def _read(self, kernel: Kernel) -> Cubin | None:
        try:
            report, _, image = zlib.decompress(self.path(kernel).read_bytes()).partition(b"\0")
        except (OSError, zlib.error):  # zlib's checksum finds a cut or altered file
            return None
        return Cubin(image, report.decode())

    def _compile(self, kernel: Kernel) -> Cubin:
        if self.frozen:
            raise NotCompiledError(f"{kernel.name} is not in {self.folder}, and the option `frozen` forbids compiling.")
        cubin, path = nvrtc.compile_kernel(kernel), self.path(kernel)
        compiled.add(path)
        with suppress(OSError):  # a read-only home costs the next process a compile, nothing more
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{uuid4().hex}")
            draft.write_bytes(zlib.compress(cubin.report.encode() + b"\0" + cubin.image))
            draft.replace(path)
        return cubin
