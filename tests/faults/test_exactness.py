"""Unordered tf.data streams give each example once, whichever runner or worker is killed."""

import collections
import itertools
import json
import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.support import wait_until
from tests.support.data import in_parallel, listed
from tests.support.faults import restart, worker
from tests.support.processes import runners_of

pytestmark = pytest.mark.faults

Dataset = tf.data.Dataset
FILES, RECORDS = 160, 25
ALL = list(range(FILES * RECORDS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("records"))


def written(folder, files=FILES, records=RECORDS):
    for index in range(files):
        numbers = range(index * records, (index + 1) * records)
        (folder / f"{index:03}").write_text("".join(f"{number}\n" for number in numbers))
    return folder


def lines(folder, read=tf.data.TextLineDataset, cycle=4):
    files = Dataset.list_files(str(folder / "*"), seed=1)
    return files.interleave(read, cycle, num_parallel_calls=2)


def parse(text):
    return tf.strings.to_number(text, tf.int64)


def wide(number):
    """Large, so that a worker always holds a part of the epoch."""
    return tf.fill([4100], number)


def is_kept(number):
    return number % 7 > 1


def failing(number):
    return number + tf.gather(tf.zeros([1], tf.int64), tf.cast(~is_kept(number), tf.int64))


def numbers_in(elements):
    """The first value of each row."""
    return [int(n) for element in elements for n in np.atleast_2d(element.numpy())[:, 0]]


KEPT = [number for number in ALL if is_kept(number)]
PIPELINES = {
    "rows": (
        lambda f: Dataset.from_tensor_slices(np.array(ALL)).shuffle(999).map(wide).batch(9),
        ALL,
    ),
    "files": (lambda f: lines(f).shuffle(300).map(parse).map(wide).batch(9), ALL),
    "filter": (lambda f: lines(f).map(parse).filter(is_kept).shuffle(300).map(wide).batch(9), KEPT),
    "ignored errors": (lambda f: lines(f).map(parse).map(failing).ignore_errors().map(wide), KEPT),
    "steps inside": (
        lambda f: (
            lines(
                f, lambda name: tf.data.TextLineDataset(name).shuffle(9).map(parse).filter(is_kept)
            )
            .map(wide)
            .batch(9)
        ),
        KEPT,
    ),
    "flat_map": (
        lambda f: (
            Dataset.range(800)
            .flat_map(lambda x: Dataset.range(5 * x, 5 * x + 5))
            .map(wide)
            .batch(9)
        ),
        ALL,
    ),
    "unbatch": (
        lambda f: (
            Dataset.range(400)
            .map(lambda x: tf.range(10 * x, 10 * x + 10))
            .unbatch()
            .shuffle(99)
            .map(wide)
            .batch(9)
        ),
        ALL,
    ),
    "vectorised": (
        lambda f: lines(f).batch(16).map(parse).unbatch().shuffle(99).map(wide).batch(9),
        ALL,
    ),
    "buckets": (
        lambda f: (
            lines(f)
            .map(parse)
            .map(lambda x: wide(x)[x % 3 :])
            .bucket_by_sequence_length(lambda row: tf.size(row), [4099, 4100], [7, 8, 9])
        ),
        ALL,
    ),
    "passes": (
        lambda f: lines(f).map(parse).filter(is_kept).map(wide).batch(9).repeat(2),
        KEPT * 2,
    ),
    "a mix": (
        lambda f: Dataset.sample_from_datasets(
            [lines(f).map(parse).map(wide), Dataset.range(500).map(wide)], seed=1
        ).batch(9),
        ALL + ALL[:500],
    ),
}


def kill_runners(service, rank):
    for runner in runners_of(worker(service, rank)):
        runner.kill()


@pytest.mark.parametrize("name", PIPELINES)
def test_each_example_once_through_two_kills_and_a_resume(service, send, folder, caplog, name):
    build, wanted = PIPELINES[name]
    local = sum(1 for _ in build(folder))
    sent, step = send(build(folder)), local // 4
    iterator = iter(sent)
    seen = list(itertools.islice(iterator, step))
    kill_runners(service, 0)
    seen += itertools.islice(iterator, step)
    (resumed := send(build(folder))).load_state_dict(json.loads(json.dumps(sent.state_dict())))
    iterator = iter(resumed)
    seen += itertools.islice(iterator, step)
    kill_runners(service, 1)
    seen += iterator
    assert sorted(numbers_in(seen)) == sorted(wanted)
    assert (len(seen), caplog.text) == (local, "")


@pytest.mark.parametrize("lockstep", [True, False])
def test_ranks_that_share_files_get_each_record_once(service, send, folder, lockstep):
    local = lines(folder).shuffle(200).map(parse).map(wide).batch(10)
    local = local.apply(tf.data.experimental.assert_cardinality(len(ALL) // 10))
    shared = {"size": 2, "reuse_dataset": True, "round_robin": lockstep}
    iterators = [iter(send(local, rank=rank, **shared)) for rank in range(2)]
    before = in_parallel(lambda iterator: list(itertools.islice(iterator, 50)), iterators)
    restart(service, worker(service, 1))
    after = in_parallel(list, iterators)
    assert sorted(numbers_in(itertools.chain(*before, *after))) == ALL
    assert not lockstep or len(after[0]) == len(after[1])


@pytest.mark.parametrize("ordered", [False, True])
def test_what_a_lost_worker_had_cached_is_made_again(service, send, folder, caplog, ordered):
    local = lines(folder).map(parse).filter(is_kept).map(wide).cache().shuffle(99, seed=1).batch(9)
    sent = send(local, ordered=ordered)
    epochs, iterator = [numbers_in(sent)], iter(sent)
    seen = numbers_in(itertools.islice(iterator, 50))
    kill_runners(service, 0)
    epochs += seen + numbers_in(iterator), numbers_in(sent)
    assert list(map(sorted, epochs)) == [KEPT] * 3 and "lost the elements" not in caplog.text


def test_costly_steps_are_run_again_only_for_what_was_lost(service, send, folder, tmp_path):
    def costly(text):
        with (tmp_path / "calls").open("ab") as calls:
            calls.write(text + b"\n")
        return np.int64(int(text))

    def read(name):
        return tf.data.TextLineDataset(name).map(lambda x: tf.numpy_function(costly, [x], tf.int64))

    iterator = iter(send(lines(folder, read).shuffle(50).map(wide)))
    delivered = numbers_in(itertools.islice(iterator, 2000))
    restart(service, worker(service, 0))
    assert sorted(delivered + numbers_in(iterator)) == ALL
    calls = collections.Counter(map(int, (tmp_path / "calls").read_text().split()))
    assert {calls[number] for number in delivered} == {1}
    assert len(ALL) < sum(calls.values()) < len(ALL) + 400


def test_each_pass_of_an_endless_stream_is_whole(service, send, tmp_path):
    size = 90 * 4
    numbered = lines(written(tmp_path, 90, 4)).map(parse).shuffle(40).map(wide).repeat()
    sent = send(numbered)
    iterator = iter(sent)
    seen = numbers_in(itertools.islice(iterator, 2 * size))
    restart(service, worker(service, 0))
    seen += numbers_in(itertools.islice(iterator, 2 * size))
    (resumed := send(numbered)).load_state_dict(sent.state_dict())
    iterator = iter(resumed)
    counts = collections.Counter(seen)

    def has_caught_up():
        counts.update(numbers_in(itertools.islice(iterator, size)))
        return len(set(counts.values())) <= 3 and min(counts.values()) >= 8

    wait_until(has_caught_up)
    assert sorted(counts) == list(range(size))


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
def test_an_example_that_kills_its_runner_is_named(send, folder, number):
    def decode(text):
        if text == b"1234":
            signal.raise_signal(number)
        return np.int64(int(text))

    local = lines(folder).shuffle(99).map(lambda x: tf.numpy_function(decode, [x], tf.int64), 4)
    with pytest.raises(
        dsrun.PipelineError, match=rf"{number.name}.*element 9 of input \d+.*b'1234'"
    ):
        listed(send(local.batch(8)))


def test_a_file_that_has_changed_is_not_read_on_and_its_loss_is_reported(
    service, send, tmp_path, caplog
):
    folder = written(tmp_path, 10, 3000)
    for path in folder.iterdir():  # So large that they are divided by file.
        os.truncate(path, 10 << 20)

    def read(name):
        return tf.data.TextLineDataset(name).take(3000)

    iterator = iter(send(lines(folder, read, cycle=5).map(parse).map(wide).batch(50)))
    seen = numbers_in(itertools.islice(iterator, 100))
    for path in list(folder.iterdir()):
        data = path.read_bytes()  # Its size and its ends stay the same.
        middle = b"".join(data[5000:].splitlines(True)[::-1][1:-1])
        start = data.index(b"\n", 5000) + 1
        (changed := folder.with_name("changed")).write_bytes(
            data[:start] + middle + data[start + len(middle) :]
        )
        changed.replace(path)
    for rank in range(2):
        kill_runners(service, rank)
    seen += numbers_in(iterator)
    begun = {number // 3000 for number in seen[:5000]}
    counts = collections.Counter(number for number in seen if number and number // 3000 in begun)
    assert set(counts.values()) == {1}
    assert f"lost the elements that were still to come of {folder}/0" in caplog.text
    assert "which has changed" in service.status()["losses"][-1]["cause"]


def test_generators_are_said_to_be_inexact_and_their_loss_is_reported(service, send, caplog):
    def shard(first):
        spec = tf.TensorSpec([], tf.int64)
        return Dataset.from_generator(range, args=[first, first + 50], output_signature=spec)

    local = Dataset.range(0, 1500, 50).interleave(shard, 2).map(wide)
    assert "not exact, because a generator" in dsrun.explain(local, ordered=False)
    sent = send(local)
    iterator = iter(sent)
    seen = numbers_in(itertools.islice(iterator, 300))
    with pytest.raises(dsrun.PipelineError, match="only between epochs, because a generator"):
        sent.state_dict()
    restart(service, worker(service, 1))
    seen += numbers_in(iterator)
    assert len(set(seen)) == len(seen) < 1500
    assert "lost the elements that worker 1" in caplog.text
    assert sent.state_dict()["has_ended"]
