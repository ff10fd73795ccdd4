"""Each epoch sees the trainer as it is, and code that keeps state goes on as it does locally."""

import collections
import itertools
import os
import pathlib
import socket
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from dsrun.frameworks.tensorflow.plan.common import plan
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
NUMBER = tf.TensorSpec([], tf.int64)


def in_python(function, **options):
    return lambda x: tf.reshape(tf.numpy_function(function, [x], tf.int64, **options), [])


def with_maker(x):
    return x, in_python(lambda _: os.getpid())(x)


def generated(generator):
    return Dataset.from_generator(generator, output_signature=NUMBER)


def variable(step):
    level = tf.Variable(np.int64(0))
    return Dataset.range(30).map(lambda x: step(x + level)), level.assign


def table():
    levels = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    rows = Dataset.range(30).map(lambda x: tf.abs(x + levels.lookup(x % 2)))
    return rows, lambda n: levels.insert(np.int64(1), np.int64(n))


def attribute():
    options = types.SimpleNamespace(level=0)
    rows = Dataset.range(30).map(in_python(lambda x: x + options.level))
    return rows, lambda n: setattr(options, "level", n)


def array():
    values = np.arange(1 << 14)
    return generated(lambda: values[:30]), lambda n: values.__setitem__(7, n)


def variable_around_a_cache():
    rows, assign = variable(tf.abs)
    return Dataset.zip(rows.cache(), rows).map(lambda a, b: 100 * a + b), assign


CHANGED = {
    "variable in the trainer": lambda: variable(lambda x: x),
    "variable on the workers": lambda: variable(tf.abs),
    "variable around a cache": variable_around_a_cache,
    "table": table,
    "attribute": attribute,
    "array": array,
}


@pytest.mark.parametrize("make", CHANGED.values(), ids=CHANGED)
def test_each_epoch_sees_the_trainer_as_it_is(send, make):
    def epochs(through):
        dataset, change = make()
        dataset = through(dataset.batch(4))
        return [(change(100 * epoch), listed(dataset))[1] for epoch in (1, 2, 2, 3)]

    local = epochs(lambda dataset: dataset)
    assert epochs(send) == local and local[0] != local[1]


@pytest.mark.parametrize("name", ["variable on the workers", "attribute", "array"])
def test_an_endless_stream_follows_a_change(send, name):
    dataset, change = CHANGED[name]()
    elements = iter(send(dataset.repeat()))
    assert listed(itertools.islice(elements, 40)) == [*range(30), *range(10)]
    change(500)
    assert 500 in map(int, itertools.islice(elements, 200_000))


class Reader:
    def __init__(self):
        self.order, self.files, self.calls, self.last = np.arange(30), [*range(90)], 0, None

    def rotating(self):
        chunk, self.files = self.files[:30], self.files[30:] + self.files[:30]
        yield from chunk

    def reshuffling(self):
        yield from self.order
        self.order[:] = np.roll(self.order, 7)

    def counting(self, x):
        self.calls += 1
        return x + 100 * self.calls

    def remembering(self, x):
        before, self.last = self.last, np.array([x])
        return x + (0 if before is None else 100 * before[0])

    def counting_late(self, x):
        self.calls += int(x == 21)
        return x + 100 * self.calls

    def looking_up(self, x):
        return self.order[x]


def running(_):
    numbers = (n for n in itertools.count())
    return generated(lambda: itertools.islice(numbers, 30))


def written(_):
    calls = tf.Variable(np.int64(0))
    return Dataset.range(30).map(lambda x: x + 100 * calls.assign_add(1))


def seen_twice(_):
    seen = collections.Counter()
    return Dataset.range(30).map(in_python(lambda x: seen.update([x % 7]) or seen[x % 7]))


STATEFUL = {
    "cursor": lambda r: generated(r.rotating),
    "reshuffle at the end": lambda r: generated(r.reshuffling),
    "the same, repeated": lambda r: generated(r.reshuffling).repeat(3),
    "the same, with a reader": lambda r: generated(r.reshuffling).map(in_python(r.looking_up)),
    "counter": lambda r: Dataset.range(30).map(in_python(r.counting)),
    "last value": lambda r: Dataset.range(30).map(in_python(r.remembering)),
    "rare counter": lambda r: Dataset.range(30).map(in_python(r.counting_late)),
    "container": seen_twice,
    "running generator": running,
    "variable": written,
}


@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_state_goes_on_as_locally_and_the_rest_is_divided(send, make):
    def epochs(through):
        dataset = through(make(Reader()).shuffle(5, seed=1).map(with_maker).batch(4))
        return [[pair.tolist() for pair in np.hstack(list(dataset))] for _ in range(3)]

    local, served = epochs(lambda dataset: dataset), epochs(send)
    assert [values for values, _ in served] == [values for values, _ in local]
    assert not any(os.getpid() in makers for _, makers in served)


