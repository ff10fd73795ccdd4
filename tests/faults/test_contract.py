"""Every way of reading against every fault, on real runners and the schedulers' own clock.

A trap in the data springs the faults. The clock races ahead while a runner hangs.
"""

import contextlib
import functools
import os
import signal

import numpy as np
import pytest
import tensorflow as tf
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import dsrun.torch
from dsrun.client.loaders import runner_pool, scheduler
from dsrun.client.streams import assignments, epoch_reader
from tests.support import wait_until
from tests.support.clock import Clock
from tests.support.processes import is_in_runner

pytestmark = pytest.mark.faults

COUNT, BATCH, TRAP = 20, 4, 18
WIDTH = 1 << 15  # So that the data takes several chunks.
NUMBERS = list(range(COUNT))
OTHERS = [number + 100 for number in NUMBERS]


class Source:
    """A file of numbers. Each runner that gets to the trap takes the next of its `steps`."""

    def __init__(self, folder, *steps):
        self.folder, self.steps, self.path = folder, steps, folder / "numbers"
        self.write(NUMBERS)

    def write(self, numbers):
        (self.folder / "draft").write_text("".join(f"{number}\n" for number in numbers))
        (self.folder / "draft").replace(self.path)

    def sprung(self):
        return len(list(self.folder.glob("step *")))

    def load(self, line):
        if int(line) == TRAP and is_in_runner():
            for number, step in enumerate(self.steps):
                with contextlib.suppress(FileExistsError):
                    (self.folder / f"step {number}").touch(exist_ok=False)
                    getattr(self, step)()
        return np.full(WIDTH, int(line))

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        signal.pause()

    def change(self):
        wait_until((self.folder / "begun").exists)
        self.write(OTHERS)
        self.kill()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(self.path.read_text().split()[index])

    def series(self, _=None):
        yield from map(self.load, self.path.read_text().split())


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return self.source.series()


def loaded(source, lines):
    return lines.map(lambda x: tf.numpy_function(source.load, [x], tf.int64, stateful=False))


def maps(source, config, **options):
    rows = tf.data.Dataset.range(COUNT).map(
        lambda row: tf.numpy_function(source.__getitem__, [row], tf.int64, stateful=False)
    )
    return dsrun.send_to_data_service(rows.batch(BATCH), config, **options)


def files(source, config):
    names = tf.data.Dataset.from_tensors(str(source.path))
    rows = names.flat_map(lambda name: loaded(source, tf.data.TextLineDataset(name)))
    return dsrun.send_to_data_service(rows.batch(BATCH), config)


BY_INDEX = {
    "DataLoader": lambda source, config: dsrun.DataLoader(source, BATCH, compute_config=config),
    "torch": lambda source, config: dsrun.torch.DataLoader(source, BATCH, compute_config=config),
    "offloaded": lambda source, _: torch.utils.data.DataLoader(source, BATCH, num_workers=1),
    "tf.data maps": maps,
    "unordered": functools.partial(maps, ordered=False),
}
IN_SERIES = {
    "from_shards": lambda source, config: dsrun.from_shards([0], source.series, config),
    "torch stream": lambda source, config: dsrun.torch.DataLoader(
        Stream(source), BATCH, num_workers=1, compute_config=config
    ),
    "offloaded stream": lambda source, _: torch.utils.data.DataLoader(
        Stream(source), BATCH, num_workers=1
    ),
    "tf.data files": files,
}
WAYS = BY_INDEX | IN_SERIES
# torch's own loader has no state, and torchdata's is offloaded in the same way.
WITH_STATES = WAYS | {
    "offloaded": lambda source, _: StatefulDataLoader(source, BATCH, num_workers=1),
    "offloaded stream": lambda source, _: StatefulDataLoader(Stream(source), BATCH, num_workers=1),
}
every_way = pytest.mark.parametrize("way", WAYS)


class World:
    """What the schedulers see."""

    def __init__(self):
        self.is_hanging = lambda: False
        self.ranks = {0, 1}
        self.hangs_in_set_up = False
        self.hung = set()
        self.late = set()  # The ranks that don't yet answer an unordered stream.
        self.ready = []  # The ranks of the workers whose runners have become ready.


