"""Writing a file whole or not at all, with no draft left behind."""

import fcntl
import os
import re
import time
from contextlib import suppress
from pathlib import Path

# A writer holds a lock on its draft, and the system frees that lock when the writer dies.
_DRAFT = re.compile(r"\.tilewright-[0-9a-f]{32}\.draft")
# The first release locked no draft, so only their age tells that these have no writer.
_UNLOCKED_DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft|[0-9a-f]{32}\.cubin\.[0-9a-f]{32}")
_LONGEST_WRITE_S = 60
_MANY_FILES = 256  # a process lists a larger folder only once

_large_folders: set[Path] = set()


def publish(path: Path, content: bytes, *, fsync: bool = False) -> None:
    """Writes a draft and renames it, so that a reader sees the old file or the new one. It raises `OSError`.

    A link keeps pointing at the file, and the file keeps its permissions. `fsync` guards against a power cut.
    """
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(target.parent)
    while not _write_and_rename(target, content, fsync):
        pass


def _write_and_rename(target: Path, content: bytes, fsync: bool) -> bool:
    """False if another process took the draft for abandoned, in the moment before it was locked."""
    draft = target.with_name(f".tilewright-{os.urandom(16).hex()}.draft")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # where a file system has no locks, nobody gets one to remove the draft either
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(content)
            file.flush()
            if fsync:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode)
            with suppress(FileNotFoundError):
                draft.replace(target)
                return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def remove_abandoned_drafts(folder: Path) -> None:
    """Those whose writers have died. It never raises."""
    if folder in _large_folders:
        return
    names: list[str] = []
    with suppress(OSError):  # a folder may be writable and not readable
        names = os.listdir(folder)  # noqa: PTH208  (a `Path` for each of thousands of names takes ten times as long)
    if len(names) > _MANY_FILES:
        _large_folders.add(folder)
    for name in names:
        if (locked := _DRAFT.fullmatch(name)) or _UNLOCKED_DRAFT.fullmatch(name):
            with suppress(OSError), (folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # it raises while the writer lives
                if locked or time.time() - os.fstat(file.fileno()).st_mtime > _LONGEST_WRITE_S:
                    (folder / name).unlink()
