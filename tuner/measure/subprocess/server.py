"""The measuring process's side of the pipe: one answer, a value or an error, to each request."""

import gc
from collections.abc import Callable
from typing import Any

from tilewright.kernels.errors import SetupError
from tilewright.kernels.family import GENERATED, family
from tilewright.kernels.runtime import nvrtc
from tilewright.results.files import installed_versions
from tilewright.tuner.measure.context import CudaContext
from tilewright.tuner.measure.errors import CrashError, MeasurementError, one_line
from tilewright.tuner.measure.harness import Harness


def serve(pipe: Any, open_context: Callable[[], CudaContext]) -> None:
    try:
        context = open_context()
        versions = installed_versions(nvrtc=".".join(map(str, nvrtc.version())), **context.versions())
    except Exception as error:
        pipe.recv()
        pipe.send(error if isinstance(error, SetupError) else SetupError(f"The GPU cannot be used. {one_line(error)}"))
        return
    for name in GENERATED:
        family(name)  # an import during a trial could pass for a hang
    gc.disable()  # a collection could stall a timed burst, or destroy one graph during another's capture
    gc.freeze()
    harness: Harness | None = None
    while True:
        try:
            request, *arguments = pipe.recv()
        except (EOFError, OSError):
            return
        answer: Any
        try:
            if request == "describe":
                answer = context.driver.gpu, versions
            elif request == "load":
                harness = None  # its memory goes first
                gc.collect()
                gc.freeze()  # what is left is kernels, which stay
                harness = Harness(context, *arguments)
                answer = harness.pace_us
            else:
                answer = getattr(harness, request)(*arguments)
        except Exception as error:
            reason = one_line(error)
            answer = MeasurementError(reason) if context.is_alive() else CrashError(f"It trapped. {reason}")
        pipe.send(answer)
