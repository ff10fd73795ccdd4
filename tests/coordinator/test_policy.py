"""The scaling policy against a model of a service, at a simulated sample for each second."""

import collections
import math
import random
import statistics

import pytest

from dsrun.coordinator import scaling_policy
from dsrun.coordinator.scaler import sample_of
from dsrun.coordinator.scaling_policy import Limits, Sample, State
from dsrun.net.messages.status import Verdict
from tests.support import reports

TRAINING, EVALUATION = 0, 1
START_S, WINDOW_S, RATE = 3, 5, 50


class Model:
    """A trainer that takes RATE elements a second needs `need` workers. Its figures lag."""

    def __init__(
        self,
        workers=1,
        least=1,
        most=32,
        *,
        useful=math.inf,
        is_busy_known=True,
        cores=None,
        noise=0.0,
    ):
        self.workers, self.useful, self.is_busy_known, self.cores = (
            workers,
            useful,
            is_busy_known,
            cores,
        )
        self.limits, self.state = Limits(least, most, has_unused_hosts=False), State(workers)
        self.now, self.lines, self.counts = 1000.0, [], []
        self.connected = frozenset([TRAINING, EVALUATION])
        self._recent, self._asked = (
            collections.deque(maxlen=WINDOW_S),
            collections.deque([workers] * START_S),
        )
        self._loads = collections.deque(maxlen=WINDOW_S)
        self._noise, self._random = noise, random.Random(0)

    def run(self, seconds, need, trainer=TRAINING, rate=RATE):
        for _ in range(seconds):
            self.now += 1
            self._asked.append(self.state.wanted)
            self.workers = self._asked.popleft()
            self.counts.append(self.workers)
            sample = self._sample(
                need * self._random.uniform(1 - self._noise, 1 + self._noise), trainer, rate
            )
            self.state, line = scaling_policy.decide(self.state, sample, self.limits)
            self.lines += [line] * bool(line)
        return self.workers

    def _sample(self, need, trainer, rate):
        if not need:
            self._recent.clear()
            return Sample(self.now, self.workers, Verdict("idle", "", 0), self.connected)
        self._recent.append(min(1, min(self.workers, self.useful) / need))
        fed = sum(self._recent) / len(self._recent)
        more = math.ceil(self.workers * 1.05 / fed) - self.workers
        verdict = Verdict("workers", "", more) if fed <= 0.95 else Verdict("fed", "", 0)
        self._loads.append(min(need, self.workers))
        busy = self.workers if fed < 1 else statistics.fmean(self._loads) * self.is_busy_known
        return Sample(
            self.now,
            self.workers,
            verdict,
            self.connected,
            frozenset([trainer]),
            rate * fed,
            1 - fed,
            busy,
            self.is_busy_known,
            cpu_cores=need * fed,
            fitting=self.cores and max(0, self.cores - self.workers),
        )


@pytest.mark.parametrize("need", [2, 3.5, 8, 13])
def test_it_grows_to_the_need_and_stays_there_through_noise(need):
    model = Model(noise=0.04)
    assert 0.95 * need <= model.run(35, need) <= math.ceil(1.15 * need)
    model.run(3600, need)
    assert model.counts == sorted(model.counts)
    assert all(line.startswith("growing from") and "trainers wait" in line for line in model.lines)
    assert len(model.lines) == len(set(model.counts)) - 1


@pytest.mark.parametrize("is_busy_known", [True, False])
def test_it_shrinks_when_the_trainer_slows_to_half(is_busy_known):
    model = Model(is_busy_known=is_busy_known)
    assert model.run(300, 8) == 9
    assert model.run(50, 4, rate=RATE / 2) == 9
    assert model.run(30, 4, rate=RATE / 2) == 5
    assert model.run(3600, 4, rate=RATE / 2) == 5
    assert [line[:27] for line in model.lines[1:]] == ["shrinking from 9 to 5 worke"]


def test_where_the_load_is_unknown_it_tries_fewer_and_undoes_one_step_at_most():
    model = Model(16, is_busy_known=False)
    assert 4 <= model.run(7200, 4) <= 5
    assert sum(line.startswith("growing") for line in model.lines) == 1
    assert min(model.counts) == 3


@pytest.mark.parametrize("pause_s", [5, 100, 1200])
@pytest.mark.parametrize("evaluation_need", [0, 1, 12], ids=["checkpoint", "light", "heavy"])
def test_it_does_not_flap_across_a_checkpoint_or_an_evaluation(evaluation_need, pause_s):
    model = Model()
    for _ in range(5):
        model.run(200, 8)
        model.run(pause_s, evaluation_need, EVALUATION)
    assert model.counts == sorted(model.counts), model.lines


def test_a_load_that_swings_is_followed_ever_less():
    model = Model()
    for _ in range(20):
        model.run(100, 8)
        model.run(100, 2)
    assert sum(line.startswith("shrinking") for line in model.lines) == 1


def test_a_new_loader_for_each_epoch_counts_as_one():
    model = Model(9)
    for epoch in range(6):
        model.connected = frozenset([epoch])
        model.run(30, 4, epoch)
    assert model.workers == 5


def test_it_goes_back_when_more_do_not_help_and_says_why():
    model = Model(useful=2)
    assert model.run(120, 8) == 2
    assert (
        "from 1 to 9 made the trainers only 2.0 times as fast: they may all wait for one disk"
        in model.lines[1]
    )
    model.run(3600, 8)
    assert len(model.lines) <= 8  # The waits between its tries double.
    model.useful = math.inf
    assert model.run(5000, 8) in (8, 9)


@pytest.mark.parametrize(
    ("options", "cause"), [({"most": 3}, "--max-np"), ({"cores": 3}, "cores are full")]
)
def test_it_names_its_limit_once(options, cause):
    model = Model(**options)
    assert model.run(600, 8) == 3
    _, said = model.lines
    assert said.startswith("staying at 3 workers: trainers wait 62%")
    assert cause in said


def test_without_trainers_it_falls_to_the_least():
    model = Model(8, least=2)
    model.connected = frozenset()
    assert (model.run(290, 0), model.run(20, 0)) == (8, 2)
    assert model.lines == ["shrinking from 8 to 2 workers: no trainer has read for 5 minutes"]


def test_work_that_gets_harder_during_a_step_is_not_taken_for_a_limit():
    model = Model()
    model.run(10, 8)
    assert model.run(90, 24) >= 24, model.lines


@pytest.mark.parametrize(
    ("cpu_cores", "idle_cores", "fitting"),
    [(1.0, 0.05, 0), (0.5, 0.05, 0), (1.0, 2.9, 3), (0.03, 0.0, 8)],
    ids=["full", "more than full", "room", "waiting workers on a busy host"],
)
def test_how_many_more_workers_fit(cpu_cores, idle_cores, fitting):
    workers = reports.workers(1, cpu_cores=cpu_cores, idle_cores=idle_cores)
    assert sample_of(reports.report(workers, [reports.trainer(0.5)]), 0, 1).fitting == fitting
