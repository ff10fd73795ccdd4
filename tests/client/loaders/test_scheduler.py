"""The loaders' scheduler without sockets or threads, on a clock that the test controls."""

import collections
import itertools
import random
import threading

import pytest

from dsrun import PipelineError, ServiceUnavailableError
from dsrun.client.loaders.scheduler import TICK_S, Scheduler
from dsrun.client.loaders.splits import Answer, Chain, LocalShare, Sides, Split
from dsrun.config.placement import Placement
from dsrun.net.messages.data import Failure
from tests.support import reports
from tests.support.clock import Clock

TIMEOUT_S = 20


class FakeRunner:
    """Makes one split in each tick, unless that is one on which it hangs or dies."""

    def __init__(self, bench, runner):
        self.bench, self.runner = bench, runner
        self.asked, self.is_hung, self.is_closed = [], False, False
        self.ticks = 0

    def ask(self, split):
        self.asked.append(split)

    def release(self, chain):
        pass

    def close(self):
        self.is_closed = True

    def step(self):
        bench, scheduler, runner = self.bench, self.bench.scheduler, self.runner
        if runner.worker.rank in bench.unreachable:
            scheduler.on_lost(runner, "connection refused")
        elif not runner.is_started:
            scheduler.on_started(runner, -11 if runner.previous and runner.previous.death else None)
            scheduler.on_ready(runner)
        elif self.asked and not self.is_hung:
            number = self.asked[0].number
            if number in bench.hangs:
                bench.hangs.remove(number)
                self.is_hung = True
            elif number in bench.deadly:
                scheduler.on_progress(runner, 3 if self.asked[0].is_suspect else None)
                scheduler.on_lost(runner, "it closed the connection")
            elif bench.slow_ticks.get(number, 0) > 0:
                bench.slow_ticks[number] -= 1
                scheduler.on_progress(runner, None)
            elif (number, runner.side.value) in bench.failing:
                self.asked.pop(0)
                scheduler.on_answer(runner, Answer(error=KeyError(number), failure=Failure("gone")))
            elif (ticks := self.ticks + 1) < bench.ticks_each.get(runner.side.value, 1):
                self.ticks = ticks
            else:
                bench.made.append(number)
                bench.made_by[runner.side.value] += not self.asked[0].is_done
                scheduler.on_answer(runner, Answer(self.asked.pop(0).number, took_s=ticks * TICK_S))
                self.ticks = 0


class Bench:
    def __init__(self, workers, rank=0, size=1, local=LocalShare()):  # noqa: B008
        self.ticks_each, self.failing, self.made_by = {}, set(), collections.Counter()
        self.clock, self.runners, self.started, self.made = Clock(), [], 0, []
        self.hangs, self.deadly, self.unreachable, self.slow_ticks = [], set(), set(), {}
        self._numbers, self._incarnations = itertools.count(), itertools.count()
        self.workers = [self.worker(rank) for rank in range(workers)]
        self.sides = Sides(has_local=bool(local.stand_ins), outlasts_service=bool(local.helpers))
        changed = threading.Condition()
        self.scheduler = Scheduler(self._connect, self.sides, local, changed, self.clock)
        self.scheduler.place, self.scheduler.timeout_s = Placement(rank, size, ""), TIMEOUT_S

    def worker(self, rank):
        return reports.worker(rank, incarnation=str(next(self._incarnations)))

    def _connect(self, scheduler, runner):
        self.started += 1
        self.runners.append(FakeRunner(self, runner))
        return self.runners[-1]

    def tick(self, seconds=TICK_S):
        for _ in range(round(seconds / TICK_S)):
            self.clock.now += TICK_S
            self.scheduler.tick(self.workers)
            for runner in list(self.runners):
                if not runner.is_closed:
                    runner.step()
            self.runners = [runner for runner in self.runners if not runner.is_closed]

    def ask(self, chain=None):
        split = Split(next(self._numbers), None, lambda position: f"Sample {position}", chain)
        self.scheduler.submit(split)
        return split

    def read(self, count, chains=(None,) * 4):
        """As a loader does: in order, with one split under way for each chain. Returns the time."""
        start, window = self.clock.now, [self.ask(chain) for chain in chains]
        for _ in range(count):
            split = window.pop(0)
            while not split.is_done:
                self.scheduler.note_waiting()
                self.tick()
                assert self.clock.now - start < 100 * TIMEOUT_S
            assert split.take() == split.number
            window.append(self.ask(split.chain))
        return self.clock.now - start


def test_without_faults_each_split_is_made_once_and_each_worker_has_one_runner():
    bench = Bench(3)
    bench.read(300, [None] * 6)
    assert (len(set(bench.made)), bench.started) == (len(bench.made), 3)


