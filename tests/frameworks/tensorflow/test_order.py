"""Ordered streams: which ones are, and that they give the local elements in the local order."""

import gzip
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.support.data import in_parallel, listed
from tests.support.waiting import is_running, wait_until

Dataset = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE


@pytest.fixture
def seed():
    yield tf.random.set_seed
    tf.random.set_seed(None)


def deterministic(dataset, is_deterministic):
    options = tf.data.Options()
    options.deterministic = is_deterministic
    return dataset.with_options(options)


def rows(count=60):
    return Dataset.range(count).map(tf.abs)


def uneven(x):
    """Some elements take far longer than others, so workers finish out of turn."""
    wait = tf.numpy_function(lambda n: time.sleep(0.03 * (n % 17 == 0)) or n, [x], tf.int64)
    return tf.ensure_shape(wait, [])


@pytest.mark.parametrize(
    ("dataset", "ordered", "verdict"),
    [
        (rows().batch(4), None, "is ordered, because that is the default"),
        (rows().shuffle(9, reshuffle_each_iteration=False), None, "is ordered"),
        (rows().shuffle(9).cache(), None, "is ordered"),
        (rows().repeat().take(9), None, "is ordered"),
        (rows().shuffle(9), None, "is ordered"),
        (rows().repeat(), None, "is ordered"),
        (deterministic(rows().repeat(), False), None, "is ordered"),
        (deterministic(rows().filter(lambda x: x > 3).batch(4), False), None, "is ordered"),
        (
            deterministic(rows().filter(lambda x: x * x > abs(x)).shuffle(9), False),
            None,
            "is ordered",
        ),
        (rows().map(tf.abs, 2, deterministic=False), None, "not ordered, because its map has"),
        (deterministic(rows(), False), None, "not ordered, because its options say"),
        (deterministic(rows().shuffle(9).repeat(), True), None, "is ordered, because its options"),
        (rows().shuffle(9), True, "is ordered, because the call says"),
        (deterministic(rows(), True), False, "not ordered, because the call says"),
        (rows().shuffle(9).unique(), False, "is ordered, because unique needs its whole input"),
    ],
)
def test_explain_says_whether_a_stream_is_ordered_and_why(dataset, ordered, verdict):
    text = " ".join(dsrun.explain(dataset, ordered=ordered).split())
    assert verdict in text
    assert ("The cost: a late worker" in text) == verdict.startswith("is")


def test_features_and_labels_that_are_sent_apart_line_up(send):
    features, labels = Dataset.range(200).map(uneven).batch(8), rows(200).batch(8)
    both = Dataset.zip(send(features), send(labels))
    assert len(both) == 25
    assert listed(both) == listed(both) == [(batch, batch) for batch in listed(labels)]


@pytest.mark.parametrize("cycle_length", [1, 3])
@pytest.mark.parametrize(("compression", "place"), [("GZIP", "divided"), ("", "trainer")])
def test_files_are_interleaved_as_locally(send, tmp_path, cycle_length, compression, place):
    numbers = itertools.count()
    for index in range(20):
        lines = itertools.islice(numbers, index % 4 * 700)
        text = "".join(f"{line}\n" for line in lines).encode()
        (tmp_path / f"{index}.txt").write_bytes(gzip.compress(text) if compression else text)
    files = Dataset.list_files(str(tmp_path / "*.txt"), seed=4)
    local = files.interleave(lambda f: tf.data.TextLineDataset(f, compression), cycle_length, 2)
    sent = send(local := local.batch(500))
    assert f"interleave          {place}" in dsrun.explain(local, ordered=True)
    assert [listed(sent) for _ in range(2)] == [listed(local) for _ in range(2)]


def test_files_that_are_dropped_half_read_free_their_runners_at_once(send, tmp_path, no_collector):
    def maker(line):
        return tf.io.read_file(line), tf.zeros(1 << 14)

    for index in range(4):
        (tmp_path / f"{index}.txt").write_text("/proc/self/stat\n" * 50_000)
    files = Dataset.list_files(str(tmp_path / "*.txt"), shuffle=False)
    local = files.interleave(lambda name: tf.data.TextLineDataset(name).map(maker), 4)
    first = itertools.islice(send(local, ordered=True), 200)
    pids = {int(stat.numpy().split()[0]) for stat, _ in first}
    assert os.getpid() not in pids
    del first
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_shape_that_tensorflow_declares_wrongly_does_no_harm(send):
    mixed = Dataset.sample_from_datasets([rows(9), rows(8)], seed=1).batch(3)
    local = mixed.concatenate(mixed).skip(1).map(tf.reduce_sum)
    assert listed(send(local)) == listed(local)


def test_a_late_element_holds_the_others_back(send, tmp_path):
    def make(number):
        (tmp_path / f"made-{number}").touch()
        if number == 5:
            wait_until((tmp_path / "go").exists)
        time.sleep(0.02)
        return number

    def made():
        return len(list(tmp_path.glob("made-*")))

    def has_stopped():
        before = made()
        return not threading.Event().wait(0.7) and made() == before > 5

    local = Dataset.range(100_000).map(lambda x: tf.numpy_function(make, [x], tf.int64))
    elements, got = iter(send(local)), []
    reader = threading.Thread(target=lambda: got.extend(itertools.islice(elements, 100)))
    reader.start()
    wait_until(has_stopped)
    assert made() < 100
    assert len(got) <= 5
    (tmp_path / "go").touch()
    reader.join()
    assert listed(got) == list(range(100))


def test_an_error_comes_after_the_elements_before_it(send):
    local = rows(400).map(lambda x: tf.gather(tf.range(300, dtype=tf.int64), x))
    got = []
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"worker \d.*300 is not in"):
        got.extend(send(local))
    assert listed(got) == list(range(300))


