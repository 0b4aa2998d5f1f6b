"""One worker process: it claims problems, tunes them on its GPU and reports the outcomes."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from optuna.storages import BaseStorage

from tilewright.kernels.errors import StoreError, TilewrightError
from tilewright.results.record import Key
from tilewright.tuner.fleet.queue import Claim, Queue, QueueFilter
from tilewright.tuner.fleet.storage import Place, open_storage, reaching
from tilewright.tuner.tuning.loop import Outcome

TuneEach = Callable[[Iterable[Key]], Iterator[Outcome]]  # in order
Start = Callable[[int, BaseStorage], AbstractContextManager[TuneEach]]  # given a GPU's index and the storage

POLL_S = 0.25
_BEATS_PER_LEASE = 6


@dataclass
class Worker:
    name: str
    gpu: int
    place: Place
    filter: QueueFilter
    start: Start
    lease_s: float
    _claims: deque[Claim] = field(default_factory=deque)  # the problem in hand, and the next once it is compiling

    def __repr__(self) -> str:
        return f"Worker({self.name!r})"  # the place may hold a password

    def run(self, parent: Connection) -> None:
        """Works until the parent sends a message, which it heeds between problems. It sends back a fatal error."""
        os.setpgid(0, 0)  # Ctrl-C is for the parent, which then ends this group: the worker and all that it started
        leaving = threading.Event()
        threading.Thread(target=_watch, args=(parent, leaving), daemon=True).start()
        try:
            with reaching(self.place):
                queue = Queue(open_storage(self.place), self.filter)
            threading.Thread(target=self._send_heartbeats, args=(queue,), daemon=True).start()
            with self.start(self.gpu, queue.storage) as tune_each:
                while not leaving.is_set():
                    with reaching(self.place):
                        for outcome in tune_each(self._claimed_keys(queue, leaving)):
                            queue.settle(self._claims[0], outcome)
                            self._claims.popleft()
                    leaving.wait(POLL_S)
        except TilewrightError as error:  # the fault is this host's, and another may well tune the problem
            parent.send(error)

    def _claimed_keys(self, queue: Queue, leaving: threading.Event) -> Iterator[Key]:
        while not leaving.is_set() and (claim := queue.claim(self.name)):
            self._claims.append(claim)
            yield claim.key

    def _send_heartbeats(self, queue: Queue) -> None:
        while not threading.Event().wait(self.lease_s / _BEATS_PER_LEASE):
            for claim in tuple(self._claims):
                with suppress(StoreError), reaching(self.place):  # a lease outlasts a short outage
                    queue.heartbeat(claim)


def _watch(parent: Connection, leaving: threading.Event) -> None:
    """A worker must not keep its GPU once the parent is gone."""
    with suppress(EOFError, OSError):
        while True:
            parent.recv()
            leaving.set()
    os.killpg(os.getpid(), signal.SIGKILL)