def test_a_hung_runner_costs_seconds_and_is_replaced_after_half_the_timeout():
    bench = Bench(2)
    for _ in range(5):
        bench.hangs.append(bench.ask().number + 10)
        assert bench.read(20) < 5
        assert [runner.is_hung for runner in bench.runners].count(True) == 1
        bench.tick(TIMEOUT_S / 2)
        assert [runner.is_hung for runner in bench.runners] == [False, False]


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("workers", "hangs"), [(1, [0]), (1, [9]), (2, [8, 9]), (2, [0, 1])])
def test_where_no_other_runner_can_help_a_backup_does(workers, hangs, pinned):
    bench = Bench(workers)
    bench.hangs = list(hangs)
    took_s = bench.read(40, [Chain(number) if pinned else None for number in range(4)])
    assert TIMEOUT_S / 2 < took_s < TIMEOUT_S / 2 * len(hangs) + 6
    bench.tick(TIMEOUT_S)
    assert [runner.is_hung for runner in bench.runners] == [False] * workers


def test_a_split_that_hangs_everywhere_ties_up_few_runners_and_none_once_it_is_dropped():
    bench = Bench(4)
    bench.read(10)
    split = bench.ask()
    bench.hangs = [split.number] * 100
    bench.tick(10 * TIMEOUT_S)
    assert 2 <= 100 - len(bench.hangs) <= 4
    split.cancel()
    bench.tick(1)
    assert [runner.is_hung for runner in bench.runners] == [False] * 4


def test_a_runner_that_finishes_before_its_backup_stays():
    bench, chain = Bench(1), Chain(0)
    bench.hangs = [0, 0]
    split = bench.ask(chain)
    bench.tick(TIMEOUT_S)
    first, _ = bench.runners
    first.is_hung = False
    bench.tick(1)
    assert (split.value, bench.runners, chain.runner) == (0, [first], first.runner)


def test_neither_a_long_split_nor_a_pause_of_the_trainer_starts_a_backup():
    bench = Bench(1)
    bench.slow_ticks[5] = 5 * TIMEOUT_S / TICK_S
    assert bench.read(10, [Chain(0)]) > 5 * TIMEOUT_S
    bench.clock.now += 3600
    bench.read(10, [Chain(1)])
    assert bench.started == 1


def test_a_deadly_sample_is_named_after_a_few_tries():
    bench = Bench(2)
    bench.deadly.add(5)
    with pytest.raises(PipelineError, match=r"Sample 3 kills .* tried [4-6] times.* SIGSEGV"):
        bench.read(10)


def test_a_loader_that_reaches_no_worker_raises_after_the_timeout():
    bench = Bench(2)
    bench.unreachable = {0}
    bench.read(10)
    bench.tick(2 * TIMEOUT_S)
    bench.scheduler.check()
    bench.unreachable.add(1)
    bench.tick(TIMEOUT_S)
    bench.scheduler.check()
    bench.tick(3)
    with pytest.raises(ServiceUnavailableError, match=r"worker 0.*refused.*worker 1.*refused"):
        bench.scheduler.check()


@pytest.mark.parametrize("pinned", [False, True])
def test_other_workers_stand_in_while_a_ranks_own_give_no_runner(pinned):
    bench = Bench(8, rank=0, size=4)
    bench.unreachable = {0, 1, 2}
    assert bench.read(20, [Chain(number) if pinned else None for number in range(4)]) < 3
    before = bench.started
    bench.tick(2 * TIMEOUT_S)
    bench.scheduler.check()
    assert [worker.rank for worker in bench.scheduler.chosen.values()] == [3, 4]
    assert bench.started - before <= 3 * 2 * TIMEOUT_S  # Each is asked once a second.
    bench.unreachable.clear()
    bench.tick(2)
    assert [worker.rank for worker in bench.scheduler.chosen.values()] == [0, 1]


@pytest.mark.parametrize("pinned", [False, True])
def test_ten_thousand_joins_and_leaves_lose_no_split_and_leave_no_runner(pinned, monkeypatch):
    monkeypatch.setattr("logging.Logger.isEnabledFor", lambda *_: False)
    bench, dice, most = Bench(8, rank=1, size=4), random.Random(0), 0
    chains = [Chain(number) if pinned else None for number in range(4)]
    window = [bench.ask(chain) for chain in chains]
    for rank in range(8, 10_008):
        bench.workers.append(bench.worker(rank))
        bench.workers.pop(dice.randrange(len(bench.workers)))
        bench.tick()
        most = max(most, len(bench.runners))
        while window[0].is_done:
            split = window.pop(0)
            assert split.take() == split.number
            window.append(bench.ask(split.chain))
    assert window[0].number > 2000
    assert most <= 2 + len(chains)
    for chain in filter(None, chains):
        chain.is_released = True
    bench.tick(1)
    assert len(bench.runners) == len(bench.scheduler._runners) == 2


