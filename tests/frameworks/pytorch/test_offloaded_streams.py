"""Offloaded IterableDatasets, beside the same loaders with torch's own workers."""

import itertools
import multiprocessing
import queue
import random
import threading
import time
from random import random as imported_draw

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import dsrun.torch
from tests.client.loaders.datasets import wait_for_file
from tests.support.offloading import share_of
from tests.support.processes import die_once, is_in_runner

pytestmark = [pytest.mark.forks, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


class Stream(data.IterableDataset):
    """Its streams differ in length. `visit` is called before each sample."""

    def __init__(self, visit=lambda passes, number: None, length=40):
        self.visit, self.length, self.passes, self.start = visit, length, 0, 0
        self.own = np.random.default_rng(1)

    def __iter__(self):
        info, self.passes = data.get_worker_info(), self.passes + 1
        for number in range(self.length // (info.id + 1)):
            self.visit(self.passes, 1000 * info.id + number)
            draws = random.random(), imported_draw(), np.random.rand(), torch.rand(()).item()
            place = info.id, info.num_workers, info.seed % 10**9, self.start, self.passes, number
            yield np.array([*place, *draws, self.own.random()])


def start(worker_id):
    data.get_worker_info().dataset.start += 10 + worker_id


def read(dataset, passes=1, **options):
    torch.manual_seed(3)
    loader = DataLoader(dataset, **{"batch_size": 3, "num_workers": 2, **options})
    return [[batch.tolist() for batch in loader] for _ in range(passes)], torch.rand(()).item()


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 3, "worker_init_fn": start},
        {"drop_last": True, "persistent_workers": True, "worker_init_fn": start},
        {"batch_size": None},
    ],
)
def test_batches_draws_and_order_are_torchs(offload, options, tmp_path):
    dataset = Stream(lambda *_: is_in_runner() and (tmp_path / "remote").touch())
    local = read(dataset, 3, **options)
    with offload():
        assert read(dataset, 3, **options) == local
    assert (tmp_path / "remote").exists()


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_lost_streams_are_read_again(offload, tmp_path, persistent_workers):
    def visit(passes, number):
        if number in (0, 30, 1015) and passes != 2:
            die_once(tmp_path / f"{passes}-{number}")

    local = read(Stream(visit), 3, persistent_workers=persistent_workers)
    with offload():
        assert read(Stream(visit), 3, persistent_workers=persistent_workers) == local
    assert len(list(tmp_path.iterdir())) == (6 if persistent_workers else 3)


def test_persistent_streams_go_on_after_passes_that_were_left_early(offload, tmp_path):
    dataset = Stream(lambda passes, n: (passes, n) == (4, 9) and die_once(tmp_path / "died"), 10**9)
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True)
    with offload():
        passes = [[row[4:6].tolist() for row in itertools.islice(loader, n)] for n in (5, 0, 0, 20)]
    assert passes == [[[1, n] for n in range(5)], [], [], [[4, n] for n in range(20)]]
    assert (tmp_path / "died").exists()


class Counting(data.IterableDataset):
    """With a buffer, its state leaves out what that holds, as Hugging Face's does."""

    def __init__(self, folder, buffer):
        self.folder, self.buffer, self.number = folder, buffer, 0

    def __iter__(self):
        held = []
        while self.number < 200 or held:
            if self.number < 200:
                time.sleep(0.002)
                with open(self.folder / "loads", "a") as file:
                    print(self.number, file=file)
                if self.number == 150:
                    die_once(self.folder / "died")
                held.append(self.number + random.random())
                self.number += 1
            if len(held) > self.buffer or self.number == 200:
                yield held.pop(random.randrange(len(held)))

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]


@pytest.mark.parametrize("buffer, loads_of_the_first", [(0, 3), (10, 4)])
def test_a_state_saves_the_second_reading_if_it_is_whole(
    offload, tmp_path, buffer, loads_of_the_first
):
    """Two of those loads are the probes."""
    local = read(Counting(tmp_path, buffer), num_workers=1)
    (tmp_path / "loads").unlink()
    with offload():
        assert read(Counting(tmp_path, buffer), num_workers=1) == local
    assert (tmp_path / "died").exists()
    assert (tmp_path / "loads").read_text().split().count("0") == loads_of_the_first


class Shuffled(data.IterableDataset):
    def __init__(self, marker, seed):
        self.marker, self.seed = marker, seed

    def __iter__(self):
        numbers = np.random.default_rng(self.seed()).permutation(100).tolist()
        random.Random(self.seed()).shuffle(numbers)
        yield from numbers[:50]
        die_once(self.marker)
        yield from numbers[50:]


