"""Paths mean on the workers what they mean in the trainer."""

import fcntl
import functools
import os
import pathlib

import psutil
import pytest
import tensorflow as tf

import dsrun
from tests.support.data import listed

Dataset = tf.data.Dataset


@pytest.fixture
def send(send):
    """These are about how an unordered stream is divided."""
    return functools.partial(send, ordered=False)


@pytest.fixture
def folder(service, tmp_path, monkeypatch):
    """The trainer's working folder, which is not the workers'."""
    for worker in service.status()["workers"]:
        assert pathlib.Path(psutil.Process(worker["pid"]).cwd()) != tmp_path
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in "abc":
        (tmp_path / "data" / f"{name}.txt").write_text(name)
    return tmp_path


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.data.TextLineDataset(["data/a.txt", "./data/b.txt", "data/../data/c.txt"]),
        lambda: Dataset.list_files("data/*.txt").interleave(tf.data.TextLineDataset),
        lambda: Dataset.from_tensor_slices(list("abc")).map(
            lambda name: tf.io.read_file("data/" + name + ".txt")
        ),
    ],
    ids=["named", "listed", "computed"],
)
def test_relative_paths(send, folder, build):
    assert sorted(listed(send(build()))) == [b"a", b"b", b"c"]


def test_an_element_that_is_a_path_keeps_its_value(send, folder):
    local = Dataset.from_tensors("data/a.txt").map(lambda path: (path, tf.io.read_file(path)))
    assert listed(send(local)) == [(b"data/a.txt", b"a")]


def test_a_saved_dataset(send, folder):
    Dataset.range(30).save("saved", shard_func=lambda x: x % 3)
    assert sorted(listed(send(Dataset.load("saved")))) == list(range(30))


def test_a_complete_cache_is_read_in_place_of_its_input(send, folder):
    listed(Dataset.range(10).cache("./cache"))
    assert sorted(listed(send(Dataset.range(50, 60).cache("./cache")))) == list(range(10))


@pytest.mark.parametrize(
    "reader",
    [
        tf.data.TextLineDataset,
        tf.data.TFRecordDataset,
        lambda names: tf.data.FixedLengthRecordDataset(names, 1),
        lambda names: tf.data.experimental.CsvDataset(names, [""]),
    ],
    ids=["text", "tfrecord", "fixed", "csv"],
)
def test_a_missing_file_is_named_before_the_first_read(send, folder, reader):
    with pytest.raises(dsrun.PipelineError, match=f"{folder}/data/missing can't be read"):
        send(reader(["data/a.txt", "data/missing"]))


def test_a_file_that_only_the_trainer_can_read(send, folder):
    with open("data/a.txt") as file:
        descriptor = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 900)
    path = f"/proc/self/fd/{descriptor}"
    try:
        local = Dataset.from_tensors(path).map(tf.io.read_file)
        assert listed(local) == [b"a"]
        with pytest.raises(dsrun.PipelineError, match=f"{path} can't be read"):
            send(local)
    finally:
        os.close(descriptor)


def test_ignore_errors_may_skip_a_missing_file(send, folder):
    texts = Dataset.from_tensor_slices(["data/missing", "data/a.txt"]).map(tf.io.read_file)
    assert listed(send(texts.ignore_errors())) == [b"a"]


@pytest.mark.parametrize(("name", "ordered"), [("run é", False), ("run", True), ("run[1]", True)])
def test_matching_files_in_a_map_gives_the_local_names(
    send, folder, monkeypatch, caplog, name, ordered
):
    (inner := folder / name / "sub").mkdir(parents=True)
    for file in inner / "deep.txt", inner.with_name("here.txt"):
        file.touch()
    monkeypatch.chdir(inner.parent)
    patterns = ["*.txt", "here.txt", "sub/*", "s*/deep.txt", f"{folder}/data/*", "none*"]
    patterns += ["./h*", "../data/*.txt", "../d*/a.txt"] * ("[" not in name)
    for then in tf.identity, tf.strings.length:
        local = Dataset.from_tensor_slices(patterns).map(
            lambda p, f=then: f(tf.io.matching_files(p))
        )
        assert sorted(listed(send(local, ordered=ordered))) == sorted(listed(local))
    assert ("finds nothing" in caplog.text) == ("[" in name)


def test_a_missing_file_system_is_named(send):
    with pytest.raises(dsrun.PipelineError, match=r"no file system for lake://.*--import"):
        send(tf.data.TextLineDataset("lake://bucket/a.txt"))


def test_a_long_list_of_urls_costs_few_calls(send, folder, monkeypatch):
    for number in range(100):
        (folder / f"{number}.txt").write_text(str(number))
    names = [f"file://{folder}/{number}.txt" for number in range(100)]
    asked, stat = set(), tf.io.gfile.stat
    monkeypatch.setattr(tf.io.gfile, "stat", lambda path: asked.add(path) or stat(path))
    lines = Dataset.from_tensor_slices(names).interleave(tf.data.TextLineDataset).shuffle(9)
    assert sorted(map(int, listed(send(lines)))) == list(range(100))
    assert 0 < len(asked) <= 3
