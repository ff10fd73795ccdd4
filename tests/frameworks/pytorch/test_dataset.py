"""ServiceDataset's defaults, and its epochs inside a DataLoader."""

import copy
import dataclasses
import gc
import itertools
import multiprocessing
import threading
from multiprocessing.connection import Client

import pytest
import tensorflow as tf
from torch.utils.data import DataLoader

import dsrun
from dsrun.torch import ServiceDataset
from tests.support import wait_until
from tests.support.data import in_parallel

Dataset = tf.data.Dataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbers(elements):
    return sorted(int(element) for element in elements)


def test_by_default_ranks_share_one_stream_in_equal_steps(service):
    sent = [ServiceDataset(Dataset.range(23), service.config, rank, 2) for rank in range(2)]
    first, second = in_parallel(numbers, sent)
    assert len(first) == len(second) == len(sent[0]) == len(sent[1]) == 11
    assert len({*first, *second}) == 22


def test_a_stream_of_its_own_draws_no_warning_about_a_default(service, caplog):
    own = ServiceDataset(Dataset.range(9), service.config, 1, 2, reuse_dataset=False)
    assert (numbers(own), len(own), caplog.messages) == (list(range(9)), 9, [])
    ServiceDataset(Dataset.range(9), service.config, reuse_dataset=False, round_robin=True)
    assert "round_robin=True does nothing" in caplog.text


def test_trainers_of_a_sweep_need_not_turn_round_robin_off(service):
    endless = Dataset.range(10**6).repeat()
    trainers = [
        ServiceDataset(endless, service.config, job_name="torch sweep", trainer_id=name)
        for name in "ab"
    ]
    first, second = (numbers(itertools.islice(trainer, 200)) for trainer in trainers)
    assert set(first) & set(second)


@pytest.mark.parametrize("change", [Dataset.repeat, lambda d: d.filter(lambda x: x > 1)])
def test_a_length_that_is_not_known(service, change):
    sent = ServiceDataset(change(Dataset.range(5)), service.config)
    assert sent
    with pytest.raises(TypeError, match="has no len"):
        len(sent)


@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_workers_give_each_element_once_in_every_epoch(service, caplog, method, persistent):
    loader = DataLoader(
        ServiceDataset(Dataset.range(53).shuffle(53), service.config),
        batch_size=5,
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=persistent,
        timeout=90,
    )
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader) == 11
        assert numbers(itertools.chain(*batches)) == list(range(53))
        next(iter(loader))  # An epoch that is left early.
    assert caplog.text.count("use num_workers=0") == 1


def test_a_state_behind_a_data_loaders_worker_is_told_what_was_consumed(service, caplog):
    local = tf.data.Dataset.range(200).shuffle(200).batch(1)
    dataset, resumed = (ServiceDataset(local, service.config) for _ in range(2))
    seen = list(itertools.islice(DataLoader(dataset, None, num_workers=1), 30))
    resumed.load_state_dict(dataset.state_dict(consumed=30))
    assert sorted(map(int, [*seen, *resumed])) == list(range(200))
    assert "consumed=n" not in caplog.text
    dataset.state_dict()
    assert "state_dict(consumed=n)" in caplog.text


def test_a_state_that_is_loaded_before_the_ranks_exist_is_kept(service, monkeypatch):
    def sent():
        return ServiceDataset(Dataset.range(40), service.config, reuse_dataset=False)

    first, resumed = sent(), sent()
    assert numbers(itertools.islice(first, 10)) == list(range(10))
    resumed.load_state_dict(first.state_dict())
    monkeypatch.setattr("dsrun.client.ranks._from_framework", lambda: (1, 2))
    assert numbers(resumed) == list(range(10, 40))
    assert numbers(resumed) == list(range(40))


def test_errors_pass_through_a_worker(service):
    alone = ServiceDataset(Dataset.range(19), dataclasses.replace(service.config, timeout=1), 0, 2)
    broken = ServiceDataset(Dataset.from_tensors("x").map(tf.strings.to_number), service.config)
    for sent, error, message in [
        (alone, dsrun.ServiceUnavailableError, "waited 1 s for rank 1"),
        (broken, RuntimeError, r"(?s)InvalidArgumentError.*could not correctly convert"),
    ]:
        epoch = iter(DataLoader(sent, num_workers=2, timeout=90))
        with pytest.raises(error, match=message):
            next(epoch)
        assert list(epoch) == []


def test_a_dataset_that_is_handed_to_another_rank_refuses(service):
    sent = ServiceDataset(Dataset.range(3), service.config)

    def another_rank():
        with pytest.raises(dsrun.ConfigError, match="each rank's own process"):
            iter(sent)

    process = multiprocessing.get_context("fork").Process(target=another_rank, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_relay_serves_only_copies_and_ends_with_its_dataset(service):
    def relays():
        return {thread for thread in threading.enumerate() if thread.name == "dsrun-relay"}

    before = relays()
    sent = ServiceDataset(Dataset.range(3), service.config)
    with pytest.raises(multiprocessing.AuthenticationError):
        Client(sent._address.name, "AF_UNIX", b"another key")
    copied = copy.deepcopy(sent)
    assert numbers(copied) == [0, 1, 2]
    del sent
    gc.collect()
    wait_until(lambda: relays() <= before)
    with pytest.raises(dsrun.ServiceUnavailableError, match="is gone"):
        iter(copied)
