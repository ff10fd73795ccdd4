"""TensorFlow's dispatcher and its journal, and the readers that depend on them."""

import collections
import os
import signal

import pytest
import tensorflow as tf

from dsrun import dds
from tests.faults.pipelines import first, numbered, numbers, pairs, until_made_by
from tests.support import wait_until
from tests.support.data import listed
from tests.support.faults import dispatcher, replaced, restart, worker

pytestmark = pytest.mark.faults

Dataset = tf.data.Dataset


def stock(service, dataset):
    address = service.config.dispatcher_addresses[0]
    return dataset.apply(tf.data.experimental.service.distribute("distributed_epoch", address))


def by_id(service, dataset):
    address = service.config.dispatcher_addresses[0]
    return dds.distribute_from_dataset_id(address, *dds.register_dataset(dataset, address), None, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_nothing_is_lost_or_repeated_for_any_reader(service, send, caplog, number):
    readers = [send(numbered(300)), stock(service, numbered(300)), by_id(service, numbered(300))]
    iterators, victim = list(map(iter, readers)), dispatcher(service)
    seen = [pairs(iterator, 30) for iterator in iterators]
    workers = [entry["pid"] for entry in service.status()["workers"]]
    os.kill(victim["pid"], number)
    counts = [
        collections.Counter(number for number, _ in own + pairs(iterator))
        for own, iterator in zip(seen, iterators)
    ]
    assert counts == [dict.fromkeys(range(300), copies) for copies in (1, 1, 2)]
    assert replaced(service, victim)["address"] == victim["address"]
    assert [entry["pid"] for entry in service.status()["workers"]] == workers
    assert "lost" not in caplog.text


def test_dds_does_not_read_a_restarted_workers_elements_again(service, caplog):
    iterator, victim, seen = iter(by_id(service, numbered(300))), worker(service, 1), []
    until_made_by(victim["pid"], iterator, seen)
    restart(service, victim)
    counts = collections.Counter(number for number, _ in seen + pairs(iterator))
    assert (sorted(counts), set(counts.values())) == (list(range(300)), {1, 2})
    assert f"lost the elements that the worker at {victim['address']}" in caplog.text


def test_dds_reads_an_endless_stream_from_a_restarted_worker(service):
    iterator, victim = iter(by_id(service, numbered(9).repeat())), worker(service, 0)
    until_made_by(victim["pid"], iterator, [])
    until_made_by(restart(service, victim)["pid"], iterator, [])


@pytest.mark.parametrize("damage", ["is cut short", "can't be replayed"])
def test_a_damaged_journal_is_set_aside(service, send, damage):
    assert len(first(3, stock(service, Dataset.range(3)))) == 3
    work, victim, workers = service.path.parent / "work", dispatcher(service), service.status()
    journal = max(work.glob("dispatcher-0/*/journal_*"), key=lambda path: path.stat().st_size)
    os.kill(victim["pid"], signal.SIGSTOP)
    data = journal.read_bytes()
    journal.write_bytes(data[:-5] if "cut" in damage else data[:-1] + bytes([data[-1] ^ 1]))
    restart(service, victim)
    wait_until(lambda: f"journal {damage}" in service.log(), what=service.log)
    for former in workers["workers"]:
        replaced(service, former)
    assert journal.name in {path.name for path in work.glob("dispatcher-0.damaged-*/*/*")}
    assert sorted(listed(stock(service, Dataset.range(9)))) == list(range(9))
    assert numbers(pairs(send(numbered(9)))) == list(range(9))
