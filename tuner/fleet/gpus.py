"""The value of `--gpus`."""

import re

from tilewright.kernels.errors import ArgumentError
from tilewright.kernels.runtime import driver
from tilewright.tuner.fleet.storage import without_password

MAX_GPUS = 64  # on one host; each gets a process


def parse_gpus(text: str) -> list[int]:
    """From `all`, or numbers and ranges such as `0,2,4-7`."""
    if text.strip().lower() == "all":
        return list(range(driver.device_count()))
    gpus: list[int] = []
    for item in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", item)
        if not found or not int(found[1]) <= int(found[2] or found[1]) < MAX_GPUS:
            shown = without_password(text) if "://" in text else text
            raise ArgumentError(
                f"Expected --gpus to be all, or numbers below {MAX_GPUS} as in 0,2,4-7, but got {shown!r}."
            )
        gpus += range(int(found[1]), int(found[2] or found[1]) + 1)
    return list(dict.fromkeys(gpus))