@pytest.mark.parametrize("calls", [None, AUTOTUNE])
@pytest.mark.parametrize("between", [lambda d: d, lambda d: d.prefetch(1)], ids=["fused", "apart"])
def test_an_ignored_error_costs_a_batch_what_it_does_locally(send, calls, between):
    failing = rows().map(lambda x: x + 0 * (1 // (x % 13)), calls)
    local = between(failing).batch(4).ignore_errors()
    assert listed(send(local)) == listed(local)


def in_python(function):
    return lambda: tf.numpy_function(lambda: np.float64(function()), [], tf.float64)


DRAWS = {
    "uniform": lambda: tf.random.uniform([2]),
    "int": lambda: tf.random.uniform([], 0, 2**40, tf.int64),
    "normal": lambda: tf.random.normal([2]) + tf.random.truncated_normal([2]),
    "categorical": lambda: tf.random.categorical([[0.0] * 50], 9),
    "gamma": lambda: tf.random.gamma([2], [1.0, 2.0]),
    "poisson": lambda: tf.random.poisson([4], [100.0, 900.0]),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "crop": lambda: tf.image.sample_distorted_bounding_box([999, 999, 3], [[[0, 0, 1, 1]]])[0],
    "loop": lambda: tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros(3)),
}


@pytest.mark.parametrize("inside", ["map", "interleave"])
def test_seeded_draws_repeat_from_run_to_run(send, seed, inside):
    def run(number):
        def draw(x):
            return {name: one() for name, one in DRAWS.items()}

        seed(number)
        if inside == "map":
            local = Dataset.range(24).map(draw, AUTOTUNE)
        else:
            local = Dataset.range(4).interleave(lambda _: Dataset.range(6).map(draw, 2), 2)
        sent = send(local)
        return listed(sent) + listed(sent)

    first = run(1)
    assert run(1) == first
    for column in zip(*first, *run(2)):
        assert len(set(column)) > 90  # Of 96: other numbers for each element, epoch and seed.


def test_explaining_a_pipeline_does_not_change_its_draws(send, seed):
    def run(before):
        seed(1)
        generator = tf.random.Generator.from_seed(1)
        local = Dataset.range(4).map(lambda _: generator.normal([]))
        before(local)
        return listed(send(local))

    assert run(dsrun.explain) == run(id)


def test_seeded_generators_repeat_too(send, seed):
    def run(number):
        seed(number), random.seed(number), np.random.seed(number)
        own, tensors = np.random.default_rng(number), tf.random.Generator.from_seed(number)
        draws = [*map(in_python, [random.random, lambda: np.random.rand(), lambda: own.random()])]
        local = Dataset.range(20).map(lambda _: (tensors.normal([]), *(one() for one in draws)))
        sent = send(local)
        return listed(sent) + listed(sent)

    first = run(1)
    assert run(1) == first
    assert {len(set(column)) for column in zip(*first, *run(2))} == {80}


def test_draws_without_a_seed_differ_from_run_to_run(send):
    local = Dataset.range(20).map(lambda _: tf.random.uniform([], dtype=tf.float64))
    assert len({*listed(send(local)), *listed(send(local))}) == 40


def sharing(send, build, size, **options):
    options |= {"size": size, "reuse_dataset": True, "ordered": True}
    return [send(build(), rank=rank, **options) for rank in range(size)]


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        lambda: rows(50).shuffle(50, seed=1).batch(3),
        lambda: rows(50).filter(lambda x: x % 3 > 0).batch(2),
        lambda: rows(17).map(lambda x: x + tf.random.uniform([], 0, 1, tf.int64)).cache().take(17),
    ],
    ids=["known length", "filtered", "cached"],
)
def test_ranks_that_share_it_get_its_elements_in_turn(send, caplog, build, lockstep):
    local, sent = build(), sharing(send, build, 3, round_robin=lockstep)
    for _ in range(2):
        whole = listed(local)[: 15 if lockstep else 17]
        assert in_parallel(listed, sent) == [whole[rank::3] for rank in range(3)]
    if local.cardinality() > 0:
        assert list(map(len, sent)) == ([5, 5, 5] if lockstep else [6, 6, 5])
    assert ("2 element(s) left over" in caplog.text) == lockstep


def test_ranks_agree_on_shuffles_and_filters_that_have_no_seed(send, caplog):
    def build():
        return Dataset.range(200).shuffle(200).filter(lambda _: tf.random.uniform([]) < 0.9)

    first, second = in_parallel(listed, sharing(send, build, 2))
    assert len(first) - len(second) in (0, 1)
    assert len(set(first + second)) == len(first + second) > 150
    assert "filter once for each rank" in caplog.text


@pytest.fixture
def launch_of_four(monkeypatch, request):
    variables = {"RANK": "0", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": request.node.name}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def test_a_seeded_pipeline_is_ordered_where_others_may_give_the_same_rank(send, launch_of_four):
    def build():
        return Dataset.range(99).shard(2, 1).shuffle(50, seed=2).map(uneven)

    assert listed(send(build(), rank=1, size=2)) == listed(build())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ordered": "yes"}, "ordered must be True, False or None"),
        ({"ordered": True, "processing_mode": "parallel_epochs"}, 'with "parallel_epochs"'),
        ({"ordered": True, "job_name": "j", "trainer_id": "t"}, "with trainer_id"),
    ],
)
def test_an_order_that_cannot_be_kept_is_refused(send, options, message):
    with pytest.raises(dsrun.ConfigError, match=message):
        send(rows().repeat(), **options)


def test_determinism_that_cannot_be_kept_draws_a_warning(send, caplog):
    send(deterministic(rows(), True), processing_mode="parallel_epochs")
    assert "no order is kept, although its options say deterministic=True" in caplog.text
