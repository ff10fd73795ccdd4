"""dsrun.from_shards on a service in good health. Resuming reads a shard again, as a fault does."""

import functools
import itertools
import json
import os
import random
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.client.loaders.datasets import wait_for_file
from tests.support import wait_until

Dataset = tf.data.Dataset
SAMPLE = Path(__file__).parents[2] / "released/samples/from-shards-v1.json"


@pytest.fixture
def from_shards(service):
    return functools.partial(dsrun.from_shards, compute_config=service.config)


def numbered(shard):
    """Shards differ in length, and some are empty."""
    return Dataset.range(100 * shard, 100 * shard + shard % 7 * 3)


def all_of(count):
    return [100 * shard + n for shard in range(count) for n in range(shard % 7 * 3)]


def ints(elements, count=None):
    return [int(element) for element in itertools.islice(elements, count)]


def test_each_record_of_the_files_reaches_one_rank_in_each_epoch(from_shards, tmp_path):
    lines = [[f"{shard} {line}".encode() for line in range(shard * 2)] for shard in range(20)]
    paths = [tmp_path / f"part {shard}.txt" for shard in range(20)]
    for path, own in zip(paths, lines):
        path.write_bytes(b"".join(line + b"\n" for line in own))
    read = tf.data.TextLineDataset
    ranks = [from_shards(paths, read, rank=rank, size=2, shuffle=True) for rank in range(2)]
    epochs = [[[line.numpy() for line in rank] for rank in ranks] for _ in range(2)]
    for first, second in epochs:
        assert sorted(first + second) == sorted(itertools.chain(*lines))
    assert set(epochs[0][0]) != set(epochs[1][0])


def test_a_resumed_epoch_is_the_same_from_any_record(from_shards):
    shards = from_shards(range(24), numbered, shuffle=True, seed=2)
    states, whole = [], []
    for record in shards:
        whole.append(int(record))
        states.append(json.dumps(shards.state_dict()))
    assert sorted(whole) == all_of(24)
    assert shards.state_dict()["epoch"] == 1
    for taken in 1, 60, len(whole) - 1, len(whole):
        shards.load_state_dict(json.loads(states[taken - 1]))
        assert ints(shards) == whole[taken:]


def test_other_ranks_resume_from_the_states_of_all(from_shards):
    seen, states = [], None
    for size, count in (2, 15), (3, 10), (1, None):
        ranks = [from_shards(range(40), numbered, rank=rank, size=size) for rank in range(size)]
        for rank in ranks:
            if states:
                with pytest.raises(dsrun.ConfigError, match="a list of the states of all"):
                    rank.load_state_dict(states[0])
                rank.load_state_dict(states)
            seen += ints(rank, count)
        states = [rank.state_dict() for rank in ranks]
    assert sorted(seen) == all_of(40)


def test_the_first_version_of_the_state_is_read(from_shards):
    shards, state = from_shards([1, 2], numbered), json.loads(SAMPLE.read_text())
    shards.load_state_dict(state)
    assert shards.state_dict() == state
    assert ints(shards) == [201, 102, 202, 203, 204, 205]
    for other in [2, 1], [1, 2, 3]:
        with pytest.raises(dsrun.ConfigError, match="This state was saved with"):
            from_shards(other, numbered).load_state_dict(state)
    with pytest.raises(dsrun.ConfigError, match="seed 0, and here it is 1"):
        from_shards([1, 2], numbered, seed=1).load_state_dict(state)


def unruly(kind):
    rows = Dataset.range(40)
    if kind == "racing":

        def uneven(n):
            side = tf.where(n % 3 == 0, 300, 1)
            return n + tf.cast(
                tf.reduce_sum(tf.zeros([side, side]) @ tf.ones([side, side])), n.dtype
            )

        mixed = rows.interleave(Dataset.from_tensors, num_parallel_calls=4, deterministic=False)
        return mixed.map(uneven, 8, deterministic=False).shuffle(5)
    if kind == "random filter":
        drawn = rows.map(lambda n: (n, tf.random.uniform([])), 4)
        return drawn.filter(lambda _, draw: draw < 0.7).map(lambda n, _: n)
    if kind == "generator":
        spec = tf.TensorSpec([], tf.int64)
        return Dataset.from_generator(
            lambda: (random.randrange(999) for _ in range(40)), output_signature=spec
        )
    return Dataset.from_tensor_slices(np.random.permutation(40))


def test_an_unruly_shard_is_made_repeatable_and_changes_with_the_epoch(from_shards):
    shards = from_shards(["racing", "random filter", "generator", "numpy"], unruly)
    iterator = iter(shards)
    first, state = ints(iterator, 70), shards.state_dict()
    rest = ints(iterator)
    shards.load_state_dict(state)
    assert ints(shards) == rest
    following = ints(shards, 40)
    assert all(following[n::4] != first[n:40:4] for n in range(4))


