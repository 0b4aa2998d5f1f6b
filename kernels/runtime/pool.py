"""Compiles in other processes, since NVRTC hardly scales over threads.

The usual pools will not do: they have no priorities, they finish their queue before the program may exit, and a forked
child inherits them broken. Each worker here is fed by a daemon thread, and ends when its input does.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import count
from queue import Empty, PriorityQueue

from tilewright.kernels.errors import CompileError, TilewrightError
from tilewright.kernels.plan import Kernel
from tilewright.kernels.runtime import nvrtc
from tilewright.kernels.runtime.nvrtc import Cubin

MOST_WORKERS = 32
IDLE_S = 10  # a worker with nothing to do ends after this long

Compile = Callable[[Kernel], Cubin]
Job = Callable[[Compile], None]  # it runs on a thread of the pool, and may compile in that thread's worker


class Priority(IntEnum):
    NOW = 0  # somebody waits for it
    SOON = 1
    IDLE = 2


class WorkerLostError(CompileError):
    """A worker ended without an answer, which says nothing about the kernel."""


class Pool:
    def __init__(self) -> None:
        self._queue: PriorityQueue[tuple[Priority, int, Job]] = PriorityQueue()
        self._order, self._lock = count(), threading.Lock()
        self._workers: set[_Worker] = set()
        self._unfinished = 0

    def submit(self, job: Job, priority: Priority) -> None:
        # Work that nobody waits for takes half of the cores, so as not to slow the program's own threads.
        cores = _cores() if priority is Priority.NOW else _cores() // 2
        with self._lock:
            self._queue.put((priority, next(self._order), job))
            self._unfinished += 1
            if len(self._workers) < min(self._unfinished, max(cores, 1), MOST_WORKERS):
                self._workers.add(worker := _Worker())
                threading.Thread(target=self._feed, args=(worker,), name="tilewright-compile", daemon=True).start()

    def abandon(self) -> None:
        """In a forked child, whose copies of the pipes would keep the parent's workers alive."""
        for worker in self._workers:
            worker.close_pipes()

    def _feed(self, worker: "_Worker") -> None:
        while job := self._next(worker):
            try:
                job(worker.compile)
            finally:
                with self._lock:
                    self._unfinished -= 1
        worker.stop()

    def _next(self, worker: "_Worker") -> Job | None:
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=IDLE_S)[2]
            with self._lock:
                if self._queue.empty():
                    self._workers.remove(worker)
                    return None


class _Worker:
    """Its process starts with its first kernel."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, kernel: Kernel) -> Cubin:
        try:
            self._process = process = self._process or _start_process()
            assert process.stdin and process.stdout
            request = memoryview(pickle.dumps(kernel))
            while request:
                request = request[process.stdin.write(request) :]
            answer = pickle.load(open(process.stdout.fileno(), "rb", closefd=False))  # noqa: SIM115
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.stop()
            raise WorkerLostError(f"The process that was compiling {kernel.name} ended: {error!r}.") from error
        if isinstance(answer, TilewrightError):
            raise answer
        return answer

    def close_pipes(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout) if self._process else ():
            if pipe:
                pipe.close()

    def stop(self) -> None:
        self.close_pipes()
        if self._process:
            self._process.wait()
            self._process = None


@cache
def _cores() -> int:
    from loky import cpu_count  # it heeds a container's quota

    return cpu_count()


def _start_process() -> "subprocess.Popen[bytes]":
    """Its pipes have no buffers, whose locks a fork would copy while they are held."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, nvrtc.library_path()],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C is for the program alone
    )


def _serve(library_path: str) -> None:
    nvrtc.use_library(library_path)
    with suppress(EOFError, BrokenPipeError):
        while True:
            answer: Cubin | TilewrightError
            try:
                answer = nvrtc.compile_kernel(pickle.load(sys.stdin.buffer))
            except TilewrightError as error:
                answer = error
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
