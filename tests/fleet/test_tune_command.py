"""`tilewright tune --replay` alone and on several workers, over a journal and PostgreSQL, with a process killed."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing import active_children
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState
from waiting import wait_for

import tilewright.operators as ops
from tilewright.kernels.config import FamilyName
from tilewright.kernels.family import family
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.results.home import Home
from tilewright.results.record import Key
from tilewright.results.searches import Sweep, Trial
from tilewright.tuner.cli import main
from tilewright.tuner.fleet import open_storage

PORTABLE = family(FamilyName.PORTABLE)  # its space is the quicker to enumerate in each new worker
KEYS = [Key(H100.name, Problem.of(m, 264, 264)) for m in range(100, 106)]
TUNE = ["tune", *(f"{key.problem.m}x264x264" for key in KEYS), "--replay", "--family", "portable", "--format", "json"]
TIMEOUT_S = 300


@pytest.fixture(scope="module")
def configs():
    return [config for config, _ in PORTABLE.ranked(KEYS[0].problem, H100)[:8]]


def sweep_into(folder, configs):
    """Made-up times, in which the third config wins and takes M microseconds."""
    home = Home.at(folder)
    for key in KEYS:
        trials = tuple(Trial(config, key.problem.m + 10.0 * abs(place - 2)) for place, config in enumerate(configs))
        Sweep(key, H100, "", trials, trials, torch_us=200.0).save(home.sweeps)
    return home


class Stall:
    """Whoever takes up this problem waits for its sweep, which is a pipe. Whoever comes next finds the sweep."""

    def __init__(self, home, key):
        self._path = home.sweeps / f"{key.slug}.json.gz"
        self._aside = self._path.rename(self._path.with_suffix(".aside"))
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR)

    def reader_among(self, pids):
        try:
            return wait_for(lambda: next(filter(self._is_reading, pids()), None))
        finally:
            self._aside.replace(self._path)

    def close(self):
        os.close(self._pipe)

    def _is_reading(self, pid):
        with suppress(OSError):
            return self._path in map(Path.readlink, Path(f"/proc/{pid}/fd").iterdir())


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def winners(home):
    return {record.key: (record.config, record.time_us) for record in home.store.records()}


def expected_winners(configs):
    return {key: (configs[2], key.problem.m) for key in KEYS}


def check_studies(storage, reason):
    """Each problem was searched once, and only the one that was in the killed worker's hands was taken up twice."""
    (queue,) = [name for name in optuna.get_all_study_names(storage) if name.startswith("queue")]
    attempts = optuna.load_study(study_name=queue, storage=storage).get_trials(
        states=[TrialState.FAIL, TrialState.COMPLETE]
    )
    assert Counter((trial.user_attrs["slug"], trial.state) for trial in attempts) == Counter(
        [*((key.slug, TrialState.COMPLETE) for key in KEYS), (KEYS[-1].slug, TrialState.FAIL)]
    )
    assert reason in next(trial for trial in attempts if trial.state is TrialState.FAIL).user_attrs["reason"]
    searches = [each for each in optuna.get_all_study_summaries(storage) if each.study_name != queue]
    assert sorted(each.best_trial.value for each in searches) == [key.problem.m for key in KEYS]


def test_a_killed_run_on_one_gpu_loses_only_the_problem_in_hand_and_resumes(home, configs, capfd):
    home, command = sweep_into(home, configs), [sys.executable, "-P", "-m", "tilewright.tuner", *TUNE]
    with closing(Stall(home, KEYS[2])) as stall, subprocess.Popen(command, stdout=subprocess.DEVNULL) as victim:
        try:
            stall.reader_among(lambda: [victim.pid])
        finally:
            victim.kill()
    assert (victim.returncode, main(TUNE)) == (-signal.SIGKILL, 0)
    rows = json.loads(capfd.readouterr().out)  # in the order of tuning
    in_hand = [row["problem"] for row in rows].index(str(KEYS[2].problem))
    assert in_hand > 0
    assert [row["status"] for row in rows] == ["kept"] * in_hand + ["tuned"] * (len(KEYS) - in_hand)
    assert winners(home) == expected_winners(configs)


def test_a_killed_workers_problem_is_taken_up_again(place, home, configs, capfd, password, tmp_path, level):
    home, is_shared = sweep_into(home, configs), isinstance(place, str)
    storage, gpus = ["--storage", place] if is_shared else [], level.pick("0-1", "0-2", "0-7")

    def kill_a_worker():
        with closing(stall):
            os.kill(stall.reader_among(lambda: [each.pid for each in active_children()]), signal.SIGKILL)

    stall = Stall(home, KEYS[-1])  # the costliest, and so the first
    with ThreadPoolExecutor(1) as threads:
        killing = threads.submit(kill_a_worker)
        assert main([*TUNE, "8x8x8", "--gpus", gpus, *storage]) == 1
        killing.result()
    printed = capfd.readouterr()
    *tuned, unswept = json.loads(printed.out)
    assert [row["status"] for row in tuned] == ["tuned"] * len(KEYS)
    assert "no finished sweep" in unswept["reason"]
    assert winners(home) == expected_winners(configs)
    check_studies(open_storage(place if is_shared else next(home.studies.glob("*.log"))), "ended with status -9")
    if is_shared:
        ops.GlobalOptions().home = late = tmp_path / "late host"
        shutil.copytree(home.cubins, Home.at(late).cubins)
        sweep_into(late, configs[:1])  # it would find other winners, if it searched
        assert main([*TUNE, *storage]) == 0
        assert winners(Home.at(late)) == expected_winners(configs)
        written = [path.read_bytes() for folder in (home.data, late) for path in folder.rglob("*") if path.is_file()]
        texts = [*printed, *capfd.readouterr(), *map(unpacked, written), whole_database(place)]
        assert not [text for text in texts if password in text]


def unpacked(content):
    return (gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content).decode("latin-1")


def whole_database(url):
    import psycopg2

    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        cursor.execute("select schema_to_xml('public', true, false, '')")
        (text,) = cursor.fetchone()
    assert KEYS[0].slug in text
    return text


def test_a_killed_hosts_problem_is_taken_up_by_another(level, postgres, configs, tmp_path):
    if level.pick(True, False, False):
        pytest.skip("It waits for a lease of 30 s to run out, so it runs from L1.")

    def host(home):
        environment = os.environ | {"TILEWRIGHT_HOME": str(home.data), "TILEWRIGHT_STORAGE": postgres}
        command = [sys.executable, "-P", "-m", "tilewright.tuner", *TUNE]
        process = hosts.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        hosts.callback(process.kill)
        return process

    doomed, *others = (sweep_into(tmp_path / name, configs) for name in "abc")
    with ExitStack() as hosts, closing(Stall(doomed, KEYS[-1])) as stall:
        victim = host(doomed)
        stall.reader_among(lambda: children_of(victim.pid))
        survivors = [host(home) for home in others]
        victim.kill()
        assert [each.wait(TIMEOUT_S) for each in survivors] == [0, 0]
    assert [winners(home) for home in others] == [expected_winners(configs)] * 2
    check_studies(open_storage(postgres), "silent for 30 s")
