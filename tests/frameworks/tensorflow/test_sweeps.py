"""The cross-trainer cache: job_name with trainer_id."""

import itertools
import json
import subprocess
import sys

import pytest
import tensorflow as tf

import dsrun
from tests.support import running_service
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
COUNTING = Dataset.range(10**12).repeat()


@pytest.fixture
def job(request):
    return request.node.name


def trainer(service, dataset, job, trainer_id, **options):
    return dsrun.send_to_data_service(
        dataset, service.config, job_name=job, trainer_id=trainer_id, **options
    )


def first(count, iterable):
    return listed(itertools.islice(iterable, count))


@pytest.mark.parametrize("mode", ["distributed_epoch", "parallel_epochs"])
@pytest.mark.parametrize("compression", ["auto", "snappy"])
def test_different_ids_see_the_same_random_elements(service, job, mode, compression):
    local = Dataset.range(50).shuffle(50).repeat().map(lambda x: (x, tf.random.uniform([])))
    options = {"processing_mode": mode, "compression": compression}
    a, b = (first(120, trainer(service, local, job, name, **options)) for name in "ab")
    assert a == b
    assert len(set(a)) == 120


def test_a_few_large_sorted_files_are_mixed_in_each_batch(service, job, tmp_path):
    for label in range(4):
        (tmp_path / str(label)).write_bytes(bytes([label]) * (17 << 20))
    records = Dataset.list_files(str(tmp_path / "*")).interleave(
        lambda name: tf.data.FixedLengthRecordDataset(name, 1 << 14), 4
    )
    labels = records.shuffle(100).repeat().map(lambda x: tf.io.decode_raw(x, tf.uint8)[0])
    batches = first(20, trainer(service, labels.batch(100), job, "a"))
    assert [set(batch) for batch in batches] == [{0, 1, 2, 3}] * 20


def test_large_tensors_are_the_same_for_all(service, job):
    local = COUNTING.map(lambda _: tf.random.uniform([50_000]))
    a, b = ([x.numpy().tobytes() for x in trainer(service, local, job, n).take(9)] for n in "ab")
    assert a == b
    assert len(set(a)) == 9


def test_the_same_id_goes_on_and_another_job_starts_afresh(service, job):
    before, after = (first(40, trainer(service, COUNTING, job, "a")) for _ in range(2))
    assert not set(before) & set(after)
    assert 0 in before
    assert 0 in first(40, trainer(service, COUNTING, f"{job}-2", "a"))


def test_a_pipeline_that_runs_on_one_worker(service, job, caplog):
    local = COUNTING.filter(lambda _: tf.random.uniform([]) < 0.5).skip(1)
    a, b = (first(30, trainer(service, local, job, name)) for name in "ab")
    assert "one worker" in caplog.text
    assert a == b == sorted(set(a))


PROGRAM = """
import sys, tensorflow as tf, dsrun
tf.data.Dataset.range(3).map(lambda x: x)  # Functions get other names than in the test's process.
local = tf.data.Dataset.range(99).shuffle(99).repeat().map(lambda x: 2 * x)
sent = dsrun.send_to_data_service(local, sys.argv[1], job_name=sys.argv[2], trainer_id="other")
print([int(x) for x in sent.take(30)])
"""


@pytest.mark.frameworks
def test_separate_programs_share_a_stream(service, job):
    argv = [sys.executable, "-c", PROGRAM, service.path, job]
    theirs = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
    local = Dataset.range(99).shuffle(99).repeat().map(lambda x: 2 * x)
    assert first(30, trainer(service, local, job, "this")) == theirs


def test_twenty_trainers_at_once(service, job):
    sent = [trainer(service, COUNTING, job, f"trial {number}") for number in range(20)]
    seen = in_parallel(lambda dataset: first(30, dataset), sent)
    assert seen == [seen[0]] * 20
    assert len(set(seen[0])) == 30


def test_with_a_small_cache_a_slow_trainer_skips_ahead_and_blocks_nobody(tmp_path):
    with running_service(tmp_path, 1, "--cache-size", "2M") as service:
        for job, width in ("small", 4_000), ("large", 20_000):
            local = COUNTING.map(lambda x, width=width: tf.fill([width], x))
            slow, fast = (iter(trainer(service, local, job, name)) for name in ("slow", "fast"))
            assert next(slow)[0] == 0
            seen = [int(x[0]) for x in itertools.islice(fast, 200)]
            assert seen == list(range(seen[0], seen[0] + 200))
            late = [int(x[-1]) for x in itertools.islice(slow, 50)]
            assert late == sorted(set(late))
            assert late[-1] > 150


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Dataset.range(9), {}, "needs an infinite dataset"),
        (Dataset.range(9).filter(lambda x: x > 3), {}, "needs an infinite dataset"),
        (COUNTING, {"job_name": None}, "trainer_id needs a job_name"),
        (COUNTING, {"trainer_id": ""}, "trainer_id must be a string that is not empty"),
        (COUNTING, {"round_robin": True}, "can't be combined with round_robin"),
        (COUNTING, {"compression": "snappy"}, "runs without compression"),
        (COUNTING, {"trainer_id": None, "ordered": False}, "already read with trainer_id"),
        (COUNTING.skip(1), {}, "runs another pipeline"),
    ],
)
def test_mistakes_are_refused_at_once(service, job, dataset, options, message):
    trainer(service, COUNTING, job, "first")
    with pytest.raises(dsrun.DsrunError, match=message):
        dsrun.send_to_data_service(
            dataset, service.config, **{"job_name": job, "trainer_id": "second", **options}
        )


def test_a_job_without_the_cache_takes_no_trainer_id(service, job):
    plain = dsrun.send_to_data_service(COUNTING, service.config, job_name=job, ordered=False)
    with pytest.raises(dsrun.ConfigError, match="already read without trainer_id"):
        trainer(service, COUNTING, job, "a")
    assert len(first(3, plain)) == 3


def test_a_look_costs_no_element_and_a_second_iteration_is_refused(service, job):
    sent = trainer(service, COUNTING, job, "a")
    look, whole = first(2, sent), first(40, sent)
    assert look == whole[:2]
    assert whole == first(40, trainer(service, COUNTING, job, "b"))
    with pytest.raises(dsrun.ConfigError, match="iterated only once"):
        first(1, sent)


def test_a_loop_of_short_iterations_is_refused(service, job):
    sent = trainer(service, COUNTING, job, "a")
    with pytest.raises(dsrun.ConfigError, match="iterated only once"):
        [first(2, sent) for _ in range(9)]


def test_a_dataset_that_turns_out_to_be_finite(service, job):
    for name in "ab":
        with pytest.raises(dsrun.PipelineError, match="this one has ended"):
            listed(trainer(service, COUNTING.take_while(lambda x: x < 5), job, name))
