"""The parent's handle on one measuring process."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from loky.backend import get_context  # unlike multiprocessing's, its processes never re-run the user's script

from tilewright.tuner.measure.errors import CrashError

if TYPE_CHECKING:
    from tilewright.tuner.measure.context import CudaContext

Opener = Callable[[int], "CudaContext"]  # given a GPU's index


class Process:
    """It starts to import torch and to open the card at once, and answers requests in order."""

    def __init__(self, index: int, opener: Opener | None) -> None:
        context = get_context("loky")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, os.getpid(), index, opener), daemon=True)
        self._process.start()
        far_end.close()

    def send(self, *request: Any) -> None:
        with suppress(OSError):  # if the process is gone, the answer says so
            self._pipe.send(request)

    def receive(self, timeout_s: float) -> Any:
        """Raises the answer if it is an error."""
        try:
            answered = self._pipe.poll(timeout_s)
            answer = self._pipe.recv() if answered else CrashError(f"It hung: no answer in {timeout_s:.0f} s.")
        except (EOFError, OSError):
            answer = CrashError("The measuring process died.")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGKILL)  # a hung kernel heeds nothing milder
        self._process.join()
        self._pipe.close()


def _serve(pipe: Any, parent: int, index: int, opener: Opener | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    from tilewright.tuner.measure.subprocess.server import serve

    serve(pipe, partial(opener or _open_context, index))


def _open_context(index: int) -> "CudaContext":
    from tilewright.tuner.measure.context import CudaContext

    return CudaContext(index)


def _follow(parent: int) -> None:
    """A killed parent must not leave a kernel spinning on the card."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
