"""Python inside tf.data gives the local data, and runs where the plan says."""

import collections
import os
import random
import socket
import sys
import threading
import time
import types
from random import getrandbits

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.frameworks.tensorflow.plan.common.plan import Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.net.authentication import NO_KEY
from tests.support.data import counted, in_parallel, listed
from tests.support.waiting import wait_until

Dataset = tf.data.Dataset
NUMBER = tf.TensorSpec([], tf.int64)
RAGGED = tf.RaggedTensorSpec([2, None], tf.int64, 1)


def in_python(function, **options):
    return lambda x: tf.reshape(tf.numpy_function(function, [x], tf.int64, **options), [])


def counting(stop):
    return Dataset.from_generator(range, output_signature=NUMBER, args=[stop])


def defined_inside(x):
    """AutoGraph converts the inner functions too."""
    offset = 3

    def shifted(value):
        return abs(value) + offset if value % 2 else value

    first = tf.numpy_function(shifted, [x], tf.int64)
    return first, tf.py_function(lambda value: tf.square(value) + int(value), [x], x.dtype)


@tf.function
def branching(x):
    return tf.cond(x > 2, lambda: in_python(np.negative, stateful=False)(x), lambda: x)


def composites():
    for n in range(1, 4):
        yield tf.ragged.range(np.array([n, 2])), tf.sparse.from_dense(np.arange(n))


def doubled_rows(x):
    return tf.py_function(lambda rows: rows * 2, [tf.ragged.range([x, 2])], RAGGED)


class Loader:
    def __init__(self):
        self.add = tf.function(lambda x: x + 5)
        self.add(np.int64(0))
        self.dataset = Dataset.range(4).map(lambda x: tf.py_function(self.load, [x], tf.int64))

    def load(self, x):
        return self.add(x)