@pytest.fixture
def world(service, monkeypatch):
    world = World()

    class Timed(scheduler.Scheduler):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, clock=Clock(), **options)

        def tick(self, workers):
            self._clock.now += 0.9 if world.is_hanging() or world.hung else 0.05
            super().tick(workers and [one for one in workers if one.rank in world.ranks])

        def on_ready(self, runner):
            if world.hangs_in_set_up and (place := (self, runner.worker.rank)) not in world.hung:
                return world.hung.add(place)
            world.ready.append(runner.worker.rank)
            super().on_ready(runner)

    class TimedWatcher(assignments.AssignmentWatcher):
        """Its clock is the trainer's waiting, which leaps once only the hung part is left."""

        has_leapt = False

        def _poll(self, lease):
            left = sum(reader.inlet.is_open for reader in self._readers.connections())
            if (world.is_hanging() or world.hung) and left == 1 and not self.has_leapt:
                self.has_leapt = True
                self._source.session.meter.waited_s += 1000
            super()._poll(lease)

    class HeldReader(assignments.PartReader):
        def _start_task(self):
            if (rank := self.worker.rank) == 1 and world.hangs_in_set_up and not world.hung:
                world.hung.add(rank)
                wait_until(lambda: not self.inlet.is_open, 60)
                raise ConnectionError
            wait_until(lambda: rank not in world.late, 60)
            world.ready.append(rank)
            return super()._start_task()

    monkeypatch.setattr(epoch_reader, "AssignmentWatcher", TimedWatcher)
    monkeypatch.setattr(assignments, "PartReader", HeldReader)
    monkeypatch.setattr(assignments, "POLL_S", 0.004)
    monkeypatch.setattr(assignments, "_URGENT_POLL_S", 0.004)
    monkeypatch.setattr(runner_pool, "Scheduler", Timed)
    monkeypatch.setattr(runner_pool, "TICK_S", 0.004)
    with dsrun.torch.offload(service.config, local_workers=0):
        yield world


def numbers(elements):
    for element in elements:
        yield from np.asarray(element).reshape(-1, WIDTH)[:, -1].tolist()


def in_order(way, seen):
    return sorted(seen, key=lambda number: number % 100) if way == "unordered" else list(seen)


def read(way, source, service):
    return in_order(way, numbers(WAYS[way](source, service.config)))


@every_way
@pytest.mark.parametrize(
    "steps", [["kill"], ["hang"], ["hang", "kill"]], ids=["kill", "hang", "lost backup"]
)
def test_a_lost_runner_changes_nothing(service, world, tmp_path, way, steps):
    source = Source(tmp_path, *steps)
    world.ranks = {0}  # So that only a backup can help.
    world.is_hanging = lambda: "hang" in steps and source.sprung()
    assert read(way, source, service) == NUMBERS
    assert source.sprung() == len(steps)


@every_way
def test_a_hang_in_set_up_changes_nothing(service, world, tmp_path, way):
    world.hangs_in_set_up = True
    assert read(way, Source(tmp_path), service) == NUMBERS
    assert world.hung and world.ready


@pytest.mark.parametrize("way", [way for way in WAYS if way != "unordered"])
def test_a_late_worker_takes_over(service, world, tmp_path, way):
    source, world.ranks = Source(tmp_path, "hang"), {0}

    def rank_1_comes_once_0_hangs():
        world.ranks = {source.sprung()}

    world.is_hanging = rank_1_comes_once_0_hangs
    assert read(way, source, service) == NUMBERS
    assert {0, 1} <= set(world.ready)


def test_a_late_worker_makes_its_part_of_an_unordered_stream(service, world, tmp_path):
    world.late, seen = {1}, []
    for number in numbers(WAYS["unordered"](Source(tmp_path), service.config)):
        world.late = set()
        seen.append(number)
    assert (sorted(seen), world.ready) == (NUMBERS, [0, 1])


@every_way
def test_a_changed_source_loses_and_repeats_nothing(service, world, tmp_path, way):
    """A sample is what it is when it is read. A series that has begun must not go on otherwise."""
    seen = []
    with pytest.raises(dsrun.PipelineError) if way in IN_SERIES else contextlib.nullcontext():
        for number in numbers(WAYS[way](Source(tmp_path, "change"), service.config)):
            (tmp_path / "begun").touch()
            seen.append(number)
    seen = in_order(way, seen)
    if way in IN_SERIES:
        assert seen == NUMBERS[: len(seen)]
    else:
        assert ([number % 100 for number in seen], seen[TRAP]) == (NUMBERS, OTHERS[TRAP])


@every_way
def test_a_state_resumes_at_each_step(service, world, tmp_path, way):
    make, source = WITH_STATES[way], Source(tmp_path)
    reader, seen, states = make(source, service.config), [], []
    for element in reader:
        seen += numbers([element])
        states.append((len(seen), reader.state_dict()))
    reader = make(source, service.config)
    for count, state in states[:-1]:
        reader.load_state_dict(state)
        assert in_order(way, seen[:count] + list(numbers(reader))) == NUMBERS
