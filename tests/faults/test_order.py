"""An ordered stream loses nothing to a fault, and a join strands nothing."""

import concurrent.futures
import itertools
import os
import signal

import pytest
import tensorflow as tf

import dsrun
from tests.faults.pipelines import numbered, pairs, until_made_by, with_maker
from tests.support import wait_until
from tests.support.data import listed
from tests.support.faults import replaced, restart, worker

pytestmark = pytest.mark.faults

Dataset = tf.data.Dataset


def in_lanes(count):
    """As from four files, each of which one worker reads."""
    rows = numbered(count)
    return Dataset.range(4).interleave(lambda first: rows.shard(4, first), 4)


@pytest.mark.parametrize("build", [numbered, in_lanes])
def test_killed_workers_change_nothing(service, send, build):
    iterator, seen = iter(send(build(12_000), ordered=True)), []
    for rank in range(2):
        victim = worker(service, rank)
        until_made_by(victim["pid"], iterator, seen)
        restart(service, victim)
    seen += pairs(iterator)
    assert [number for number, _ in seen] == list(range(12_000))
    assert len({pid for _, pid in seen}) > 2


def test_seeded_draws_are_the_same_after_a_fault(service):
    def sent():
        noisy = Dataset.range(6000).map(lambda _: tf.random.uniform([], seed=3))
        return dsrun.send_to_data_service(noisy, service.config)

    expected, iterator = listed(sent()), iter(sent())
    first = listed(itertools.islice(iterator, 20))
    restart(service, worker(service, 0))
    assert first + listed(iterator) == expected


def test_a_file_that_has_changed_is_not_read_on(service, send, tmp_path):
    def write(middle):
        lines = (f"{n:40000}\n" for n in [0, *middle, 2999])
        (tmp_path / "draft").write_text("".join(lines))
        (tmp_path / "draft").replace(tmp_path / "lines")

    write(range(1, 2999))
    lines = Dataset.from_tensors(str(tmp_path / "lines")).flat_map(
        lambda name: tf.data.TextLineDataset(name).map(tf.strings.lower)
    )
    iterator = iter(send(lines, ordered=True))
    seen = listed(itertools.islice(iterator, 5))
    write(range(2998, 0, -1))
    for rank in range(2):
        restart(service, worker(service, rank))
    with pytest.raises(dsrun.PipelineError, match=f"{tmp_path / 'lines'} has changed"):
        seen.extend(map(int, iterator))
    assert list(map(int, seen)) == list(range(len(seen))) != list(range(3000))


def test_a_last_batch_that_awaits_a_lost_worker_still_comes(service, tmp_path):
    victim = worker(service, 1)

    def stall(number, pid):
        (tmp_path / f"{pid}-{number}").touch()
        if pid == victim["pid"]:
            wait_until((tmp_path / "never").exists)
        return True

    rows = Dataset.range(20).filter(lambda x: tf.numpy_function(stall, with_maker(x), tf.bool))
    sent = dsrun.send_to_data_service(rows.batch(50), service.config, ordered=False)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        batches = pool.submit(listed, sent)
        wait_until(lambda: len(list(tmp_path.iterdir())) == 11)  # Each was dealt ten.
        os.kill(victim["pid"], signal.SIGKILL)
        (batch,) = batches.result()
    replaced(service, victim)
    assert sorted(batch) == list(range(20))
