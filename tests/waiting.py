"""Waiting for another process. The limit only ends a test that would hang: it is no measure of speed."""

import time
from pathlib import Path

_POLL_S, _MOST_POLLS = 0.05, 4000


def wait_for(find):
    """The first true value that `find` gives."""
    for _ in range(_MOST_POLLS):
        if found := find():
            return found
        time.sleep(_POLL_S)
    raise TimeoutError(f"{find} never came true.")


def wait_for_exit(pid):
    def has_exited():
        try:
            return not Path(f"/proc/{pid}/cmdline").read_bytes()  # a zombie's is empty
        except OSError:
            return True

    wait_for(has_exited)
