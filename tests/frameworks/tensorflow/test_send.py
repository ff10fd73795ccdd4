"""One trainer: the arguments of send_to_data_service, and what reaches it."""

import collections
import gc
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf

import dsrun
from tests.support import wait_until
from tests.support.data import counted, listed

Dataset = tf.data.Dataset
Policy = tf.data.experimental.service.ShardingPolicy


@pytest.mark.parametrize("length", [0, 1, 2, 3, 127, 1001])
@pytest.mark.parametrize("optimize", [True, False])
def test_nested_slices_of_any_length_arrive_once_in_each_epoch(service, length, optimize):
    rows = np.arange(length)
    local = Dataset.from_tensor_slices({"id": rows, "pair": (rows.astype(str), rows[:, None] / 2)})
    sent = dsrun.send_to_data_service(local.batch(10), service.config, optimize=optimize)
    assert sent.element_spec == local.batch(10).element_spec
    assert len(sent) == -(-length // 10)
    for _ in range(2):
        assert counted(sent) == counted(local.batch(10))


def every_type():
    rows = np.arange(6)
    return Dataset.from_tensor_slices(
        {
            "text": [b"", b"a\0", b"\xff\xfe", b"long" * 9000, b"\0\0", "é".encode()],
            "ragged": tf.ragged.constant([[1], [], [2, 3], [4], [5, 6, 7], []]),
            "sparse": tf.sparse.from_dense(np.eye(6)),
            "half": tf.cast(rows, tf.bfloat16),
            "flag": rows % 2 == 0,
            "complex": rows * 1j,
            "none": np.zeros((6, 0)),
        }
    )


@pytest.mark.parametrize("compression", ["auto", "snappy", None])
def test_every_type_of_element(service, compression):
    for local in every_type(), every_type().batch(4), every_type().map(lambda row: row["ragged"]):
        sent = dsrun.send_to_data_service(local, service.path, compression=compression)
        assert counted(sent) == counted(local)


def test_an_element_that_is_one_ragged_tensor(service):
    local = Dataset.range(7).map(tf.range).ragged_batch(2)
    assert counted(dsrun.send_to_data_service(local, service.config)) == counted(local)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.uint8])
@pytest.mark.parametrize("optimize", [True, False])
def test_large_and_small_tensors_arrive_bit_for_bit(service, dtype, optimize):
    def tensors(i):
        noise = tf.random.stateless_uniform([i * i * 20_000, 2], [i, 0], maxval=200)
        return i, tf.cast(noise, dtype), tf.fill([40_000], i)

    def by_id(dataset):
        return {int(i): (a.shape, a.numpy().tobytes(), b.numpy().tobytes()) for i, a, b in dataset}

    local = Dataset.range(6).map(tensors)
    sent = dsrun.send_to_data_service(local, service.config, optimize=optimize)
    assert by_id(sent) == by_id(local)


@pytest.mark.parametrize(
    ("mode", "copies"),
    [("parallel_epochs", 2), (Policy.OFF, 2), (Policy.DYNAMIC, 1), (Policy.FILE_OR_DATA, 1)],
)
def test_processing_modes(service, mode, copies):
    sent = dsrun.send_to_data_service(Dataset.range(20).shuffle(20), service.config, 0, 1, mode)
    for _ in range(2):
        assert counted(sent) == dict.fromkeys(range(20), copies)


def test_the_shard_hint_divides_among_workers(service):
    hint = tf.data.experimental.SHARD_HINT
    sent = dsrun.send_to_data_service(
        Dataset.range(20).shard(hint, hint), service.config, processing_mode=Policy.HINT
    )
    assert sorted(listed(sent)) == list(range(20))


def test_two_iterators_of_one_dataset_are_two_whole_epochs(service):
    sent = dsrun.send_to_data_service(Dataset.range(30), service.config)
    pairs = listed(Dataset.zip(sent, sent))
    assert [sorted(side) for side in zip(*pairs)] == [list(range(30))] * 2


def test_the_result_works_in_functions_and_under_more_operations(service):
    sent = dsrun.send_to_data_service(Dataset.range(10), service.config)

    @tf.function
    def total(dataset):
        result = tf.constant(0, tf.int64)
        for value in dataset:
            result += value
        return result

    assert total(sent) == 45
    assert tf.function(lambda iterator: next(iterator))(iter(sent)) in range(10)
    assert counted(sent.repeat(3).prefetch(2)) == dict.fromkeys(range(10), 3)
    assert sorted(sent.as_numpy_iterator()) == list(range(10))


