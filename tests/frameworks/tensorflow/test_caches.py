"""Workers keep a pipeline's cache(), so that later passes give the same without the work."""

import collections
import functools
import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.frameworks.tensorflow.plan.common import caches
from dsrun.net.calls import Connection
from dsrun.net.messages.status import GetReport
from tests.support import running_service, wait_until
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
ROWS, FILES = 480, 24


class Work:
    """A costly step that notes each example in a file, whichever process runs it."""

    def __init__(self, path):
        self._path = path = str(path)
        open(path, "w").close()

        def note(number):
            with open(path, "a") as file:
                file.write(f"{number}\n")
            return number

        self._note = note

    def __call__(self, number):
        noted = tf.numpy_function(self._note, [number], tf.int64, stateful=False)
        return tf.ensure_shape(noted, [])

    def done(self):
        """Since the last call."""
        with open(self._path, "r+") as file:
            numbers = sorted(map(int, file))
            file.truncate(0)
        return numbers


@pytest.fixture
def work(tmp_path):
    return Work(tmp_path / "work")


@pytest.fixture
def room(monkeypatch):
    """Sets how large a cache the trainer keeps itself."""
    return lambda size: monkeypatch.setattr(caches, "_room_for_a_cache", lambda: size)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    folder, each = tmp_path_factory.mktemp("lines"), ROWS // FILES
    for index in range(FILES):
        text = "".join(f"{number}\n" for number in range(index * each, (index + 1) * each))
        (folder / f"{index:02}").write_text(text)
    files = Dataset.list_files(str(folder / "*"), shuffle=False)
    return lambda then=lambda d: d: files.interleave(lambda f: then(numbers_of(f)), 3)


def numbers_of(file):
    return tf.data.TextLineDataset(file).map(lambda text: tf.strings.to_number(text, tf.int64))


def wide(number):
    return tf.fill([2000], number)


def of_any_shape(number):
    text = tf.strings.as_string(number)
    return number, tf.range(number % 5), text, tf.ragged.range([number % 3, 1])


def rows():
    return Dataset.range(ROWS)


def examples(epoch):
    """Each one's first value."""
    firsts = (tf.nest.flatten(batch)[0].numpy() for batch in epoch)
    return [int(n) for batch in firsts for n in batch.reshape(len(batch), -1)[:, 0]]


SHUFFLED = {
    "rows": lambda w, lines: rows().map(w).cache().shuffle(ROWS).map(tf.abs).batch(7),
    "large rows": lambda w, lines: rows().map(w).map(wide).cache().shuffle(50).batch(7),
    "filter": lambda w, lines: (
        rows().map(w).filter(lambda n: n % 3 > 0).cache().shuffle(50).batch(7)
    ),
    "files": lambda w, lines: lines(lambda d: d.map(w)).cache().shuffle(50).batch(7),
    "files and a filter": lambda w, lines: (
        lines(lambda d: d.map(w)).filter(lambda n: n % 3 > 0).cache().shuffle(50).batch(7)
    ),
    "batches": lambda w, lines: rows().map(w).batch(7).cache().shuffle(9),
    "batches from files": lambda w, lines: lines(lambda d: d.map(w)).batch(7).cache().shuffle(9),
    "repeat": lambda w, lines: rows().map(w).cache().shuffle(50).repeat(2).batch(7),
    "a split": lambda w, lines: rows().map(w).cache().skip(80).shuffle(50).batch(7),
    "zipped with labels": lambda w, lines: (
        Dataset.zip(rows().map(w).cache(), rows().map(tf.negative)).shuffle(50).batch(7)
    ),
    "two zipped caches": lambda w, lines: (
        Dataset.zip(rows().map(w).cache(), rows().map(wide).cache()).shuffle(50).batch(7)
    ),
    "two sources": lambda w, lines: (
        rows().take(99).map(w).concatenate(rows().skip(99).map(w)).cache().shuffle(50).batch(7)
    ),
}


@pytest.mark.parametrize("ordered", [None, False])
@pytest.mark.parametrize("make", SHUFFLED.values(), ids=SHUFFLED)
def test_a_later_epoch_has_the_same_examples_in_a_new_order_without_the_work(
    send, work, lines, make, caplog, ordered
):
    local = list(make(tf.abs, lines))
    sent = send(make(work, lines), ordered=ordered)
    first = examples(sent)
    assert set(work.done()) >= set(first)
    later = list(sent)
    assert work.done() == []
    assert sorted(first) == sorted(examples(later)) == sorted(examples(local))
    assert sorted(map(len, later)) == sorted(map(len, local))
    assert first != examples(later) and not caplog.records


