"""The verdict, from figures alone."""

import pytest
from msgspec.structs import replace

from tests.support.reports import report, trainer, worker, workers

UNCOUNTED = {"counted": False, **dict.fromkeys(["elements_per_s", "making", "sending"])}
NO_RATES = dict.fromkeys(["waiting", "starved", "elements_per_s"])


def verdict(*args, **changes):
    return report(*args, **changes).verdict


def outcome(*args, **changes):
    found = verdict(*args, **changes)
    return found.kind, found.more_workers, found.is_guess


@pytest.mark.parametrize(
    ("trainers", "kind", "said"),
    [
        ([], "idle", "No trainer"),
        ([trainer(state="idle", **NO_RATES)], "idle", "none is reading"),
        ([trainer(state="silent", **NO_RATES)], "idle", "none is reading"),
        ([trainer(state="starting", **NO_RATES)], "starting", "too early"),
        ([trainer(0.02), trainer(state="idle")], "fed", "Trainers are fed"),
        ([trainer(0.5), trainer(0.0)], "workers", "1 of 2 trainers wait 50%"),
        ([trainer(0.6, starved=0.01)], "trainer", "the data is there"),
        ([trainer(1.0, elements_per_s=0.0)], "unknown", "no element has reached"),
    ],
)
def test_the_trainers_decide_the_kind(trainers, kind, said):
    found = verdict(workers(2), trainers)
    assert found.kind == kind
    assert said in found.text


def test_a_service_that_is_not_ready_gives_no_advice():
    assert outcome([], [], state="starting") == ("starting", None, False)
    assert outcome(workers(2, state="lost"), [trainer(1.0)]) == ("workers", None, False)


@pytest.mark.parametrize("count", [1, 4, 100])
@pytest.mark.parametrize("waiting", [0.06, 0.25, 0.5, 0.9])
def test_the_advice_ends_an_exact_wait_with_little_to_spare(count, waiting):
    kind, more, is_guess = outcome(workers(count), [trainer(waiting)])
    needed = count / (1 - waiting)
    assert (kind, is_guess) == ("workers", False)
    assert needed <= count + more <= 1.05 * needed + 1


def test_behind_a_prefetch_the_number_is_a_step_to_try_unless_the_trainer_was_fed_before():
    hidden = trainer(0.98, waiting_is_exact=False)
    assert outcome(workers(4), [hidden]) == ("workers", 4, True)
    assert "up to 98% of the time. Try 4 more" in verdict(workers(4), [hidden]).text
    assert outcome(workers(4), [replace(hidden, fed_per_s=25.0)]) == ("workers", 2, False)
    assert outcome(workers(4), [replace(hidden, fed_per_s=5.0)]) == ("workers", 4, True)


def test_a_trainer_that_only_waits_gets_a_finite_guess():
    assert outcome(workers(1), [trainer(1.0)]) == ("workers", 19, True)


def test_workers_that_have_just_joined_are_not_asked_for_again():
    joined = [worker(0), *(worker(rank, up_s=0.1, elements_per_s=None) for rank in (1, 2))]
    assert outcome(joined, [trainer(0.5)]) == ("starting", None, False)


def test_a_leaving_worker_must_be_replaced():
    assert outcome([worker(0), worker(1, state="leaving")], [trainer(0.5)])[1] == 4


def test_more_workers_are_not_advised_for_a_pipeline_that_runs_on_one():
    fleet = [worker(0), *(worker(rank, elements_per_s=0.0, making=0.0) for rank in (1, 2))]
    found = verdict(fleet, [trainer(0.5)])
    assert (found.kind, found.more_workers) == ("workers", 0)
    assert "only 1 of 3 have work" in found.text


@pytest.mark.parametrize(
    ("usage", "said"),
    [
        ({"idle_cores": 0.1}, "no idle cores"),
        ({"idle_cores": 2.5}, "only 2.5 idle cores"),  # Four workers report the same cores.
        ({"idle_cores": 8.0}, None),
        ({"idle_cores": None}, None),
        ({"idle_cores": 0.0, "cpu_cores": 0.02}, None),
    ],
)
def test_full_hosts_send_new_workers_elsewhere(usage, said):
    found = verdict(workers(4, **usage), [trainer(0.5)])
    assert found.needs_other_hosts == ("other hosts" in found.text) == bool(said)
    assert (said or "About 5 more would do.") in found.text


@pytest.mark.parametrize(
    ("fleet", "trainers", "kind"),
    [
        (workers(2, making=0.3, sending=0.7), [trainer(0.5)], "network"),
        (workers(2, making=0.05), [trainer(0.5, receiving=1.8)], "network"),
        (workers(2, making=0.05), [trainer(0.5)], "network"),
        (workers(2, making=0.05, sending=0.9), [trainer(0.5, host="cpu")], "trainer"),
        (workers(2, making=0.05), [trainer(0.5), trainer(0.0)], "trainer"),
    ],
)
def test_workers_that_keep_up_are_not_blamed(fleet, trainers, kind):
    assert outcome(fleet, trainers) == (kind, 0, False)


def test_tensorflows_own_server_leaves_the_cause_open():
    assert outcome(workers(2, **UNCOUNTED), [trainer(0.5)]) == ("unknown", 3, False)
    assert outcome(workers(2, **UNCOUNTED), [trainer(state="idle")]) == ("unknown", None, False)


def test_the_neediest_group_speaks_and_joiners_are_dealt_to_all():
    fleet = [worker(0), worker(1, dispatcher=1)]
    found = verdict(fleet, [trainer(0.0), trainer(0.4, dispatcher=1)], dispatchers=2)
    assert found.more_workers == 2
    assert found.text.startswith("Dispatcher 1: Workers are the limit")