def test_an_abandoned_epoch_leaves_no_thread_or_socket(service):
    sent = dsrun.send_to_data_service(Dataset.range(10).repeat(), service.config)

    def abandon(times):
        for _ in range(times):
            assert len(listed(sent.take(3))) == 3
            next(iter(sent))
        gc.collect()

    abandon(1)
    before = len(psutil.Process().net_connections())
    abandon(5)
    wait_until(lambda: len(psutil.Process().net_connections()) <= before)


def test_only_a_users_own_stages_get_the_tuner_that_can_stall_an_epochs_end(service):
    def is_tuned(dataset):
        return iter(dataset)._dataset.options().autotune.enabled is not False

    sent = dsrun.send_to_data_service(Dataset.range(3), service.config)
    drawn = Dataset.range(3).map(lambda _: tf.random.uniform([])).cache()
    assert not is_tuned(sent)
    assert is_tuned(sent.prefetch(tf.data.AUTOTUNE))
    assert is_tuned(dsrun.send_to_data_service(drawn, service.config))


@pytest.mark.parametrize("ordered", [True, False])
def test_the_pipelines_own_error_reaches_the_trainer(service, caplog, ordered):
    local = Dataset.from_tensor_slices(["1", "2", "three"]).map(tf.strings.to_number)
    sent = dsrun.send_to_data_service(local, service.config, ordered=ordered)
    for dataset in sent, sent.prefetch(1):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)On .*worker \d.*three"):
            listed(dataset)
    caplog.clear()
    assert set(listed(sent.ignore_errors())) <= {1, 2}
    assert "This epoch ends early" in caplog.text
    assert listed(dsrun.send_to_data_service(Dataset.range(1), service.config)) == [0]


@pytest.mark.parametrize(("asserted", "message"), [(4, "gave more"), (6, "gave only 5")])
def test_a_wrong_assert_cardinality_is_an_error(service, asserted, message):
    local = Dataset.range(5).apply(tf.data.experimental.assert_cardinality(asserted))
    with pytest.raises(dsrun.PipelineError, match=message):
        listed(dsrun.send_to_data_service(local, service.config, ordered=False))
    for dataset in local, local.map(lambda number: tf.py_function(abs, [number], tf.int64)):
        with pytest.raises(dsrun.PipelineError, match=f"to contain {asserted} elements") as raised:
            listed(dsrun.send_to_data_service(dataset, service.config))
        assert isinstance(raised.value, tf.errors.FailedPreconditionError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"processing_mode": "fast"}, "processing_mode must be"),
        ({"compression": "gzip"}, "compression must be"),
        ({"job_name": ""}, "job_name must be"),
        ({"rank": 2, "size": 2}, "rank=2 is outside a run of size=2"),
        ({"rank": -1, "size": 2}, "rank=-1 is outside"),
        ({"rank": "0"}, "rank must be a whole number"),
        ({"rank": 1, "reuse_dataset": True}, "Pass size"),
    ],
)
def test_wrong_arguments(service, arguments, message):
    with pytest.raises(dsrun.ConfigError, match=message):
        dsrun.send_to_data_service(Dataset.range(3), service.config, **arguments)


@pytest.mark.frameworks
def test_a_program_written_for_horovods_helper(service):
    """It also exits cleanly while a prefetch thread is reading an endless stream."""
    program = """
import sys
import tensorflow as tf
from dsrun.compute_service import TfDataServiceConfig, tf_data_service

config = TfDataServiceConfig.read(sys.argv[1], wait_for_file_creation=True)
print(sorted(int(x) for x in tf.data.Dataset.range(5).send_to_data_service(config, 0, 1)))
with tf_data_service(config, 0) as address:
    stock = tf.data.experimental.service.distribute("distributed_epoch", address)
    print(sorted(int(x) for x in tf.data.Dataset.range(5).apply(stock)))
endless = iter(tf.data.Dataset.range(5).repeat().send_to_data_service(config, 0).prefetch(10**6))
next(endless)
"""
    done = subprocess.run(
        [sys.executable, "-c", program, service.path], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout) == (0, "[0, 1, 2, 3, 4]\n" * 2), done.stderr
    assert "Traceback" not in done.stderr


def test_an_endless_stream_gives_each_element_equally_often(service):
    sent = dsrun.send_to_data_service(Dataset.range(7).repeat().batch(7), service.config)
    assert sent.cardinality() == tf.data.INFINITE_CARDINALITY
    seen = collections.Counter(value for batch in listed(sent.take(50)) for value in batch)
    assert seen == dict.fromkeys(range(7), 50)