def test_shards_that_share_a_worker_draw_their_own_numbers(from_shards):
    shards = from_shards(range(6), lambda _: unruly("generator").prefetch(8))
    first = ints(shards)
    shards.set_epoch(0)
    assert ints(shards) == first


def test_shards_may_be_of_the_users_own_class(from_shards):
    def read(shard):
        return Dataset.range(*shard.bounds)

    class Span:
        def __init__(self, *bounds):
            self.bounds = bounds

    assert ints(from_shards([Span(0, 2), Span(5, 6)], read)) == [0, 5, 1]


def test_a_seeded_split_stays_as_it_is_locally(from_shards):
    def split(_):
        return Dataset.range(30).shuffle(30, seed=5, reshuffle_each_iteration=False).take(10)

    shards = from_shards([0], split, seed=9)
    tf.random.set_seed(None)
    assert ints(shards) == ints(shards) == ints(split(0))


def with_noise(rows):
    return rows.map(lambda n: (n, tf.numpy_function(lambda: os.urandom(4), [], tf.string)))


@pytest.mark.parametrize("finish", [lambda rows: rows, with_noise])
def test_an_order_that_cannot_be_repeated_is_an_error(from_shards, finish):
    def read(_):
        order = np.random.default_rng(time.time_ns()).permutation(100)
        return finish(Dataset.from_tensor_slices(order))

    shards = from_shards(["a"], read)
    assert len(list(itertools.islice(shards, 10))) == 10
    shards.load_state_dict(shards.state_dict())
    with pytest.raises(dsrun.PipelineError, match=r"shard 'a'.* no repeatable order"):
        list(shards)


def test_values_may_vary_where_the_order_does_not(from_shards):
    shards = from_shards([2], lambda shard: with_noise(numbered(shard)))
    next(iter(shards))
    shards.load_state_dict(shards.state_dict())
    assert [int(number) for number, _ in shards] == [201, 202, 203, 204, 205]


def test_a_resume_runs_no_map_for_what_was_consumed(from_shards, tmp_path):
    def noting(text):
        with (tmp_path / "calls").open("ab") as calls:
            calls.write(text + b"\n")
        return np.int64(int(text))

    def read(name):
        lines = tf.data.TextLineDataset(name).filter(lambda text: text != "7")
        return lines.map(lambda text: tf.numpy_function(noting, [text], tf.int64)).shuffle(9)

    (shard := tmp_path / "shard").write_text("".join(f"{n}\n" for n in range(200)))
    shards = from_shards([str(shard)], read)
    iterator = iter(shards)
    _, state, rest = ints(iterator, 150), shards.state_dict(), ints(iterator)
    (tmp_path / "calls").unlink()
    shards.load_state_dict(state)
    assert ints(shards) == rest == list(map(int, (tmp_path / "calls").read_text().split()))

    shard.write_text("".join(f"{n}\n" for n in range(1, 200)))
    shards.load_state_dict(state)
    with pytest.raises(dsrun.PipelineError, match="its files have changed"):
        list(shards)


def in_python(function):
    return lambda number: tf.numpy_function(function, [number], tf.int64)


def augment(number):
    image = tf.image.random_crop(tf.reshape(tf.range(36.0), [6, 6, 1]), [3, 3, 1])
    image = tf.image.random_brightness(tf.image.random_flip_left_right(image), 9)
    image += tf.random.normal([3, 3, 1]) + tf.random.truncated_normal([], seed=-1)
    return number * 10**9 + tf.cast(tf.reduce_sum(image * image) * 100, tf.int64)


@pytest.mark.parametrize(
    ("finish", "seeks"),
    [
        (lambda rows: rows.map(augment).prefetch(1).map(lambda n: n + augment(0 * n), 2), True),
        (lambda rows: rows.map(augment).shuffle(5), False),
        (lambda rows: rows.map(lambda n: tf.random.uniform([n + 1], 0, 999, tf.int64)[-1]), False),
        (lambda rows: rows.map(in_python(lambda n: n * 1000 + np.random.randint(1000))), False),
    ],
)
def test_a_resume_draws_what_would_have_been_drawn(from_shards, tmp_path, finish, seeks):
    def noting(number):
        (tmp_path / str(number)).touch()
        return number

    shards = from_shards([0], lambda _: finish(Dataset.range(40).map(in_python(noting))))
    iterator = iter(shards)
    _, state, rest = ints(iterator, 30), shards.state_dict(), ints(iterator)
    (tmp_path / "3").unlink()
    shards.load_state_dict(state)
    assert (ints(shards), (tmp_path / "3").exists()) == (rest, not seeks)