def catching_up(rounds_s):
    """A second worker joins and takes so long for each round. Returns its chains and the rounds."""
    bench, chains, rounds = Bench(1), [Chain(0), Chain(1)], []

    def warm_up():
        rounds.append(Split(-1 - len(rounds), None, str, is_typical=False))
        bench.slow_ticks[rounds[-1].number] = round(next(rounds_s) / TICK_S) - 1
        return rounds[-1]

    bench.read(2, chains)
    for chain in chains:
        chain.warm_up = warm_up
    bench.workers.append(bench.worker(1))
    bench.read(1000, chains)
    assert not any(chain.successor or chain.is_held for chain in chains)
    return sum(chain.runner.worker.rank == 1 for chain in chains), sum(r.is_done for r in rounds)


@pytest.mark.parametrize(
    "rounds_s",
    [[6, 2, 0.3], [6, 2, 1.1, 0.9, 0.6, 0.7], [9, 8, 7, 8, 4, 2, 0.3], [6, 2, 1.2, 1.2, 1.3]],
    ids=["steadily", "a hiccup at the end", "a hiccup on the way", "never closer than a second"],
)
def test_a_newcomer_takes_over_once_it_is_close_behind(rounds_s):
    assert catching_up(iter(rounds_s)) == (1, len(rounds_s))


def test_a_newcomer_that_gains_nothing_stops_trying():
    assert catching_up(itertools.count(5)) == (0, 5)


def test_a_split_that_fails_while_its_chain_is_held_for_a_newcomer_is_made_in_a_fork():
    bench, chains = Bench(1, local=LocalShare(0, 1)), [Chain(0), Chain(1)]
    numbers = itertools.count(-1, -1)
    bench.tick(1)
    for chain in chains:
        chain.warm_up = lambda: Split(next(numbers), None, str, is_typical=False)
    splits = [bench.ask(chain) for chain in chains]
    bench.slow_ticks[splits[0].number] = 10 / TICK_S
    bench.failing = {(splits[0].number, "remote")}
    bench.workers.append(bench.worker(1))
    for _ in range(round(5 / TICK_S)):
        bench.scheduler.note_waiting()
        bench.tick()
    assert chains[0].is_held
    bench.tick(10)
    assert [split.value for split in splits] == [0, 1]


def leaving_a_fork(rounds_s, former_pass_s=0.0):
    """A worker takes so long for each round. Returns when it got the stream, if it did."""
    bench, chain = Bench(0, local=LocalShare(1, 1, former_pass_s)), Chain(0)
    start, numbers = bench.clock.now, itertools.count(-1, -1)

    def warm_up():
        split = Split(next(numbers), None, str, chain, is_typical=False)
        bench.slow_ticks[split.number] = round(next(rounds_s) / TICK_S) - 1
        return split

    bench.read(2, [chain])
    chain.warm_up = warm_up
    bench.workers.append(bench.worker(0))
    while chain.runner.is_local and bench.clock.now < start + 300:
        bench.read(5, [chain])
    return None if chain.runner.is_local else bench.clock.now - start


def test_a_stream_leaves_its_fork_once_the_gap_is_a_tenth_of_a_pass():
    assert 90 < leaving_a_fork(itertools.repeat(10)) < 120
    assert leaving_a_fork(itertools.repeat(10), former_pass_s=200) < 15


def test_a_stream_stays_in_a_fork_that_is_quicker():
    assert leaving_a_fork(10 * 1.2**n for n in itertools.count()) is None


def test_forks_rest_while_the_workers_are_as_quick_as_they_would_be():
    bench = Bench(2, local=LocalShare(2, 2))
    bench.read(200)
    assert bench.made_by["local"] <= 6


def test_forks_help_fewer_workers_than_they_are():
    bench = Bench(1, local=LocalShare(3, 3))
    assert bench.read(400, [None] * 8) < 1.1 * 400 * TICK_S / 4


def test_a_far_slower_service_costs_next_to_nothing():
    bench = Bench(2, local=LocalShare(2, 2))
    bench.ticks_each["remote"] = 30
    assert bench.read(1000) < 1.05 * 1000 * TICK_S / 2


@pytest.mark.parametrize("pinned", [False, True])
def test_forks_take_over_from_a_lost_service(pinned):
    bench, chains = Bench(2, local=LocalShare(2, 2)), [Chain(0) if pinned else None] * 4
    bench.tick(1)
    bench.read(20, chains)
    workers, bench.workers = bench.workers, []
    assert bench.read(100, chains) < 1.2 * 100 * TICK_S / (1 if pinned else 2)
    bench.tick(2 * TIMEOUT_S)
    bench.scheduler.check()
    bench.workers, before = workers, bench.made_by["remote"]
    bench.read(100)
    assert bench.made_by["remote"] - before > 90


@pytest.mark.parametrize("side", ["local", "remote"])
def test_a_failure_counts_only_where_both_sides_have_it(side):
    bench, cured = Bench(2, local=LocalShare(2, 2)), []
    bench.sides.on_cured = lambda worker, failure: cured.append(failure.summary)
    bench.failing = {(number, side) for number in range(30)} | {(40, "local"), (40, "remote")}
    with pytest.raises(KeyError, match="40"):
        bench.read(50)
    assert set(cured) == ({"gone"} if side == "remote" else set())
