"""From measures to advice."""

import pytest

from dsrun.launch.advice import Findings, advise, overall
from dsrun.net.messages.advice import Examined, LoadCost, LoopTimes, Trainer


def loop(waiting_s, step_s, key="a", count=100, **more):
    times = {"waiting_s": count * waiting_s, "stepping_s": count * step_s}
    return LoopTimes(key, key, 4, batches=count, steps=count, **times, **more)


def advice(loops, idle_cores=0.0, computing_s=0.4, waiting_s=0.0, obstacle="", ranks=None):
    trainers = [Trainer(own, 10.0, True, 4, idle_cores) for own in ranks or [loops]]
    costs = [LoadCost(one.key, 50, 50 * computing_s, 50 * waiting_s) for one in loops] * 2
    found = Findings([*trainers, *costs, *(Examined(one.key, obstacle) for one in loops)])
    return overall(advise(found), found.watched_s)


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, "offload"),
        ({"obstacle": "It uses the GPU."}, "cannot_offload"),
        ({"idle_cores": 8}, "raise_num_workers"),
        ({"idle_cores": 8, "obstacle": "It uses the GPU."}, "raise_num_workers"),
        ({"idle_cores": 5}, "offload"),
        ({"computing_s": 0.001, "waiting_s": 0.4}, "raise_num_workers"),
    ],
)
def test_a_starved_loop_gets_idle_cores_before_a_service(options, verdict):
    given = advice([loop(0.06, 0.04)], **options)
    assert given.verdict == verdict
    assert (given.waiting, given.batches_per_s, given.best_batches_per_s) == (0.6, 10, 25)
    assert given.workers_needed == 12


def test_a_busy_device_is_fed_however_long_the_loop_waits():
    assert advice([loop(0.099, 0.001, fed_step_s=0.098)]).verdict == "fed"


def test_a_loop_that_never_waits_may_still_lose_its_core_to_the_loader():
    given = advice([loop(0, 0.1, queued_s=5.0, fed_step_s=0.05)])
    assert (given.verdict, given.best_batches_per_s) == ("offload", 20)


def test_a_short_evaluation_that_waits_does_not_decide():
    assert advice([loop(0.001, 0.1), loop(0.09, 0.01, "evaluation", count=3)]).verdict == "fed"


def test_ranks_in_step_are_judged_by_the_one_that_waits_and_their_needs_add_up():
    slow, held_up = loop(0.06, 0.04, batch_bytes=1000), loop(0, 0.1, batch_bytes=1000)
    given = advice([slow], ranks=[[held_up], [slow]])
    assert (given.best_batches_per_s, given.workers_needed, given.bytes_per_s) == (25, 24, 50_000)
