"""Datasets and settings of the libraries that people load with."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dsrun.torch
from tests.client.loaders.datasets import Numbers
from tests.frameworks.python.test_inheritance import pickled_bytes
from tests.support.data import in_parallel
from tests.support.jobs import free_port, succeeded
from tests.support.processes import die_once

pytestmark = [pytest.mark.frameworks, pytest.mark.ecosystem]


def test_a_grain_dataset_gives_its_own_batches(service):
    import grain

    source = grain.MapDataset.range(10).shuffle(1).map(lambda n: {"x": np.full(2, n)})
    ours = dsrun.DataLoader(source, 4, compute_config=service.config)
    assert [b["x"].tolist() for b in ours] == [b["x"].tolist() for b in source.batch(4)]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_rows_that_grain_has_filtered_are_left_out(service, batch_size):
    import grain

    source = grain.MapDataset.range(40).filter(lambda n: n % 3 and not 8 <= n < 20)
    ours = dsrun.DataLoader(source, batch_size, compute_config=service.config)
    assert np.hstack(list(ours)).tolist() == list(source.to_iter_dataset())
    options = {"compute_config": service.config, "size": 2}
    first, second = (list(dsrun.DataLoader(source, 4, rank=rank, **options)) for rank in (0, 1))
    assert len(first) == len(second)
    assert set(np.hstack(first + second)) == set(source.to_iter_dataset())


def test_a_hugging_face_dataset_gives_arrays(service):
    import datasets

    source = datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4], [5, 6]], "text": list("abc")})
    first, _ = dsrun.DataLoader(source, 2, compute_config=service.config)
    assert {name: column.tolist() for name, column in first.items()} == source[:2]


def test_jax_processes_get_their_shares(service, environ):
    argv = [sys.executable, Path(__file__).with_name("with_jax.py"), f"127.0.0.1:{free_port()}"]
    env = environ | {"DSRUN_CONFIG": str(service.path)}
    first, second = in_parallel(lambda process: succeeded([*argv, process], env=env), range(2))
    assert "share [[0, 2, 4, 6]]" in first and "share [[1, 3, 5, 7]]" in second


def test_an_lmdb_environment_and_its_transaction_are_opened_again(service, tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path)) as writable, writable.begin(write=True) as writing:
        writing.put(b"key", b"value")
    environment = lmdb.open(str(tmp_path), readonly=True, lock=False)
    held = environment, environment.begin()
    dataset = Numbers(1, lambda _: (held[0].begin().get(b"key"), held[1].get(b"key")))
    loader = dsrun.torch.DataLoader(dataset, compute_config=service.config, collate_fn=list)
    assert list(loader) == [[(b"value", b"value")]]
    environment.close()

    def start(_):
        opened = lmdb.open(str(tmp_path), readonly=True, lock=False)
        torch.utils.data.get_worker_info().dataset.make = lambda _: opened.begin().get(b"key")

    loader = torch.utils.data.DataLoader(Numbers(9), num_workers=1, worker_init_fn=start)
    with dsrun.torch.offload(service.config, required=True):
        assert {key for (key,) in itertools.chain(*zip(loader, loader))} == {b"value"}


def test_each_lmdb_transaction_keeps_its_own_database(service, tmp_path):
    import lmdb

    for name in "ab":  # They have the same size and the same first record.
        with lmdb.open(str(tmp_path / name)) as writable, writable.begin(write=True) as writing:
            for number in range(40):
                writing.put(b"%02d" % number, name.encode() if number == 30 else b"x")
    environments = [lmdb.open(str(tmp_path / name), readonly=True, lock=False) for name in "ab"]
    held = environments, [environment.begin() for environment in environments]
    dataset = Numbers(40, lambda index: b"".join(one.get(b"%02d" % index) for one in held[1]))
    with dsrun.torch.offload(service.config, required=True):
        assert list(torch.utils.data.DataLoader(dataset, None, num_workers=1))[30] == b"ab"


def test_opencv_has_the_scripts_switches_and_draws_anew_for_each_batch(service):
    import cv2

    def look(_):
        return cv2.getNumThreads(), cv2.useOptimized(), cv2.randu(np.zeros(1), 0, 1).item()

    cv2.setNumThreads(0)
    cv2.setUseOptimized(False)
    loader = dsrun.DataLoader(Numbers(8, look), None, compute_config=service.config)
    rows = list(loader)
    assert {row[:2] for row in rows} == {look(0)[:2]}
    assert len(set(rows)) == 8
    loader.set_epoch(0)
    assert list(loader) == rows


@pytest.mark.parametrize("resampled", [False, True])
def test_webdatasets_shuffles_by_the_clock_survive_a_lost_stream(service, tmp_path, resampled):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as archive:
            for number in range(50 * shard, 50 * shard + 50):
                archive.write({"__key__": str(number), "cls": number})
    counted = itertools.count()

    def number_of(sample):
        if next(counted) == 150:
            die_once(tmp_path / "died")
        return int(sample["cls"])

    source = webdataset.WebDataset(f"{tmp_path}/{{0..3}}.tar", shardshuffle=4, resampled=resampled)
    loader = torch.utils.data.DataLoader(source.shuffle(20).map(number_of), None, num_workers=1)
    with dsrun.torch.offload(service.config, local_workers=0):
        first, second = (list(itertools.islice(loader, 200)) for _ in range(2))
    assert (tmp_path / "died").exists()
    assert len(first) == 200 and first != second
    assert resampled or sorted(first) == sorted(second) == list(range(200))


@pytest.mark.parametrize("is_mapped", [True, False])
def test_an_arrow_table_stays_mapped_and_its_slices_travel_once(service, tmp_path, is_mapped):
    import pyarrow as pa

    table, path = pa.table({"x": np.arange(1 << 20)}), str(tmp_path / "table.arrow")
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    slices = (pa.ipc.open_file(pa.memory_map(path)).read_all() if is_mapped else table).to_batches(
        1 << 15
    )
    dataset = Numbers(len(slices), lambda index: slices[index]["x"][1].as_py())
    assert list(dsrun.DataLoader(dataset, None, compute_config=service.config)) == [
        *range(1, 1 << 20, 1 << 15)
    ]
    assert pickled_bytes(service, slices) < (100_000 if is_mapped else 9 << 20)
