"""A line on standard error for each problem, which reads as well in a night's log as on a terminal."""

import time
from datetime import timedelta

from tilewright.tuner.tables import remark


class Progress:
    def __init__(self, total: int, shown: bool = True) -> None:
        self._total, self._shown = total, shown
        self._done, self._started_at = 0, time.monotonic()

    def remark(self, message: str) -> None:
        if self._shown:
            remark(message)

    def advance(self, message: str) -> None:
        self._done += 1
        left_s = round((time.monotonic() - self._started_at) / self._done * (self._total - self._done))
        estimate = f" (about {timedelta(seconds=left_s)} left)" if left_s else ""
        self.remark(f"[{self._done}/{self._total}] {message}{estimate}")
