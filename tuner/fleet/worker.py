"""One worker process: it claims a problem, tunes it on its GPU, reports the winner and claims the next."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from optuna.storages import BaseStorage

from tilewright.kernels.errors import SetupError, StoreError, TilewrightError
from tilewright.results.record import Key, Record
from tilewright.tuner.fleet.queue import Claim, Order, Queue
from tilewright.tuner.fleet.storage import Place, open_storage, reaching

TuneOne = Callable[[Key], Record]
Start = Callable[[int, BaseStorage], AbstractContextManager[TuneOne]]  # given a GPU's index and the studies' storage

POLL_S = 0.25
_BEATS_PER_LEASE = 6


@dataclass
class Worker:
    name: str
    gpu: int
    place: Place
    order: Order
    start: Start
    lease_s: float
    _claim: Claim | None = None

    def __repr__(self) -> str:
        return f"Worker({self.name!r})"  # the place may hold a password

    def run(self, parent: Connection) -> None:
        """Works until the parent sends a message, which it heeds between problems. It sends back a fatal error."""
        os.setpgid(0, 0)  # Ctrl-C is for the parent, which then ends this group: the worker and all that it started
        leaving = threading.Event()
        threading.Thread(target=_watch, args=(parent, leaving), daemon=True).start()
        try:
            with reaching(self.place):
                queue = Queue(open_storage(self.place), self.order)
            threading.Thread(target=self._beat, args=(queue,), daemon=True).start()
            with self.start(self.gpu, queue.storage) as tune_one:
                while not leaving.is_set():
                    if not self._tune_next(queue, tune_one):
                        leaving.wait(POLL_S)
        except TilewrightError as error:
            parent.send(error)

    def _tune_next(self, queue: Queue, tune_one: TuneOne) -> bool:
        with reaching(self.place):
            self._claim = claim = queue.claim(self.name)
            if claim is None:
                return False
            try:
                queue.finish(claim, tune_one(claim.key))
            except (SetupError, StoreError):
                raise  # the fault is this host's, and another may well tune the problem
            except TilewrightError as error:
                queue.refuse(claim, str(error))
            self._claim = None
            return True

    def _beat(self, queue: Queue) -> None:
        while not threading.Event().wait(self.lease_s / _BEATS_PER_LEASE):
            if claim := self._claim:
                with suppress(StoreError), reaching(self.place):  # a lease outlasts a short outage
                    queue.beat(claim)


def _watch(parent: Connection, leaving: threading.Event) -> None:
    """A worker must not keep its GPU once the parent is gone."""
    with suppress(EOFError, OSError):
        while True:
            parent.recv()
            leaving.set()
    os.killpg(os.getpid(), signal.SIGKILL)