def structured(shard):
    return Dataset.range(1, 3).map(
        lambda n: {
            "text": (tf.constant(b"a\0"), tf.fill([n], b"\0")),
            "large": tf.fill([100, 100], tf.cast(n + shard, tf.float32)),
            "bfloat16": tf.cast([n], tf.bfloat16),
            "ragged": tf.ragged.range([n, 2]),
            "sparse": tf.sparse.from_dense([n, 0]),
            "none": None,
        }
    )


def test_structures_arrive_whole_both_ways(from_shards):
    def shown(elements):
        flat = [tf.nest.flatten(element, expand_composites=True) for element in elements]
        return [
            [p if p is None else (p.dtype, np.array(p.numpy(), object).tolist()) for p in f]
            for f in flat
        ]

    shards, local = from_shards([1], structured), structured(1)
    dataset = shards.as_dataset()
    assert dataset.element_spec == local.element_spec
    assert shown(shards) == shown(dataset) == shown(local)


def test_keras_resumes_and_then_reads_whole_epochs(from_shards):
    def read(shard):
        return Dataset.range(shard * 6, shard * 6 + 6).map(lambda n: ([n], [n])).batch(2)

    shards, offsets, steps = from_shards(range(3), read), [], []
    assert len(list(shards.as_dataset().take(5))) == 5
    shards.load_state_dict(shards.state_dict())

    class Watch(tf.keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            offsets.append(sum(offset for _, offset, _ in shards.state_dict()["open"]))

        def on_epoch_end(self, epoch, logs=None):
            steps.append(len(offsets))

    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.fit(shards.as_dataset(), epochs=3, verbose=0, shuffle=False, callbacks=[Watch()])
    assert steps == [4, 13, 22]
    assert offsets[:4] == [6, 7, 8, 9]


def test_a_shard_that_is_slow_to_close_holds_up_no_other(from_shards, tmp_path):
    def records():
        try:
            yield from range(10**6)
        finally:
            (tmp_path / "closing").touch()
            while not (tmp_path / "read").exists():
                time.sleep(0.02)

    shards = from_shards(range(4), lambda _: Dataset.from_generator(records, tf.int64, []))
    try:
        abandoned = ints(shards, 100)
        shards.set_epoch(0)
        again = iter(shards)
        wait_until((tmp_path / "closing").exists)
        assert ints(again, 5000)[:100] == abandoned
    finally:
        (tmp_path / "read").touch()


def test_an_error_comes_after_the_records_before_it(from_shards):
    def read(_):
        return Dataset.range(9).map(lambda n: tf.debugging.check_numerics(1 / (n - 2), "bad"))

    iterator = iter(from_shards(["a"], read))
    assert [float(next(iterator)), float(next(iterator))] == [-0.5, -1.0]
    message = f"Record 2 of shard 'a' failed on host {socket.gethostname()}"
    for _ in range(2):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message) as caught:
            next(iterator)
    assert isinstance(caught.value, dsrun.PipelineError)
    assert "bad" in caught.value.message


@pytest.mark.parametrize(
    "read, message",
    [
        (lambda shard: shard, "must yield the records"),
        (lambda shard: Dataset.range(1).repeat(), "endless"),
        (lambda shard: Dataset.from_tensors(tf.zeros(shard)), "Shard 2 has elements of"),
    ],
)
def test_shards_that_cannot_be_read(from_shards, read, message):
    with pytest.raises((dsrun.PipelineError, tf.errors.OpError), match=message):
        list(from_shards([1, 2], read).as_dataset())


@pytest.mark.parametrize("shards", ["*.tfrecord", {"a", "b"}, [], 3])
def test_wrong_shards(from_shards, shards):
    with pytest.raises(dsrun.ConfigError, match="shards"):
        from_shards(shards, numbered)


def test_a_lambda_with_python_control_flow_is_converted_as_it_is_locally(from_shards):
    def read(_):
        return Dataset.range(4).map(lambda n: n if n > 1 else -n)

    assert ints(from_shards([0], read)) == ints(read(0)) == [0, -1, 2, 3]


def test_later_shards_are_opened_while_the_trainer_waits_for_one(from_shards, tmp_path):
    def read(shard):
        (tmp_path / str(shard)).touch()
        if shard == 16:
            wait_for_file(tmp_path / "go")
        return range(4 * shard, 4 * shard + 4)  # One full chunk, so the end comes in another.

    records = iter(from_shards(range(32), read))
    first = ints(records, 64)
    try:
        wait_until(lambda: records.poll(0.05) is None and any(tmp_path.glob("2?")))
    finally:
        (tmp_path / "go").touch()
    assert sorted(first + ints(records)) == list(range(128))
