import socket
import subprocess
import sys
import traceback

import optuna
import pytest

from tilewright.kernels.errors import ArgumentError, SetupError, StoreError
from tilewright.tuner.cli import main
from tilewright.tuner.fleet import open_storage, parse_gpus
from tilewright.tuner.fleet.storage import without_password


def test_a_journal_survives_a_torn_last_line(tmp_path):
    path = tmp_path / "journal.log"
    optuna.create_study(storage=open_storage(path), study_name="before")
    with path.open("ab") as file:
        file.write(b'{"op_code":0,"worker')
    for name in ("after", "later"):
        optuna.create_study(storage=open_storage(path), study_name=name)
    assert optuna.get_all_study_names(open_storage(path)) == ["before", "after", "later"]


def test_a_writer_killed_with_the_lock_holds_nobody_up(tmp_path):
    path = tmp_path / "journal.log"
    holder = "import filelock, os, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", holder, f"{path}.flock"]).returncode == -9
    optuna.create_study(storage=open_storage(path), study_name="after")
    assert optuna.get_all_study_names(open_storage(path)) == ["after"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:secret@db:5432/tuning", "postgresql://db:5432/tuning"),
        ("postgres://ann:se/cr?et@db/tuning", "postgresql://db/tuning"),
        ("postgresql://db/tuning?user=ann&password=secret", "postgresql://db/tuning"),
        ("postgresql://ann:sec@ret@db/tuning", "the storage URL"),
        ("postgresql://db:5432/tuning?password=sec@ret", "the storage URL"),
        ("postgresql://ann:secret/tuning", "the storage URL"),
        ("ann:secret@db/tuning", "the storage URL"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert without_password(url) == shown


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    "line",
    [
        "{url}",
        "tune {url}",
        *(f"tune 8x8x8 --{option} {{url}}" for option in ("gpus", "budget", "trials", "family", "dtype", "tokens")),
        "tune 8x8x8 --gpus={url}",
        "tune 8x8x8 --budget --storage={url}",
        "store merge {url}",
        "store export {url}",
        "doctor {url}",
    ],
)
def test_a_url_in_the_wrong_place_is_refused_and_not_repeated(line, capsys, closed_port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(line.format(url=f"postgresql://ann:secret@127.0.0.1:{closed_port}/x").split()) == 2
    printed = capsys.readouterr()
    assert "got a URL" in printed.err and "secret" not in printed.out + printed.err


def test_a_url_may_be_joined_to_its_option(capsys, closed_port):
    assert main(["tune", "8x8x8", "--replay", f"--storage=postgresql://ann:secret@127.0.0.1:{closed_port}/x"]) == 2
    assert "Cannot use postgresql://127.0.0.1" in capsys.readouterr().err


def test_a_url_given_as_gpus_in_python_loses_its_password():
    with pytest.raises(ArgumentError, match="but got 'postgresql://db/tuning'"):
        parse_gpus("postgresql://ann:secret@db/tuning")


@pytest.mark.parametrize(
    "url",
    [
        "sqlite:///{folder}/studies.db",
        "mysql://ann:secret@127.0.0.1:{port}/x",
        "postgresql://ann:b@secret@127.0.0.1:{port}/x?hostaddr=127.0.0.1",
    ],
)
def test_other_urls_are_refused_and_not_repeated(url, tmp_path, closed_port):
    with pytest.raises(ArgumentError, match="Expected a storage such as postgresql://") as raised:
        open_storage(url.format(folder=tmp_path, port=closed_port))
    assert "secret" not in str(raised.value)


def test_a_server_that_is_down_is_named_without_the_password(closed_port, password):
    pytest.importorskip("psycopg2")
    with pytest.raises(StoreError, match=f"Cannot use postgresql://127.0.0.1:{closed_port}/x: .*refused") as raised:
        open_storage(f"postgresql://ann:{password}@127.0.0.1:{closed_port}/x")
    assert password not in "".join(traceback.format_exception(raised.value))


def test_a_missing_driver_is_named_as_the_package_to_install(closed_port, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    with pytest.raises(SetupError, match=r"pip install psycopg2-binary$"):
        open_storage(f"postgresql://ann@127.0.0.1:{closed_port}/x")


def test_a_refused_login_names_the_cause_and_not_the_password(postgres, password):
    url = postgres.replace(password, f"not-{password}")
    with pytest.raises(StoreError, match="password authentication failed") as raised:
        open_storage(url)
    assert password not in "".join(traceback.format_exception(raised.value))
