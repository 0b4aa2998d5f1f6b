"""A kernel that traps or hangs takes its process along, and costs one trial."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import fake_card
import pytest
import saboteur
from fake_card import GOOD, KEY, OTHER_GOOD, PROBLEM, SCRIPT, THAT, TORCH_US, time_us
from waiting import wait_for_exit

from tilewright.kernels.config import FamilyName
from tilewright.kernels.gpu import H100
from tilewright.kernels.operands import typical_placement
from tilewright.operators import settings
from tilewright.results.searches import SearchLog
from tilewright.tuner.measure.baselines import Baselines
from tilewright.tuner.measure.candidates import Peer
from tilewright.tuner.measure.subprocess.client import SubprocessTimer
from tilewright.tuner.tuning.loop import Request
from tilewright.tuner.tuning.winners import tune_each


def tune_among_a_trap_and_a_hang(timer):
    configs = [THAT["traps"], GOOD, THAT["spins"], OTHER_GOOD]
    request = Request(
        settings.key_of(PROBLEM, timer.gpu), family=FamilyName.PORTABLE, baselines=Baselines(no_pdl=False)
    )
    (tuned,) = tune_each(timer, [replace(request, hints=configs, keep=set(configs).__contains__)])
    assert tuned.record, tuned.reason
    (trace,) = SearchLog.read_all(settings.home().traces)
    failures = {SCRIPT.get(trial.config): trial.failure for trial in trace.trials if trial.failure}
    assert len(trace.trials) == 4
    assert {act: why[:7] for act, why in failures.items()} == {"traps": "It trap", "spins": "It hung"}
    assert tuned.results.timings.keys() == {GOOD, OTHER_GOOD, Peer.TORCH, Peer.CUBLASLT}, tuned.results.failures


def test_a_trap_and_a_hang_are_two_failed_trials(no_compiles):
    with SubprocessTimer(opener=fake_card.opener(SCRIPT), hang_s=2) as timer:
        tune_among_a_trap_and_a_hang(timer)


@pytest.mark.gpu
def test_a_trap_and_a_hang_are_two_failed_trials_on_the_gpu():
    with SubprocessTimer(opener=saboteur.open_context, hang_s=4, spares=2) as timer:
        tune_among_a_trap_and_a_hang(timer)


@pytest.mark.parametrize("act", saboteur.BODIES)
def test_the_gpu_tests_kernels_compile_and_bind(act):
    class Device:
        gpu = H100

        def load(self, kernel, cubins):
            assert cubins.get(kernel).image

        def launcher(self, kernel, grid, parameters, pdl):
            return launched.append

    launched = []
    saboteur.sabotaged_bind(THAT[act], PROBLEM, typical_placement(PROBLEM), Device(), settings.cubins())(7, 0, 0, 0)
    assert launched == [7]


def test_a_crash_in_a_race_is_laid_on_the_candidate_that_caused_it(timer):
    timer.load(KEY)
    results = timer.race([GOOD, THAT["dies"], Peer.TORCH])
    assert results.failures == {THAT["dies"]: "The measuring process died."}
    assert (results.time_us(GOOD), results.time_us(Peer.TORCH)) == pytest.approx((time_us(GOOD), TORCH_US))


def test_an_illegal_config_is_a_failed_trial(timer):
    timer.load(KEY)
    (trial,) = timer.screen([type(GOOD)(tile_m=3)])
    assert "cannot run" in trial.failure


ORPHAN = """
import os, time
from tilewright.tuner.measure.subprocess.client import SubprocessTimer

def opener(index):
    print(os.getpid(), flush=True)
    time.sleep(600)

SubprocessTimer(opener=opener).gpu
"""


def test_the_measuring_process_does_not_outlive_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHAN], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        child = int(parent.stdout.readline())
        os.kill(parent.pid, signal.SIGKILL)
    wait_for_exit(child)
