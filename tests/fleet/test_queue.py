import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tilewright.kernels.config import FamilyName
from tilewright.kernels.family import family
from tilewright.kernels.gpu import H100
from tilewright.kernels.problem import Problem
from tilewright.results.record import Key, Record
from tilewright.tuner.fleet import open_storage
from tilewright.tuner.fleet.queue import MAX_ATTEMPTS, MAX_WAITING, Queue
from tilewright.tuner.tuning.loop import Outcome

KEYS = [Key(H100.name, Problem.of(m, 256, 256)) for m in range(8, 104, 8)]


def won(key, time_us=5.0):
    return Outcome(key, record=Record(key, family(FamilyName.PORTABLE).shortlist(key.problem, H100)[0], time_us, 6.0))


def joined(place, keys, **options):
    queue = Queue.join(open_storage(place), "test", keys, **options)
    queue.fill()
    return queue


def outcomes(queue):
    return list(queue.outcomes(set(queue.filter.keys)))


def test_hosts_that_start_together_claim_each_problem_once(place):
    def host(name):
        queue = joined(place, KEYS)
        return [claim.key for claim in iter(lambda: queue.claim(name), None)]

    with ThreadPoolExecutor(4) as hosts:
        claimed = [key for keys in hosts.map(host, "abcd") for key in keys]
    assert sorted(claimed, key=KEYS.index) == KEYS


def test_problems_are_claimed_in_order_and_only_by_hosts_that_asked_for_them(place):
    joined(place, KEYS[:2])
    queue = joined(place, [KEYS[3], KEYS[1]])
    assert [claim.key for claim in iter(lambda: queue.claim("a"), None)] == [KEYS[3], KEYS[1]]


def test_a_long_workload_is_enqueued_bit_by_bit(tmp_path):
    keys = [KEYS[0].with_m(m) for m in range(1, MAX_WAITING + 6)]
    queue = joined(tmp_path / "journal.log", keys)
    assert [claim.key for claim in iter(lambda: queue.claim("a"), None)] == keys[:MAX_WAITING]
    queue.fill()
    assert [claim.key for claim in iter(lambda: queue.claim("a"), None)] == keys[MAX_WAITING:]


def test_a_silent_worker_loses_its_problem_and_its_late_answer_is_dropped(place):
    first, second = joined(place, KEYS[:2]), joined(place, KEYS[:2])
    silent, beating = first.claim("silent"), first.claim("beating")
    for _ in range(2):
        first.heartbeat(beating)
        second.release_silent(lease_s=0.01)
        time.sleep(0.02)
    second.fill()
    heir = second.claim("heir")
    assert heir.key == silent.key
    assert second.claim("heir") is None
    first.settle(silent, won(silent.key, 1.0))
    second.settle(heir, winner := won(heir.key, 2.0))
    assert outcomes(first) == [replace(winner, worker="heir")]


def test_a_problem_that_keeps_killing_workers_is_given_up_until_the_next_command(place):
    queue = joined(place, KEYS[:1])
    for attempt in range(MAX_ATTEMPTS):
        assert not outcomes(queue)
        assert queue.claim(f"worker{attempt}")
        queue.release(f"worker{attempt}", "it died")
        queue.fill()
    assert queue.claim("late") is None
    assert [outcome.reason for outcome in outcomes(queue)] == ["given up after 3 attempts: it died"]
    assert joined(place, KEYS[:1]).claim("tomorrow")


def test_a_later_command_gathers_earlier_winners_unless_they_are_out_of_date(place):
    queue = joined(place, KEYS[:1])
    queue.settle(queue.claim("a"), winner := won(KEYS[0]))
    later = joined(place, KEYS[:1])
    assert later.claim("b") is None
    assert [outcome.record for outcome in outcomes(later)] == [winner.record]
    again = joined(place, KEYS[:1], up_to_date=lambda records: [record != winner.record for record in records])
    assert not outcomes(again)
    assert again.claim("c").key == KEYS[0]
