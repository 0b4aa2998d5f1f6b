"""A write is whole or absent, and no draft outlives its writer for long."""

import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright.kernels.atomic_write import publish

HEX = "0123456789abcdef" * 2
STALLED_WRITER = """
import os, sys
from pathlib import Path
from tilewright.kernels.atomic_write import publish

os.fsync = lambda descriptor: (print(flush=True), input())
publish(Path(sys.argv[1]), b"theirs", fsync=True)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def stalled_writer(tmp_path):
    words = [sys.executable, "-P", "-c", STALLED_WRITER, tmp_path / "theirs"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield writer


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch, error):
    def fail(descriptor):
        raise error

    publish(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        publish(tmp_path / "file", b"new", fsync=True)
    assert (names(tmp_path), (tmp_path / "file").read_bytes()) == (["file"], b"old")


def test_the_next_write_removes_a_killed_writers_draft(tmp_path, stalled_writer):
    stalled_writer.kill()
    assert (stalled_writer.wait(), len(names(tmp_path))) == (-signal.SIGKILL, 1)
    publish(tmp_path / "ours", b"")
    assert names(tmp_path) == ["ours"]


def test_a_live_writers_draft_is_left_however_old(tmp_path, stalled_writer):
    (draft,) = tmp_path.iterdir()
    os.utime(draft, (0, 0))
    publish(tmp_path / "ours", b"")
    assert draft.exists()
    stalled_writer.communicate(b"\n")
    assert (names(tmp_path), (tmp_path / "theirs").read_bytes()) == (["ours", "theirs"], b"theirs")


def test_a_draft_that_is_removed_before_its_lock_is_written_again(tmp_path, monkeypatch):
    flock = fcntl.flock

    def after_another_write(file, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        publish(tmp_path / "theirs", b"")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", after_another_write)
    publish(tmp_path / "ours", b"whole")
    assert (names(tmp_path), (tmp_path / "ours").read_bytes()) == (["ours", "theirs"], b"whole")


def test_the_first_releases_drafts_go_once_they_are_old_and_other_files_stay(tmp_path):
    kept = [f"{HEX}.cubin.z", "notes.draft", ".notes.draft"]
    for name in [f".{HEX}.draft", f"{HEX}.cubin.{HEX}", *kept]:
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / (fresh := f".{HEX[::-1]}.draft")).touch()
    publish(tmp_path / "ours", b"")
    assert names(tmp_path) == sorted([*kept, fresh, "ours"])


def test_a_large_folder_is_listed_once(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / str(number)).touch()
    listdir, listed = os.listdir, []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for number in range(3):
        publish(tmp_path / str(number), b"")
    assert len(listed) == 1


def test_concurrent_writers_never_show_a_reader_a_mixed_file(tmp_path):
    def write_and_read(letter):
        for _ in range(50):
            publish(tmp_path / "file", bytes([letter]) * 20_000)
            content = (tmp_path / "file").read_bytes()
            assert (len(content), len(set(content))) == (20_000, 1)

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write_and_read, b"abcd"))
    assert names(tmp_path) == ["file"]