def test_generators_without_a_seed_are_repeated_for_a_lost_stream_only(offload, tmp_path):
    with offload():
        passes, _ = read(Shuffled(tmp_path / "died", lambda: None), 2, num_workers=1)
    first, second = ([number for batch in one for number in batch] for one in passes)
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second
    assert (tmp_path / "died").exists()


def test_a_stream_that_cannot_be_repeated_is_an_error(offload, tmp_path):
    with offload(), pytest.raises(dsrun.PipelineError, match=r"Stream 0 .* no repeatable order"):
        read(Shuffled(tmp_path / "died", time.time_ns), num_workers=1)


def test_an_error_comes_in_its_turn_and_the_other_stream_goes_on(offload):
    def outcomes():
        iterator = iter(DataLoader(Stream(lambda _, n: 1 / (n - 4), 12), 2, num_workers=2))
        while True:
            try:
                yield next(iterator)[:, [0, 5]].tolist()
            except ZeroDivisionError:
                yield "failed"
            except StopIteration:
                return

    local = list(outcomes())
    with offload():
        assert list(outcomes()) == local
    assert local.index("failed") == 4


def test_a_buffer_that_the_dataset_fills_again_is_copied(offload):
    class Reusing(data.IterableDataset):
        def __iter__(self):
            buffer = np.zeros(10_000)
            for number in range(50):
                buffer[:] = number
                yield buffer

    with offload():
        rows = list(DataLoader(Reusing(), None, num_workers=1))
    assert [row.unique().tolist() for row in rows] == [[number] for number in range(50)]


def test_persistent_streams_see_shared_memory_at_each_pass(offload, caplog):
    class Epochs(data.IterableDataset):
        def __init__(self):
            self.value, self.tensor = multiprocessing.Value("i"), torch.zeros(2).share_memory_()

        def __iter__(self):
            yield self.value.value, self.tensor[1].item()

    loader, seen = DataLoader(Epochs(), None, num_workers=2, persistent_workers=True), []
    with offload():
        for epoch in range(3):
            loader.dataset.value.value, loader.dataset.tensor[1] = epoch, -epoch
            seen += loader
    assert seen == [[epoch, -epoch] for epoch in range(3) for _ in range(2)]
    assert (share_of(loader), caplog.messages) == (1, [])


def test_it_says_once_that_workers_are_idle(offload, caplog):
    with offload():
        read(Stream(), 2, num_workers=1)
    (warning,) = caplog.messages
    assert "1 of the service's workers idle" in warning


def test_a_stream_begins_in_a_fork_and_moves_to_the_service(service):
    def rows(loader):
        torch.manual_seed(3)
        return [batch.tolist() for batch in itertools.islice(loader, len(seen))]

    loader = DataLoader(
        Stream(lambda *_: is_in_runner() or time.sleep(0.01), 10**6), 2, num_workers=2
    )
    seen = []
    with dsrun.torch.offload(service.config):
        torch.manual_seed(3)
        for batch in itertools.islice(loader, 4000):
            seen.append(batch.tolist())
            if share_of(loader) > 0.1:
                break
    assert 0.1 < share_of(loader) < 1
    loader.dataset.visit = lambda *_: None
    assert seen == rows(loader)


def test_worker_info_holds_between_requests(offload):
    class Prefetched(data.IterableDataset):
        def __iter__(self):
            ids = queue.Queue()

            def produce():
                for _ in range(50):
                    ids.put(getattr(data.get_worker_info(), "id", -1))
                    time.sleep(0.002)

            threading.Thread(target=produce).start()
            return (ids.get() for _ in range(50))

    with offload(required=True):
        assert list(DataLoader(Prefetched(), None, num_workers=2)) == [0, 1] * 50


def test_out_of_order_a_slow_stream_holds_up_no_other(offload, tmp_path):
    class Uneven(data.IterableDataset):
        def __iter__(self):
            if number := data.get_worker_info().id:
                wait_for_file(tmp_path / "go")
            return iter([number] * 6)

    loader = DataLoader(Uneven(), None, num_workers=2)
    loader.in_order = False
    with offload():
        iterator = iter(loader)
    assert list(itertools.islice(iterator, 6)) == [0] * 6
    (tmp_path / "go").touch()
    assert list(iterator) == [1] * 6
