"""A dataset's arrays exist once on a host, and are sent again only when they have changed."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch

import dsrun.torch
from tests.support.processes import from_each, is_in_runner, runners_of


class Rows:
    """Each sample is a value, and the file in memory where its process has that."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if (
            not is_in_runner()
        ):  # A fork has it elsewhere, and the loader would take that for a fault.
            raise RuntimeError
        return int(self.values[index]), file_at(np.asarray(self.values).ctypes.data)


def mappings(pid="self"):
    lines = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return [([int(n, 16) for n in line[0].split("-")], line[5]) for line in lines if line[5:]]


def file_at(address):
    return next((name for (start, end), name in mappings() if start <= address < end), "")


def read(loader):
    values, files = zip(*(sample for batch in loader for sample in batch))
    return list(values), set(files)


def noise():
    return np.frombuffer(os.urandom(1 << 20), np.int32).copy()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_all_ranks_passes_and_loaders_share_one_copy_until_it_changes(service, kind):
    def loader(**place):
        return dsrun.torch.DataLoader(rows, compute_config=service.config, collate_fn=list, **place)

    rows = Rows(kind(noise()))
    first = loader()
    values, (file,) = read(first)
    assert values == rows.values[:16].tolist() and file.startswith("/memfd:")
    assert read(first) == read(loader()) == (values, {file})
    assert read(loader(rank=1, size=2))[1] == {file}
    rows.values[3] += 1
    values, (other,) = read(first)
    assert values == rows.values[:16].tolist() and other != file


def test_a_change_after_iter_or_in_a_runner_reaches_nobody_else(service):
    class Spoiling(Rows):
        def __getitem__(self, index):
            sample, self.values[index] = super().__getitem__(index), 0
            return sample

    rows = Spoiling(noise())
    wanted = rows.values[:16].tolist()
    for _ in range(2):
        rows.values[:16] = wanted
        iterator = iter(dsrun.DataLoader(rows, compute_config=service.config, collate_fn=list))
        rows.values[:16] = 1
        assert read(iterator)[0] == wanted


def test_a_tensor_may_be_resized_once_a_pass_has_begun(service):
    rows = Rows(torch.tensor(noise()))
    wanted = rows.values[:16].tolist()
    iterator = iter(dsrun.torch.DataLoader(rows, compute_config=service.config, collate_fn=list))
    rows.values.resize_(1 << 22).zero_()
    assert read(iterator)[0] == wanted


@pytest.mark.parametrize("ordered", [False, True])
def test_workers_share_a_pipelines_rows(service, ordered):
    rows = noise()[:200_000].reshape(200, -1) if ordered else noise()[:100_000].reshape(100, -1)
    local = tf.data.Dataset.from_tensor_slices(rows).map(tf.reduce_max)
    sent = dsrun.send_to_data_service(local, service.config, ordered=ordered)
    assert sorted(map(int, sent)) == sorted(rows.max(axis=1))
    files = [
        name
        for own in from_each(runners_of(*service.status()["workers"]), lambda r: mappings(r.pid))
        for (start, end), name in own
        if name.startswith("/memfd:") and 0 <= end - start - rows.nbytes < 4096
    ]
    assert len(set(files)) == 1 and (ordered or len(files) == 2)