ORDERED = {
    "batch, cache": lambda w, lines: rows().map(w).batch(7).cache().prefetch(2),
    "cache, batch": lambda w, lines: rows().map(w).map(wide).cache().batch(7),
    "files": lambda w, lines: lines(lambda d: d.map(w)).map(wide).batch(7).cache(),
    "cache, map": lambda w, lines: (
        rows().map(w).map(lambda n: tf.fill([99, 99], n)).cache().map(tf.negative).batch(7)
    ),
    "seeded shuffle": lambda w, lines: (
        rows().map(w).cache().shuffle(50, seed=1).map(tf.abs).batch(7)
    ),
    "repeat": lambda w, lines: rows().map(w).cache().repeat(2).batch(7),
}


@pytest.mark.parametrize("make", ORDERED.values(), ids=ORDERED)
def test_an_ordered_stream_keeps_its_order_without_the_work(send, work, lines, make, room):
    room(0)
    local, sent = make(tf.abs, lines), send(make(work, lines), ordered=True)
    assert examples(sent) == examples(local)
    assert set(work.done()) == set(range(ROWS))
    assert examples(sent) == examples(local)
    assert work.done() == []


def test_what_is_zipped_with_a_cache_still_changes_if_it_does_locally(send):
    pairs = Dataset.zip(rows().map(tf.abs).cache(), rows().shuffle(ROWS)).shuffle(9)
    sent = send(pairs)
    assert sorted(listed(sent)) != sorted(listed(sent))


def test_elements_of_any_shape_come_back_as_they_were(send, work):
    local = rows().map(of_any_shape)
    sent = send(rows().map(work).map(of_any_shape).cache().shuffle(50))
    assert sorted(listed(sent)) == sorted(listed(sent)) == listed(local)
    assert work.done() == list(range(ROWS))


