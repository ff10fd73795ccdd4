"""skip_errors and name, on each loader."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf
import torch

import dsrun.torch
from tests.client.loaders.datasets import Numbers


def failing(*bad):
    return lambda index: {}[index] if index in bad else index


def lists(batches):
    return [batch.tolist() for batch in batches]


class Together(Numbers):
    def __getitems__(self, indices):
        return list(map(self.make, indices))


@pytest.mark.parametrize("source", [Numbers, Together])
@pytest.mark.parametrize("kind", [dsrun.torch.DataLoader, dsrun.DataLoader])
def test_each_pass_leaves_out_and_logs_its_failing_samples(service, caplog, kind, source):
    ours = kind(source(8, failing(1, 4, 5)), 2, compute_config=service.config, skip_errors=3)
    assert lists(ours) == lists(ours) == [[0], [2, 3], [6, 7]]
    named = [message.split(": ")[1].partition(" failed")[0] for message in caplog.messages]
    assert named == ["Sample 1", "Sample 4", "Sample 5"] * 2


def test_one_failure_too_many_raises(loader):
    iterator = iter(loader(Numbers(8, failing(1, 4)), 2, skip_errors=1))
    assert lists(itertools.islice(iterator, 2)) == [[0], [2, 3]]
    with pytest.raises(KeyError, match="Sample 4 failed"):
        next(iterator)


def test_ranks_keep_their_number_of_steps(loader, caplog):
    ours = loader(Numbers(8, failing(0, 4)), rank=0, size=2, skip_errors=2)
    assert lists(ours) == [[2], [2], [2], [6]]
    assert caplog.text.count("Sample 2 stands in") == 2


def test_a_sample_that_kills_is_left_out_too(loader, caplog):
    ours = loader(Numbers(4, lambda i: os._exit(3) if i == 2 else i), 4, skip_errors=1)
    assert lists(ours) == [[0, 1, 3]]
    assert "Left out (1 of 1 allowed): Sample 2 kills" in caplog.text


def test_an_iterable_dataset_goes_on(loader, caplog):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(failing(2), range(6))

    assert lists(loader(Stream(), 2, skip_errors=1)) == [[0, 1], [3, 4], [5]]
    assert "A sample of stream 0 failed" in caplog.text


@pytest.mark.parametrize(
    "read, expected, also",
    [
        (lambda _: map(failing(1), range(4)), [0, 2, 3], ""),
        (lambda _: tf.data.Dataset.range(4).map(lambda n: n + 0 // (n - 1)), [0, 2, 3], ""),
        (lambda _: (failing(2)(n) for n in range(4)), [0, 1], ", with any records after it"),
        (failing("a"), [], ", with any records after it"),
    ],
)
def test_shards_go_on_and_resume_past_the_gap(service, caplog, read, expected, also):
    shards = dsrun.from_shards(["a"], read, service.config, skip_errors=1)
    before = list(itertools.islice(shards, 2))
    shards.load_state_dict(shards.state_dict())
    assert list(map(int, before + (list(shards) if before else []))) == expected
    (logged,) = (record.getMessage() for record in caplog.records if record.name == "dsrun")
    assert logged.startswith(f"Left out{also or ' ('}")
    assert "of shard 'a' failed" in logged


def test_status_shows_the_names(service):
    named = [
        dsrun.torch.DataLoader(range(9), compute_config=service.config, name="träin"),
        dsrun.DataLoader(range(9), compute_config=service.config, name="validation"),
        dsrun.from_shards([9], range, service.config, name="test set"),
    ]
    iterators = list(map(iter, named))
    argv = [sys.executable, "-m", "dsrun", "status", "--json", service.path]
    jobs = {trainer["job"] for trainer in json.loads(subprocess.check_output(argv))["trainers"]}
    assert jobs >= {"träin", "validation", "test set"}
    assert [len(list(iterator)) for iterator in iterators] == [9, 9, 9]
