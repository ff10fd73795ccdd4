"""Every way of reading against every fault, on real runners and the schedulers' own clock.

A trap in the data springs the faults. The clock races ahead while a runner hangs.
"""

import contextlib
import os
import signal

import numpy as np
import pytest
import tensorflow as tf
import torch

import dsrun.torch
from dsrun.client.loaders import scheduler, split_stream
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
every_way = pytest.mark.parametrize("way", WAYS)


class World:
    """What the schedulers see."""

    def __init__(self):
        self.is_hanging = lambda: False
        self.ranks = {0, 1}
        self.hangs_in_set_up = False
        self.hung = set()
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

    monkeypatch.setattr(split_stream, "Scheduler", Timed)
    monkeypatch.setattr(split_stream, "TICK_S", 0.004)
    with dsrun.torch.offload(service.config, local_workers=0):
        yield world


def numbers(elements):
    for element in elements:
        yield from np.asarray(element).reshape(-1, WIDTH)[:, -1].tolist()


@every_way
@pytest.mark.parametrize(
    "steps", [["kill"], ["hang"], ["hang", "kill"]], ids=["kill", "hang", "lost backup"]
)
def test_a_lost_runner_changes_nothing(service, world, tmp_path, way, steps):
    source = Source(tmp_path, *steps)
    world.ranks = {0}  # So that only a backup can help.
    world.is_hanging = lambda: "hang" in steps and source.sprung()
    assert list(numbers(WAYS[way](source, service.config))) == NUMBERS
    assert source.sprung() == len(steps)


@every_way
def test_a_hang_in_set_up_changes_nothing(service, world, tmp_path, way):
    world.hangs_in_set_up = True
    assert list(numbers(WAYS[way](Source(tmp_path), service.config))) == NUMBERS
    assert world.hung and world.ready


@every_way
def test_a_late_worker_takes_over(service, world, tmp_path, way):
    source, world.ranks = Source(tmp_path, "hang"), {0}

    def rank_1_comes_once_0_hangs():
        world.ranks = {source.sprung()}

    world.is_hanging = rank_1_comes_once_0_hangs
    assert list(numbers(WAYS[way](source, service.config))) == NUMBERS
    assert {0, 1} <= set(world.ready)


@every_way
def test_a_changed_source_loses_and_repeats_nothing(service, world, tmp_path, way):
    """A sample is what it is when it is read. A series that has begun must not go on otherwise."""
    seen = []
    with pytest.raises(dsrun.PipelineError) if way in IN_SERIES else contextlib.nullcontext():
        for number in numbers(WAYS[way](Source(tmp_path, "change"), service.config)):
            (tmp_path / "begun").touch()
            seen.append(number)
    if way in IN_SERIES:
        assert seen == NUMBERS[: len(seen)]
    else:
        assert ([number % 100 for number in seen], seen[TRAP]) == (NUMBERS, OTHERS[TRAP])


def unordered(source, config):
    return maps(source, config, ordered=False)


@pytest.mark.parametrize("way", [*(name for name in WAYS if "offloaded" not in name), "unordered"])
def test_a_state_resumes_at_each_step(service, world, tmp_path, way):
    make, source = WAYS.get(way, unordered), Source(tmp_path)
    reader, seen, states = make(source, service.config), [], []
    for element in reader:
        seen += numbers([element])
        states.append((len(seen), reader.state_dict()))
    arrange = sorted if way == "unordered" else list
    reader = make(source, service.config)
    for count, state in states[:-1]:
        reader.load_state_dict(state)
        assert arrange(seen[:count] + list(numbers(reader))) == NUMBERS


def test_an_unordered_stream_outlasts_a_kill(service, tmp_path):
    source = Source(tmp_path, "kill")
    assert sorted(numbers(unordered(source, service.config))) == NUMBERS
    assert source.sprung() == 1
