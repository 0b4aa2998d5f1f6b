"""One host's part of a fleet: it keeps a worker alive on each GPU and the queue filled, and gathers the outcomes."""

import os
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from uuid import uuid4

from loky import cpu_count
from loky.backend.process import LokyProcess  # unlike multiprocessing's, it never re-runs the user's script

from tilewright.kernels.errors import ArgumentError, SetupError
from tilewright.results.files import installed_versions
from tilewright.results.record import Key
from tilewright.tuner.fleet.queue import MAX_ATTEMPTS, Queue, UpToDate
from tilewright.tuner.fleet.storage import Place, open_storage, reaching
from tilewright.tuner.fleet.worker import POLL_S, Start, Worker
from tilewright.tuner.tuning.loop import Outcome

_MAX_DEATHS = 2 * MAX_ATTEMPTS  # in a row on one GPU, with nothing settled by it in between
_LEAVING_S = 5


@dataclass(frozen=True)
class Coordinator:
    storage: Place = field(repr=False)
    gpus: Sequence[int]
    start: Start
    replayed: bool = False
    lease_s: float = 30  # another host's worker counts as dead after this long without a heartbeat

    def tune(
        self, keys: Sequence[Key], budget_s: float | None = None, up_to_date: UpToDate | None = None
    ) -> Iterator[Outcome]:
        """Each key's outcome as it is settled, by any host. Past the budget, only the problems in hand are finished."""
        if not self.gpus or len(set(self.gpus)) < len(self.gpus):
            raise ArgumentError(f"Expected one or more different GPUs, but got {list(self.gpus)}.")
        deadline = time.monotonic() + (float("inf") if budget_s is None else budget_s)
        with reaching(self.storage):
            queue = Queue.join(open_storage(self.storage), self._queue_name(), list(keys), up_to_date)
        unsettled = set(queue.filter.keys)
        slots = [_WorkerSlot(self, queue, gpu) for gpu in self.gpus[: len(unsettled)]]
        try:
            while True:
                with reaching(self.storage):
                    is_over = time.monotonic() > deadline and not any([slot.drain() for slot in slots])  # noqa: C419
                    settled = list(queue.outcomes(unsettled))
                unsettled -= {outcome.key.slug for outcome in settled}
                yield from settled
                if is_over or not unsettled:
                    break
                if time.monotonic() <= deadline:
                    with reaching(self.storage):
                        for slot in slots:
                            slot.supervise(settled)
                        queue.release_silent(self.lease_s)
                        queue.fill()
                time.sleep(POLL_S)
            for slot in slots:
                slot.drain()
            for slot in slots:
                slot.wait(_LEAVING_S)
        finally:
            for slot in slots:
                slot.stop()
            with suppress(ArgumentError), reaching(self.storage):  # failing that, the lease runs out
                for slot in slots:
                    queue.release(slot.name, "its command was stopped")

    def _queue_name(self) -> str:
        """Hosts share a queue if they run the same release. On one host, the store alone says what is done."""
        if isinstance(self.storage, Path):
            return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}"
        return installed_versions().get("tilewright", "checkout") + "-replayed" * self.replayed


class _WorkerSlot:
    """One GPU, and the worker that is on it now."""

    def __init__(self, coordinator: Coordinator, queue: Queue, gpu: int) -> None:
        self.name = ""
        self._coordinator, self._queue, self._gpu = coordinator, queue, gpu
        self._process: LokyProcess | None = None
        self._deaths = 0
        self._told_to_leave = False

    def supervise(self, settled: list[Outcome]) -> None:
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

    def drain(self) -> bool:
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
        host = self._coordinator
        self.name = f"{socket.gethostname()}/gpu{self._gpu}/{uuid4().hex[:6]}"
        worker = Worker(self.name, self._gpu, host.storage, self._queue.filter, host.start, host.lease_s)
        self._pipe, theirs = Pipe()
        compilers = {"LOKY_MAX_CPU_COUNT": str(max(1, cpu_count() // len(host.gpus)))}
        process = LokyProcess(target=worker.run, args=(theirs,), env=compilers)
        process.start()
        theirs.close()
        self._process = process