def test_the_trainer_sees_what_the_code_has_noted(send):
    seen = []
    listed(send(Dataset.range(50).map(in_python(lambda x: seen.append(int(x)) or x))))
    assert seen == list(range(50))


def test_what_is_set_up_on_first_use_or_promised_stateless_stays_on_the_workers(send):
    held, known = types.SimpleNamespace(table=None), {}

    def look_up(x):
        if held.table is None:
            held.table = np.arange(50)
        return held.table[x] * 0 + os.getpid()

    remember = in_python(lambda x: known.setdefault(int(x), os.getpid()), stateful=False)
    for step in in_python(look_up), remember:
        sent = send(Dataset.range(50).map(step))
        assert os.getpid() not in listed(sent) + listed(sent)


def test_code_that_cannot_travel_runs_in_the_trainer(send, caplog):
    with socket.socket() as held:
        assert listed(send(Dataset.range(3).map(in_python(lambda x: x + held.type)))) == [1, 2, 3]
    assert "map runs in the trainer, because dsrun can't send" in caplog.text


def test_ranks_that_share_a_stream_each_follow_its_state(send):
    def build():
        return Dataset.range(30).map(in_python(Reader().counting)).batch(3)

    local, ranks = build(), [send(build(), rank=r, size=2, reuse_dataset=True) for r in range(2)]
    for whole in listed(local), listed(local):
        assert in_parallel(listed, ranks) == [whole[::2], whole[1::2]]


def shuffled():
    return Dataset.range(40).shuffle(40, seed=3)


def filtered(dataset):
    """No map moves past it, so a repeat after it opens the workers' step for each pass."""
    return dataset.map(tf.abs).filter(lambda x: tf.abs(x) >= 0)


SEEDED = {
    "plain": lambda: shuffled().map(tf.abs),
    "repeat(1)": lambda: shuffled().repeat(1).map(tf.abs),
    "fused repeat": lambda: shuffled().repeat(2).map(tf.abs),
    "repeat after a map": lambda: shuffled().map(tf.abs).repeat(2).batch(7),
    "nested": lambda: shuffled().repeat(2).batch(7).repeat(2).map(tf.abs),
    "cut off": lambda: shuffled().map(tf.abs).repeat().take(100),
    "second input": lambda: Dataset.range(900).concatenate(shuffled()).map(tf.abs),
}


@pytest.mark.parametrize("make", SEEDED.values(), ids=SEEDED)
def test_a_seeded_order_is_the_local_one_whatever_came_before(send, make):
    def epochs(through):
        first = listed(dataset := through(local := make()))
        iter(dataset), iter(dataset)
        second, look = listed(dataset), listed(itertools.islice(dataset, 1))
        return first, second, look, listed(dataset), listed(through(local))

    assert epochs(send) == epochs(lambda dataset: dataset)


def test_a_repeats_unread_iterator_draws_through_a_step_on_the_workers(send):
    def make():
        return filtered(shuffled()).repeat(2).batch(7).repeat(2)

    sent, local = send(make()), make()
    assert [listed(sent), listed(sent)] == [listed(local), listed(local)]


def test_reading_ahead_takes_no_draw_from_the_next_pass(send):
    def make():
        return filtered(shuffled().repeat(3)).take(7).repeat(3)

    assert listed(send(make())) == listed(make())


def test_a_later_epoch_of_a_repeated_shuffle_resumes(send):
    make = SEEDED["repeat after a map"]
    local, sent, resumed = make(), send(make()), send(make())
    epochs = [listed(local) for _ in range(3)]
    assert listed(sent) + listed(itertools.islice(sent, 8)) == epochs[0] + epochs[1][:8]
    resumed.load_state_dict(sent.state_dict())
    assert [listed(resumed), listed(resumed)] == [epochs[1][8:], epochs[2]]


def test_a_cache_leaves_its_file_and_never_a_part_of_it(send, tmp_path, no_collector):
    def build(step):
        return Dataset.range(50_000).map(step).cache(str(tmp_path / "cache")).map(tf.abs).batch(99)

    sent = send(build(tf.square))
    assert len(listed(itertools.islice(sent, 1))) == 1
    whole = listed(Dataset.range(50_000).map(tf.square).batch(99))
    assert listed(sent) == listed(sent) == listed(build(tf.zeros_like)) == whole


def test_the_attributes_that_keras_adds_stay(send, tmp_path):
    for name in "ab":
        pathlib.Path(tmp_path, name).mkdir()
        pathlib.Path(tmp_path, name, "0.txt").write_text(name)
    assert send(keras.utils.text_dataset_from_directory(tmp_path)).class_names == ["a", "b"]


def test_a_repeated_constant_travels_once():
    windows = keras.utils.timeseries_dataset_from_array(np.zeros((4000, 14)), None, 10)
    (segment,) = make_plan(
        windows, plan.Setting(2, reader=plan.OrderCapableReader(), wants_labels=True)
    ).skeleton.segments
    assert {spec.shape.rank for spec in segment.inputs.specs} == {1}  # Batches of row numbers.