def test_sorted_rows_are_mixed_as_well_as_locally(send):
    def classes_in_a_batch(dataset):
        return np.mean([len(set(batch.numpy() // 48)) for batch in dataset])

    local = rows().map(tf.abs).cache().shuffle(ROWS).batch(120 // 2)
    sent = send(local)
    assert min(classes_in_a_batch(sent) for _ in range(3)) > classes_in_a_batch(local) - 0.5


@pytest.mark.parametrize("ordered", [None, False])
def test_an_endless_stream_gives_each_example_about_equally_often(send, work, ordered):
    sent = send(rows().map(work).cache().repeat().shuffle(50).batch(8), ordered=ordered)
    counts = collections.Counter(examples(itertools.islice(sent, 40 * ROWS // 8)))
    assert len(counts) == ROWS and max(counts.values()) - min(counts.values()) <= 12
    assert len(work.done()) <= 2 * ROWS


def test_ranks_that_share_a_stream_share_its_cache(send, work):
    options = {"size": 2, "reuse_dataset": True, "round_robin": True, "ordered": False}
    local = rows().map(work).cache().shuffle(50).batch(8)
    ranks = [send(local, rank=rank, **options) for rank in range(2)]
    for _ in range(2):
        assert sorted(itertools.chain(*in_parallel(examples, ranks))) == list(range(ROWS))
    assert work.done() == list(range(ROWS))


def test_an_abandoned_epoch_leaves_nothing_wrong_behind(send, lines):
    sent = send(lines(lambda d: d.map(tf.abs)).map(wide).cache().shuffle(9).batch(7))
    assert len(examples(itertools.islice(sent, 2))) == 14
    assert sorted(examples(sent)) == sorted(examples(sent)) == list(range(ROWS))


def test_an_epoch_from_the_cache_can_be_resumed(send, lines):
    def pipeline():
        return send(SHUFFLED["files and a filter"](tf.abs, lines))

    sent, resumed = pipeline(), pipeline()
    whole, iterator = sorted(examples(sent)), iter(sent)
    before = examples(itertools.islice(iterator, 20))
    resumed.load_state_dict(sent.state_dict())
    assert sorted(before + examples(resumed)) == sorted(examples(resumed)) == whole


def test_what_does_not_fit_is_made_again_and_the_status_tells(tmp_path, work, room):
    def cache_with(misses):
        def found():
            with Connection(service.config) as connection:
                return [
                    each for each in connection.call(GetReport()).caches if each.misses == misses
                ]

        return wait_until(found, 10)[0]

    def is_filled_by_a_pass(sent, made, rows_each):
        assert sorted(examples(sent)) == list(range(ROWS))
        made.append(len(work.done()))
        assert ROWS - (4 << 20) // 16_000 <= made[-1] < 0.8 * ROWS
        cache = cache_with(sum(made) // rows_each)
        assert cache.hit_rate == pytest.approx(1 - sum(made) / (len(made) * ROWS), abs=0.002)
        assert cache.size_bytes <= 4 << 20
        return cache.size_bytes > 0.9 * (4 << 20)

    room(0)
    with running_service(tmp_path, 2, "--cache-size", "2M") as service:
        for ordered in False, True:
            local = rows().map(work).map(wide).cache().batch(8)
            sent = dsrun.send_to_data_service(local, service.config, ordered=ordered)
            assert sorted(examples(sent)) == work.done() == list(range(ROWS))
            made = [ROWS]
            # A worker whose runner starts late fills its cache in a later pass.
            filled = functools.partial(is_filled_by_a_pass, sent, made, 8 if ordered else 1)
            wait_until(filled, 20, made.__repr__)
            del sent, filled


def place_of_cache(source):
    text = dsrun.explain(source.map(wide).cache().shuffle(9).batch(7))
    return re.search(r"^cache +(\w+)", text, re.MULTILINE)[1]


@pytest.mark.parametrize(("count", "place"), [(10**5, "trainer"), (10**10, "kept")])
def test_only_a_cache_that_fits_stays_in_the_trainer(count, place):
    unknown = rows().flat_map(lambda n: Dataset.range(n))
    declared = unknown.apply(tf.data.experimental.assert_cardinality(count))
    sources = Dataset.range(count), Dataset.range(count).filter(lambda n: n > 0), declared
    assert set(map(place_of_cache, sources)) == {place}
    assert place_of_cache(unknown) == "kept"


def test_tiny_elements_count_with_what_tensorflow_holds_for_each(room):
    room(10**8)  # Over ten times their values.
    text = dsrun.explain(Dataset.range(10**6).map(tf.abs).cache())
    assert re.search(r"^cache +kept", text, re.MULTILINE)


def test_the_size_of_cached_records_is_estimated_from_their_files(tmp_path, room):
    names = [str(tmp_path / f"{number}") for number in range(9)]
    for name in names:
        with tf.io.TFRecordWriter(name) as writer:
            for number in range(100):
                writer.write(bytes(500 + number % 7 * 100))

    def place(files):
        records = files.interleave(tf.data.TFRecordDataset, 2)
        sizes = records.map(lambda text: tf.abs(tf.cast(tf.strings.length(text), tf.int64)))
        return place_of_cache(sizes)

    files, size_bytes = Dataset.list_files(names, shuffle=False), 900 * 16_000
    room(1.2 * size_bytes)
    assert (place(files), place(files.repeat(2))) == ("trainer", "kept")
    room(0.8 * size_bytes)
    assert place(files) == "kept"


def test_a_cache_that_cannot_be_kept_is_warned_of():
    text = dsrun.explain(rows().map(tf.abs).cache().shuffle(9).batch(2).take(3), ordered=False)
    assert "can't keep this pipeline's cache" in " ".join(text.split())


def test_large_cached_elements_make_a_round_trip_only_with_a_warning():
    def is_warned_of(step):
        images = rows().map(lambda n: tf.fill([99, 99], tf.cast(n, tf.float32)))
        text = dsrun.explain(images.cache().map(step).batch(7), ordered=True)
        return "to the trainer and back" in " ".join(text.partition("Warning")[2].split())

    assert is_warned_of(lambda image: image + tf.random.normal([]))
    assert not is_warned_of(lambda image: image + tf.random.uniform([]))  # Cheaper than a trip.
    assert not is_warned_of(tf.sqrt)


def test_a_random_step_before_a_cache_is_divided():
    noise = Dataset.range(100).map(lambda _: tf.random.uniform([64, 64]))
    text = dsrun.explain(noise.cache().repeat().shuffle(50).batch(8, drop_remainder=True))
    assert re.search(r"^map +divided", text, re.MULTILINE) and "Warning" not in text
