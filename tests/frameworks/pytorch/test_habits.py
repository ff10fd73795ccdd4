"""Datasets with the habits that set a pickle apart from a fork, beside torch's own workers."""

import contextlib
import functools
import gc
import multiprocessing
import os
import random
import shutil
import time

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import dsrun.torch
from tests.client.loaders.datasets import Numbers
from tests.support import is_running, wait_until
from tests.support.offloading import meter_of, share_of

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

SETTINGS = {"scale": 1}


def edits_in_place(data, index):
    data.pixels[index] /= 255
    return float(data.pixels[index])


def mixes_in_recent_ones(data, index):
    data.recent = [*data.recent[-7:], index]
    return random.choice(data.recent)


def counts(data, index):
    data.count += 1
    return data.count // 15  # No probe makes so many.


def caches(data, index):
    data.epoch_seen = data.epoch if data.epoch_seen is None else data.epoch_seen
    return data.epoch_seen


def draws_from_its_own(data, index):
    data.rng = data.rng or np.random.default_rng(7)
    return int(data.rng.integers(1000))


def seeds_by_index(data, index):
    np.random.seed(index)
    return np.random.randint(1000)


HABITS = [
    edits_in_place,
    mixes_in_recent_ones,
    counts,
    caches,
    draws_from_its_own,
    seeds_by_index,
    lambda data, index: get_worker_info().id,
    lambda data, index: data.part[index % len(data.part)],
    lambda data, index: index * SETTINGS["scale"],
    lambda data, index: globals()["SETTINGS"]["scale"],
    lambda data, index: data.epoch,
    lambda data, index: int(torch.is_grad_enabled()),
]


class Habitual(Dataset):
    def __init__(self, habits, length):
        self.habits, self.pixels = habits, np.full(length, 255.0)
        self.recent, self.part, self.count, self.epoch = [], [0], 0, 0
        self.rng = self.epoch_seen = None

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return torch.tensor([index, *(habit(self, index) for habit in self.habits)], dtype=float)


class HabitualStream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        info = get_worker_info()
        return map(self.rows.__getitem__, range(info.id, len(self.rows), info.num_workers))


def takes_a_part(number):
    dataset = get_worker_info().dataset
    getattr(dataset, "rows", dataset).part = list(range(number, 9, get_worker_info().num_workers))


def fixes_a_seed(number):
    random.seed(1234 + number)


def three_epochs(habits, length, is_stream, **options):
    torch.manual_seed(0)
    rows, epochs = Habitual(habits, length), []
    dataset = HabitualStream(rows) if is_stream else rows
    loader = DataLoader(dataset, shuffle=None if is_stream else True, **options)
    for rows.epoch in range(3):
        SETTINGS["scale"] = 2 + rows.epoch
        with torch.set_grad_enabled(rows.epoch != 1):
            epochs.append([batch.tolist() for batch in loader])
    return epochs, loader


@settings(
    max_examples=int(os.environ.get("DSRUN_TEST_DATASETS", 12)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    habits=st.lists(st.sampled_from(HABITS), min_size=1, max_size=3, unique=True),
    length=st.integers(40, 120),
    is_stream=st.booleans(),
    local_workers=st.sampled_from([0, 0, None]),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.sampled_from([4, None, 7]),
            "num_workers": st.sampled_from([2, 1, 3]),
            "persistent_workers": st.booleans(),
            "worker_init_fn": st.sampled_from([None, takes_a_part, fixes_a_seed]),
        }
    ),
)
def test_three_epochs_are_torchs(offload, habits, length, is_stream, local_workers, options):
    local, _ = three_epochs(habits, length, is_stream, **options)
    with offload(local_workers=local_workers):
        offloaded, loader = three_epochs(habits, length, is_stream, **options)
    assert offloaded == local
    assert local_workers is None or share_of(loader) == 1, meter_of(loader).note


@pytest.mark.parametrize(
    "habit, why",
    [
        (edits_in_place, "depend on those before them"),
        (mixes_in_recent_ones, "Habitual.recent grows"),
        (counts, "Habitual.count grows"),
        (draws_from_its_own, "depend on those before them"),
        (HABITS[6], "ask for their worker's id"),
        (seeds_by_index, ""),
        (caches, ""),
    ],
)
def test_only_a_dataset_that_needs_them_runs_as_torchs_streams(offload, habit, why):
    def epoch():
        torch.manual_seed(1)
        return [batch.tolist() for batch in loader]

    loader = DataLoader(Habitual([habit], 99), 4, True, num_workers=2)
    local = epoch()
    with offload(required=True):
        assert epoch() == local
    assert why in meter_of(loader).note and bool(why) == bool(meter_of(loader).note)


