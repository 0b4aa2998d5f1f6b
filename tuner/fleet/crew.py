"""One host's part of a fleet: it keeps a worker alive on each GPU and the queue filled, and gathers the outcomes."""

import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from multiprocessing import Pipe
from pathlib import Path
from uuid import uuid4

from loky import cpu_count
from loky.backend.process import LokyProcess  # unlike multiprocessing's, it never re-runs the user's script

from tilewright.kernels.errors import ArgumentError, SetupError
from tilewright.kernels.family import GENERATED, fingerprint
from tilewright.results.record import Key
from tilewright.tuner.fleet.queue import MAX_ATTEMPTS, Outcome, Queue
from tilewright.tuner.fleet.storage import Place, open_storage, reaching
from tilewright.tuner.fleet.worker import POLL_S, Start, Worker

_MAX_DEATHS = 2 * MAX_ATTEMPTS  # in a row on one GPU, with nothing settled by it in between
_LEAVING_S = 5


@dataclass(frozen=True)
class Fleet:
    storage: Place = field(repr=False)
    gpus: Sequence[int]
    start: Start
    replayed: bool = False
    lease_s: float = 30  # another host's worker counts as dead after this long without a heartbeat

    def tune(self, keys: Sequence[Key], budget_s: float | None = None, retune: bool = False) -> Iterator[Outcome]:
        """Each key's outcome as it is settled, by any host. Past the budget, only the problems in hand are finished."""
        if not self.gpus or len(set(self.gpus)) < len(self.gpus):
            raise ArgumentError(f"Expected one or more different GPUs, but got {list(self.gpus)}.")
        deadline = time.monotonic() + (float("inf") if budget_s is None else budget_s)
        with reaching(self.storage):
            queue = Queue.join(open_storage(self.storage), self._queue_name(), list(keys), retune)
        unsettled = set(queue.order.keys)
        seats = [_Seat(self, queue, gpu) for gpu in self.gpus[: len(unsettled)]]
        try:
            while True:
                with reaching(self.storage):
                    is_over = time.monotonic() > deadline and not any([seat.wind_down() for seat in seats])  # noqa: C419
                    settled = list(queue.outcomes(unsettled))
                unsettled -= {outcome.key.slug for outcome in settled}
                yield from settled
                if is_over or not unsettled:
                    break
                if time.monotonic() <= deadline:
                    with reaching(self.storage):
                        for seat in seats:
                            seat.tend(settled)
                        queue.release_silent(self.lease_s)
                        queue.fill()
                time.sleep(POLL_S)
            for seat in seats:
                seat.wind_down()
            for seat in seats:
                seat.wait(_LEAVING_S)
        finally:
            for seat in seats:
                seat.stop()
            with suppress(ArgumentError), reaching(self.storage):  # failing that, the lease runs out
                for seat in seats:
                    queue.release(seat.name, "its command was stopped")

    def _queue_name(self) -> str:
        """Hosts share a queue if they run the same kernels. On one host, the store alone says what is done."""
        if isinstance(self.storage, Path):
            return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}"
        kernels = sha256("".join(map(fingerprint, GENERATED)).encode()).hexdigest()[:12]
        return f"{kernels}-replayed" if self.replayed else kernels


class _Seat:
    """One GPU, and the worker that is on it now."""

    def __init__(self, fleet: Fleet, queue: Queue, gpu: int) -> None:
        self.name = ""
        self._fleet, self._queue, self._gpu = fleet, queue, gpu
        self._process: LokyProcess | None = None
        self._deaths = 0
        self._told_to_leave = False

    def tend(self, settled: list[Outcome]) -> None:
        """Starts a worker if none is alive, and frees the problem that the last one held."""
        if any(outcome.record and outcome.worker == self.name for outcome in settled):
            self._deaths = 0
        if self._process is not None:
            if self._process.is_alive() and not self._pipe.poll():
                return
            with suppress(EOFError, ConnectionError):
                if self._pipe.poll():
                    raise self._pipe.recv()
            self.wait(_LEAVING_S)
            reason = f"the worker on GPU {self._gpu} ended with status {self._process.exitcode}"
            self.stop()
            self._queue.release(self.name, reason)
            self._deaths += 1
            if self._deaths == _MAX_DEATHS:
                raise SetupError(f"Expected a working GPU, but {_MAX_DEATHS} times in a row {reason}.")
        self._start()

    def wind_down(self) -> bool:
        """Tells the worker to leave after the problem in hand, and returns whether it is still there."""
        if self._process is None:
            return False
        if not self._told_to_leave:
            self._told_to_leave = True
            with suppress(OSError):
                self._pipe.send("leave")
        return self._process.is_alive()

    def wait(self, timeout_s: float) -> None:
        if self._process is not None:
            self._process.join(timeout_s)

    def stop(self) -> None:
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._process.is_alive():  # it had not yet made its group
                os.kill(self._process.pid, signal.SIGKILL)
            self._process.join()
            self._pipe.close()
            self._process = None

    def _start(self) -> None:
        fleet = self._fleet
        self.name = f"{socket.gethostname()}/gpu{self._gpu}/{uuid4().hex[:6]}"
        worker = Worker(self.name, self._gpu, fleet.storage, self._queue.order, fleet.start, fleet.lease_s)
        self._pipe, theirs = Pipe()
        compilers = {"LOKY_MAX_CPU_COUNT": str(max(1, cpu_count() // len(fleet.gpus)))}
        process = LokyProcess(target=worker.run, args=(theirs,), env=compilers)
        process.start()
        theirs.close()
        self._process = process