DIVIDED = {
    "method": lambda: Loader().dataset,
    "defined inside": lambda: Dataset.range(9).map(defined_inside, 2),
    "function and cond": lambda: Dataset.range(6).map(branching).take(5).batch(2),
    "ragged argument": lambda: Dataset.range(4).map(doubled_rows),
    "filter": lambda: Dataset.range(9).filter(lambda x: in_python(lambda v: v % 3)(x) > 0),
    "zip": lambda: Dataset.zip(Dataset.range(9).map(in_python(np.square)), Dataset.range(7)),
    "generators": lambda: Dataset.range(6).interleave(counting, 2, num_parallel_calls=2).repeat(2),
    "filter, take": lambda: Dataset.range(9).filter(lambda x: in_python(np.sign)(x) > 0).take(3),
    "errors ignored": lambda: (
        Dataset.range(6).map(in_python(lambda v: 60 // int(v % 3))).ignore_errors()
    ),
}
WHOLE = {
    "generator": lambda: counting(7).repeat(2).batch(3),
    "output_types": lambda: Dataset.from_generator(
        lambda: ({"n": n, "text": "é" * n} for n in range(4)), {"n": tf.int32, "text": tf.string}
    ),
    "composites": lambda: Dataset.from_generator(
        composites, output_signature=(RAGGED, tf.SparseTensorSpec([None], tf.int64))
    ),
}


@pytest.mark.parametrize("case", [*DIVIDED, *WHOLE])
def test_the_local_data(send, caplog, case):
    local = {**DIVIDED, **WHOLE}[case]()
    assert counted(send(local)) == counted(local)
    assert "adds to" not in caplog.text
    assert ("on one worker" in caplog.text) == (case in WHOLE)


class Meeting:
    """Holds each worker's first call until the other worker has made its own."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self):
        (self.folder / str(os.getpid())).touch()
        wait_until(lambda: len(list(self.folder.iterdir())) == 2, 30)


@pytest.mark.faults
def test_a_map_is_divided_and_is_unpickled_once_for_each_worker_and_epoch(send, tmp_path):
    (tmp_path / "met").mkdir()
    meet = Meeting(tmp_path / "met")

    def note(name):
        with open(tmp_path / name, "a") as file:
            file.write(f"{os.getpid()}\n")

    class Noted:
        def __reduce__(self):
            return note, ("loads",)

    def work(value, _=Noted()):  # noqa: B008
        meet()
        note("calls")
        return value

    sent = send(Dataset.range(90).map(in_python(work)).shuffle(90).take(80))
    assert len(set(listed(sent))) == len(set(listed(sent))) == 80
    calls, loads = (
        collections.Counter((tmp_path / name).read_text().split()) for name in ("calls", "loads")
    )
    assert sum(calls.values()) == 160
    assert len(calls) == 2
    assert loads == dict.fromkeys(calls, 2)


@pytest.mark.faults
def test_no_random_number_comes_twice(send, tmp_path):
    held = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
    seeded = tf.random.Generator.from_seed(0)
    meet, randint = Meeting(tmp_path), np.random.randint

    def draw(value):
        meet()
        drawn = [
            *(source(62) for source in (random.getrandbits, getrandbits, held[0].getrandbits)),
            *(source(2**62) for source in (np.random.randint, randint, held[2].randint)),
            held[1].integers(2**62),
            seeded.uniform([], 0, 2**62, tf.int64).numpy(),
        ]
        return np.array(drawn)

    def seed(value):
        meet()
        random.seed(0)
        np.random.seed(0)
        return value

    sent = send(Dataset.range(40).map(lambda x: tf.numpy_function(draw, [x], tf.int64)))
    numbers = []
    for _ in range(2):
        for dataset in send(Dataset.range(40).map(in_python(seed))), sent:
            for path in tmp_path.iterdir():
                path.unlink()
            rows = listed(dataset)
        numbers += [number for row in rows for number in row]
    assert len(set(numbers)) == 2 * 40 * 8


def test_the_tail_runs_in_the_trainer_and_need_not_be_picklable(send):
    lock = threading.Lock()

    def here():
        with lock:
            return os.getpid()

    drawn = Dataset.range(5).map(in_python(lambda _: np.random.randint(2**62))).cache()
    sent = send(drawn.map(lambda x: (x, tf.py_function(here, [], tf.int64))))
    first = counted(sent)
    assert first == counted(sent)
    assert [pid for _, pid in first] == [os.getpid()] * 5


def test_relative_paths_start_at_each_trainers_folder(send, tmp_path, monkeypatch):
    sent = {}
    for number in 1, 2:
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        np.save("number.npy", number)
        sent[number] = send(Dataset.range(20).map(in_python(lambda _: np.load("number.npy"))))
    assert [counted(dataset) for dataset in sent.values()] == [{1: 20}, {2: 20}]


def test_an_exception_comes_with_its_traceback_and_host(send):
    def look_up(value):
        return {}[int(value)]

    with pytest.raises(tf.errors.UnknownError) as caught:
        listed(send(Dataset.range(7, 8).map(in_python(look_up))))
    assert f"on host {socket.gethostname()} raised KeyError: 7" in caught.value.message
    assert "return {}[int(value)]" in caught.value.message


def test_code_that_cannot_be_loaded_is_not_ignored(send, tmp_path, monkeypatch):
    class Broken:
        def __reduce__(self):
            return open, (str(tmp_path / "absent"),)

    def importing(value):
        import only_in_the_trainer  # noqa: F401

        return value

    monkeypatch.setitem(sys.modules, "only_in_the_trainer", types.ModuleType("only_in_the_trainer"))
    broken = Broken()
    for function, message in [
        (lambda value: broken and value, "can't load .*absent"),
        (importing, "has no module 'only_in_the_trainer'"),
    ]:
        with pytest.raises(tf.errors.OpError, match=f"Host {socket.gethostname()} {message}"):
            listed(send(Dataset.range(3).map(in_python(function)).ignore_errors()))


def test_what_cannot_be_sent_is_refused_at_once(service, send):
    begun = (number for number in range(3))
    with pytest.raises(dsrun.PipelineError, match=r"Python code .*generator named 'begun'"):
        send(Dataset.range(3).map(in_python(lambda v: v + next(begun))), ordered=False)
    with pytest.raises(dsrun.PipelineError, match="already reads from a dsrun service"):
        send(send(Dataset.range(3)))
    with pytest.raises(dsrun.PipelineError, match=r"dsrun\.dds can't send"):
        dsrun.dds.register_dataset(counting(3), service.config.dispatcher_addresses[0])
    with pytest.raises(dsrun.ConfigError, match="DSRUN_KEY"):
        make_plan(counting(3), Setting(2, key=NO_KEY))


def test_a_dataset_that_the_code_reads_keeps_it_in_the_trainer_or_is_named(send):
    inner = Dataset.range(3)
    assert listed(send(Dataset.from_generator(lambda: inner.take(2), tf.int64))) == [0, 1]
    with pytest.raises(tf.errors.UnknownError, match="Dataset that was made in the trainer"):
        listed(send(Dataset.from_generator(lambda: inner.take(2), tf.int64), ordered=False))


def test_a_counter_draws_a_warning():
    class Epochs:
        number = 0

        def rows(self):
            self.number += 1
            yield self.number

    plan = make_plan(Dataset.from_generator(Epochs().rows, tf.int64), Setting(2))
    assert "adds to number in rows" in plan.warnings[-1]


def test_ranks_meet_and_their_generators_never_mix(send):
    def between(start, stop):
        return Dataset.from_generator(lambda: range(start, stop), output_signature=NUMBER)

    def shared(rank, start):
        return send(between(start, start + 9), rank=rank, size=2, reuse_dataset=True)

    train, validation = shared(0, 0), shared(0, 100)
    other_validation, other_train = shared(1, 100), shared(1, 0)
    for start, ranks in (0, [train, other_train]), (100, [validation, other_validation]):
        first, second = in_parallel(listed, ranks)
        assert sorted(first + second) == list(range(start, start + 9))


def test_a_generator_may_wait_until_its_last_element_has_arrived(send, tmp_path):
    def replies():
        for number in range(40):
            yield number
            while number > 20 and not (tmp_path / str(number)).exists():
                time.sleep(0.002)

    for number, reply in enumerate(send(Dataset.from_generator(replies, tf.int64))):
        assert reply == number
        (tmp_path / str(number)).touch()
    assert number == 39


def test_explain_says_what_happens():
    text = dsrun.explain(counting(3).map(in_python(np.square)))
    assert text.splitlines()[1:3] == [
        "from_generator  one worker    a source in Python, which can't be divided",
        "map             divided       turns each element into one element; calls Python",
    ]
    assert "as they are when each epoch begins" in text.replace("\n", " ")