def test_a_seeded_validation_set_stays_constant(offload):
    dataset = Numbers(60, lambda _: random.random())
    loader = DataLoader(dataset, 4, num_workers=2, worker_init_fn=fixes_a_seed)
    local = torch.cat(list(loader)).tolist()
    with offload(required=True):
        assert [torch.cat(list(loader)).tolist() for _ in range(2)] == [local] * 2


def loader_of(kind, dataset, service):
    if kind == "shards":
        return dsrun.from_shards([0], lambda _: map(dataset.__getitem__, range(40)), service.config)
    if kind == "offload":
        return DataLoader(dataset, None, num_workers=2)
    return kind(dataset, None, compute_config=service.config)


KINDS = "offload", dsrun.torch.DataLoader, dsrun.DataLoader, "shards"


def is_image(process):
    with contextlib.suppress(psutil.Error):
        return is_running(process) and process.name().startswith("image:")


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_has_an_untouched_copy_that_is_never_finalized(service, offload, tmp_path, kind):
    class Unpacked(Habitual):
        def __del__(self):
            shutil.rmtree(tmp_path / "unpacked")

    (tmp_path / "unpacked").mkdir()
    dataset = Unpacked([edits_in_place, draws_from_its_own], 40)
    others = set(service.processes())
    with offload():
        loader = loader_of(kind, dataset, service)
        for dataset.epoch in range(3):
            assert [float(sample[1]) for sample in loader] == [1.0] * 40
    del loader
    gc.collect()
    wait_until(lambda: not any(map(is_image, set(service.processes()) - others)))
    assert (tmp_path / "unpacked").exists()


def test_a_generator_that_is_made_on_first_use_repeats_in_dsruns_loader(service):
    def draws():
        loader = dsrun.DataLoader(
            Habitual([draws_from_its_own], 40), 2, compute_config=service.config, collate_fn=list
        )
        return [int(sample[1]) for batch in loader for sample in batch]

    first = draws()
    assert first == draws() and len(set(first)) > 35


@pytest.mark.parametrize("local_workers", [0, None])
def test_what_the_trainer_writes_to_shared_memory_during_a_pass_arrives(offload, local_workers):
    class Replay(IterableDataset):
        def __iter__(self):
            return iter(lambda: int(newest), None)

    newest = torch.zeros(1).share_memory_()
    with offload(local_workers=local_workers):
        for step, seen in zip(range(300), DataLoader(Replay(), None, num_workers=2)):
            assert step < 150 or seen >= step - 6  # torch's workers are four batches ahead.
            newest.fill_(step * (step >= 140))


def test_what_workers_write_to_shared_memory_arrives_once(offload, caplog):
    def count(index):
        with made.get_lock():
            made.value += 1
        return index

    made = multiprocessing.Value("i")
    with offload():
        assert list(DataLoader(Numbers(50, count), None, num_workers=2)) == list(range(50))
    assert made.value == 50 and "shared memory is written" in caplog.text


def test_shared_memory_that_changes_between_passes_is_still_offloaded(offload):
    epoch = multiprocessing.Value("i")
    loader = DataLoader(
        Numbers(40, lambda _: epoch.value), None, num_workers=2, persistent_workers=True
    )
    with offload(required=True):
        for epoch.value in range(3):
            assert list(loader) == [epoch.value] * 40


@pytest.mark.parametrize(
    "make",
    [
        lambda _: time.time_ns(),
        lambda _: os.urandom(8),
        lambda _: random.SystemRandom().random() < 0.5,
        lambda _: np.random.default_rng().random(3),
        lambda _: [0] * random.SystemRandom().randrange(1, 99),
    ],
)
def test_samples_that_never_repeat_raise_no_alarm(offload, caplog, make):
    pair = functools.partial(lambda make, index: (index, make(index)), make)
    loader = DataLoader(Numbers(40, pair), None, num_workers=2)
    with offload(required=True):
        assert [index for index, _ in loader] == list(range(40))
    assert not caplog.messages


@pytest.mark.parametrize("rare", [-1, 70])
def test_a_fixed_seed_needs_streams_only_once_a_sample_draws(offload, rare):
    dataset = Numbers(99, lambda index: random.random() if 0 < rare <= index else 0.0)
    loader = DataLoader(dataset, 4, num_workers=2, worker_init_fn=fixes_a_seed)
    local = torch.cat(list(loader)).tolist()
    with offload(required=True):
        assert torch.cat(list(loader)).tolist() == local
    assert ("draws from random" in meter_of(loader).note) == (rare > 0)
