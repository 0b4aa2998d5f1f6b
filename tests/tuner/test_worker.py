"""A kernel that traps or hangs takes its process along, and costs one trial."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fake_card
import pytest
import saboteur
from fake_card import GOOD, KEY, OTHER_GOOD, PROBLEM, SCRIPT, THAT, TORCH_US, time_us

from tilewright.kernels.config import FamilyName
from tilewright.kernels.gpu import H100
from tilewright.kernels.operands import typical_placement
from tilewright.operators import dispatch
from tilewright.results.searches import Trace
from tilewright.tuner.bench.lineup import Lineup
from tilewright.tuner.measure.methods import Peer
from tilewright.tuner.measure.worker import Worker
from tilewright.tuner.tuning.effort import Effort
from tilewright.tuner.tuning.problems import Task, tune_each


def tune_among_a_trap_and_a_hang(worker):
    configs = [THAT["traps"], GOOD, THAT["spins"], OTHER_GOOD]
    key, effort = dispatch.key_of(PROBLEM, worker.gpu), Effort(family=FamilyName.PORTABLE)
    (tuned,) = tune_each(worker, [Task(key, effort, Lineup(no_pdl=False), configs, set(configs).__contains__)])
    assert tuned.record, tuned.reason
    (trace,) = Trace.read_all(dispatch.home().traces)
    failures = {SCRIPT.get(trial.config): trial.failure for trial in trace.trials if trial.failure}
    assert len(trace.trials) == 4
    assert {act: why[:7] for act, why in failures.items()} == {"traps": "It trap", "spins": "It hung"}
    assert tuned.standings.timings.keys() == {GOOD, OTHER_GOOD, Peer.TORCH, Peer.CUBLASLT}, tuned.standings.failures


def test_a_trap_and_a_hang_are_two_failed_trials(no_compiles):
    with Worker(opener=fake_card.opener(SCRIPT), hang_s=2) as worker:
        tune_among_a_trap_and_a_hang(worker)


@pytest.mark.gpu
def test_a_trap_and_a_hang_are_two_failed_trials_on_the_gpu():
    with Worker(opener=saboteur.open_card, hang_s=4, spares=2) as worker:
        tune_among_a_trap_and_a_hang(worker)


@pytest.mark.parametrize("act", saboteur.BODIES)
def test_the_gpu_tests_kernels_compile_and_bind(act):
    class Device:
        gpu = H100

        def load(self, kernel, cubins):
            assert cubins.get(kernel).image

        def launcher(self, kernel, grid, parameters, pdl):
            return launched.append

    launched = []
    saboteur.sabotaged_bind(THAT[act], PROBLEM, typical_placement(PROBLEM), Device(), dispatch.cubins())(7, 0, 0, 0)
    assert launched == [7]


def test_a_crash_in_a_race_is_laid_on_the_entrant_that_caused_it(worker):
    worker.load(KEY)
    standings = worker.race([GOOD, THAT["dies"], Peer.TORCH])
    assert standings.failures == {THAT["dies"]: "The measuring process died."}
    assert (standings.time_us(GOOD), standings.time_us(Peer.TORCH)) == pytest.approx((time_us(GOOD), TORCH_US))


def test_an_illegal_config_is_a_failed_trial(worker):
    worker.load(KEY)
    (trial,) = worker.screen([type(GOOD)(tile_m=3)])
    assert "cannot run" in trial.failure


ORPHAN = """
import os, time
from tilewright.tuner.measure.worker import Worker

def opener(index):
    print(os.getpid(), flush=True)
    time.sleep(60)

Worker(opener=opener).gpu
"""


def test_the_measuring_process_does_not_outlive_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHAN], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/cmdline")
        os.kill(parent.pid, signal.SIGKILL)
    deadline = time.monotonic() + 10
    while status.exists() and status.read_bytes():  # a zombie's is empty
        assert time.monotonic() < deadline
        time.sleep(0.05)
