"""How many batches are under way, and how many runners, on a clock that the test controls."""

import pytest

from dsrun.client.loaders import pace, pieces
from dsrun.client.loaders.pace import Allowed, BatchPlanner
from dsrun.client.loaders.runner_count import RunnerCount
from dsrun.client.loaders.scheduler import TICK_S
from dsrun.client.loaders.splits import Chain, Runner
from dsrun.net.messages.data import Headroom
from tests.support import reports
from tests.support.clock import Clock

MB = 1 << 20


def settled(runners, work_s, size, step_s, allowed, cores=1000):
    """The plan after many steps. Runners beyond the `cores` only slow each other down."""
    measured = BatchPlanner(clock := Clock())
    measured.begin_pass()
    for step in range(500):
        plan = measured.plan(runners, allowed)
        at_once = min(runners, plan.limit * plan.pieces)
        clock.now += max(step_s, work_s / min(at_once, cores))
        measured.note_made(work_s * (max(1, at_once / cores) if step else 1), size)
        measured.note_taken(plan.limit)
    return plan


@pytest.mark.parametrize("runners", [16, 64, 1000])
def test_large_batches_under_way_do_not_grow_with_the_service(runners):
    divided = settled(runners, 0.9, 154 * MB, 0.066, Allowed(2, most_pieces=32))
    assert divided.limit <= 3
    assert divided.pieces == min(runners, 32)
    assert 14 <= settled(runners, 0.9, 154 * MB, 0.066, Allowed(2)).limit <= 22
    assert settled(runners, 0.01, 20 * MB, 0, Allowed(2), cores=2).limit == 8


def test_a_few_runners_make_whole_batches_once_a_pass_has_begun():
    assert settled(2, 0.1, 5 * MB, 0.01, Allowed(2, most_pieces=8)).pieces == 1


def test_late_batches_get_a_longer_queue():
    measured, allowed = BatchPlanner(clock := Clock()), Allowed(2, most_pieces=32)
    measured.begin_pass()
    limits = []
    for _ in range(20):
        clock.now += 1
        measured.note_made(0.9, 154 * MB)
        measured.note_late()
        measured.note_taken(2)
        limits.append(measured.plan(16, allowed).limit)
    assert (limits[0], limits[-1]) == (2, 4)


def test_a_trainer_that_waits_gets_a_batch_from_every_runner():
    assert settled(64, 0.9, 154 * MB, 0.001, Allowed(2)).limit >= 64


def test_only_quick_small_batches_are_bundled():
    allowed = Allowed(2, bundles=True)
    assert settled(4, 2e-4, MB // 8, 0, allowed).bundled == 16
    assert settled(4, 2e-4, 4 * MB, 0, allowed).bundled == 1
    assert settled(4, 0.1, 100, 0, allowed).bundled == 1
    assert settled(4, 2e-4, 100, 0, Allowed(2)) == pace.Plan(8)


@pytest.mark.parametrize("samples", [1, 4, 5, 33, 256, 1001])
def test_a_batch_is_cut_only_between_blocks(samples):
    for count in range(1, 70):
        cuts = pieces.cuts(samples, count)
        assert (cuts[0], cuts[-1], len(cuts) <= count + 1) == (0, samples, True)
        assert not any(cut % pieces.block_size(samples) for cut in cuts[:-1])


class Waiting:
    """Two workers, whose splits take 0.1 s. Their source gives at most `most_per_s` of them."""

    def __init__(self, most_per_s=10**6, room=Headroom(128, 10**4)):  # noqa: B008
        self.count, self.now, self.most_per_s, self.room = RunnerCount(), 0.0, most_per_s, room
        self.wanted_per_s, self._runner = 10**9, Runner(reports.worker(), None, 0)
        self._runner.times_s.append(0.1)
        self.reader, self.is_moving = Runner(reports.worker(), None, 0), False  # Of all shards.
        self.reader.times_s.append(0.1)

    def run(self, seconds):
        """Returns the count at each tick."""
        counts = []
        for _ in range(round(seconds / TICK_S)):
            self.now, runners = self.now + TICK_S, 2 * self.count.each
            possible = min(20 if self.is_moving else 10 * runners, self.most_per_s)
            for _ in range(round(TICK_S * min(possible, self.wanted_per_s))):
                self.count.note(1, runners / possible, self.room)
            is_starved = possible < self.wanted_per_s
            each = [self.reader, *[self._runner] * (runners - 1)]
            self.count.tick(each, 2, self.now, is_starved=is_starved, is_moving=self.is_moving)
            counts.append(self.count.each)
        return counts


def test_runners_are_added_while_the_rate_rises():
    assert Waiting().run(10)[-1] >= 80


def test_runners_that_gain_nothing_are_taken_away_and_seldom_tried_again():
    counts = Waiting(most_per_s=200).run(600)
    assert counts[-1] <= 16
    assert min(counts[30:]) >= 10
    assert sum(count > 16 for count in counts) < 0.02 * len(counts)


@pytest.mark.parametrize(
    ("room", "most"), [(None, 1), (Headroom(3, 10**4), 3), (Headroom(128, 7), 1)]
)
def test_work_the_option_and_memory_bound_them(room, most):
    assert max(Waiting(room=room).run(30)) == most


def test_runners_for_shards_are_judged_once_those_have_moved_and_are_no_more_than_them():
    waiting = Waiting()
    waiting.reader.chains.update(map(Chain, range(16)))
    while waiting.count.each == 1:
        waiting.run(TICK_S)
    waiting.is_moving = True
    assert set(waiting.run(10)) == {4}
    waiting.is_moving = False
    assert max(counts := waiting.run(30)) == counts[-1] == 8


def test_they_go_when_memory_runs_out_or_the_trainer_needs_fewer():
    short, fed = Waiting(), Waiting()
    short.run(5), fed.run(5)
    short.room, fed.wanted_per_s = Headroom(128, -1), 40
    assert short.run(5)[-1] == 1
    assert 2 <= fed.run(120)[-1] <= 8
