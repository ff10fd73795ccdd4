"""The ordinary forms give the local data, and the workers divide the costly part among them."""

import time
import types

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.frameworks.tensorflow.plan.witness import Witness
from tests.support import wait_until
from tests.support.data import counted, listed

Dataset = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE
ROWS = np.arange(60)


@pytest.fixture
def heavy(tmp_path):
    return Witness(tmp_path / "calls")


@pytest.fixture
def check(send, service, heavy, caplog):
    """Every worker ran `heavy`, and together they ran it once for each example."""

    def check(local, examples, flatten=lambda dataset: dataset):
        wanted = counted(flatten(local))
        heavy.calls()
        assert counted(flatten(send(local, ordered=False))) == wanted
        calls = heavy.calls()
        assert set(calls) == {worker["pid"] for worker in service.status()["workers"]}
        assert sum(calls.values()) == examples
        assert not [record for record in caplog.records if record.name == "dsrun"]

    return check


def slices():
    return Dataset.from_tensor_slices(ROWS)


def sequences():
    return slices().map(lambda x: tf.fill([x % 7 + 1], x + 1))


FORMS = {
    "zip-map": (lambda f: Dataset.zip(slices(), Dataset.range(60)).map(f, AUTOTUNE), 60),
    "map-zip-batch": (lambda f: Dataset.zip(slices().map(f), slices()).batch(8), 60),
    "shard": (lambda f: slices().shard(3, 1).map(f), 20),
    "take": (lambda f: slices().take(25).map(f).batch(4), 25),
    "skip": (lambda f: slices().skip(25).map(f), 35),
    "map-take": (lambda f: slices().map(f).shuffle(60, 1, False).take(25), 25),
    "enumerate": (lambda f: slices().map(f).enumerate(), 60),
    "training": (
        lambda f: slices().shuffle(60, 1, False).map(f).batch(8).repeat(2).prefetch(2),
        120,
    ),
    "filter": (lambda f: slices().map(f).filter(lambda x: x % 3 == 0).shuffle(9), 60),
    "ignore_errors": (lambda f: slices().map(f).map(lambda x: 9 // (x % 4)).ignore_errors(), 60),
    "cache": (lambda f: slices().map(f).cache(), 60),
    "padded_batch": (lambda f: sequences().map(f).padded_batch(8), 60),
    "ragged_batch": (lambda f: sequences().map(f).ragged_batch(8), 60),
    "sparse_batch": (lambda f: sequences().map(f).sparse_batch(8, [7]), 60),
    "ragged": (lambda f: sequences().ragged_batch(2).map(f).batch(3), 30),
    "sparse": (lambda f: Dataset.from_tensor_slices(tf.sparse.eye(60)).map(f).batch(8), 60),
    "strings": (lambda f: Dataset.from_tensor_slices(ROWS.astype(bytes)).map(f).batch(8), 60),
    "sample-map": (lambda f: Dataset.sample_from_datasets([slices(), slices()]).map(f), 120),
    "map-sample": (lambda f: Dataset.sample_from_datasets([slices().map(f), slices()]), 60),
    "concatenate": (lambda f: slices().map(f).concatenate(slices().map(f)), 120),
    "window": (lambda f: slices().window(3, 1, 1, True).flat_map(lambda w: w.batch(3)).map(f), 58),
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_memory(check, heavy, form):
    build, examples = FORMS[form]
    check(build(heavy), examples)


def waiting(x):
    """An ordered stream gives its splits to whoever is free, so the work has to take a while."""
    wait = tf.numpy_function(lambda: time.sleep(0.01) or True, [], tf.bool)
    with tf.control_dependencies([wait]):
        return tf.identity(x)


def from_files(folder):
    for index in range(180):
        (folder / f"{index}.txt").write_text("" if index % 3 else f"{index}\n")
    paths = Dataset.list_files(str(folder / "*.txt"), shuffle=False)
    return paths.interleave(tf.data.TextLineDataset)


ORDER_DEPENDENT = {
    "batch-ignore_errors": lambda f, _: slices().map(f).batch(8).ignore_errors(),
    "unbatch-batch-batch": lambda f, _: sequences().map(f).unbatch().batch(5, True).batch(2),
    "filter-take": lambda f, _: slices().filter(lambda x: f(x) % 3 > 0).take(40),
    "files-enumerate": lambda f, folder: from_files(folder).map(f).enumerate(),
}


@pytest.mark.parametrize("form", ORDER_DEPENDENT)
def test_what_depends_on_order_is_divided_too(send, heavy, tmp_path, caplog, form):
    local = ORDER_DEPENDENT[form](lambda x: heavy(waiting(x)), tmp_path)
    wanted = listed(local)
    heavy.calls()
    sent = send(local, ordered=False)

    def is_divided():
        """A worker whose runner starts late may miss a pass."""
        assert listed(sent) == wanted
        calls = heavy.calls()
        assert sum(calls.values()) == 60
        return len(calls) == 2

    wait_until(is_divided)
    assert not [record for record in caplog.records if record.name == "dsrun"]


def test_bucket_by_sequence_length(check, heavy):
    buckets = sequences().map(heavy).bucket_by_sequence_length(tf.size, [3, 5], [4, 3, 2])
    check(buckets, 60, lambda batches: batches.unbatch().map(lambda row: row[row > 0]))


def test_an_endless_mix_of_costly_streams(send, service, heavy):
    streams = [Dataset.range(10 * i, 10 * i + 10).shuffle(10).repeat().map(heavy) for i in (0, 1)]
    elements = iter(send(Dataset.sample_from_datasets(streams, [0.8, 0.2])))
    seen = np.array([next(elements) for _ in range(500)])
    assert np.mean(seen < 10) == pytest.approx(0.8, abs=0.15)
    workers = {worker["pid"] for worker in service.status()["workers"]}

    def all_take_part():
        next(elements)
        return heavy.processes() == workers

    wait_until(all_take_part, what=heavy.processes)


@pytest.mark.parametrize("source", ["values", "file", "relative file"])
def test_lookup_tables(check, heavy, tmp_path, monkeypatch, source):
    words = [f"word{row}" for row in ROWS]
    (tmp_path / "words").write_text("\n".join(words))
    monkeypatch.chdir(tmp_path)
    if source == "values":
        content = tf.lookup.KeyValueTensorInitializer(words, ROWS)
    else:
        index = tf.lookup.TextFileIndex
        path = "words" if source == "relative file" else str(tmp_path / "words")
        content = tf.lookup.TextFileInitializer(
            path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
    table = tf.lookup.StaticHashTable(content, -1)
    local = Dataset.from_tensor_slices([*words, "other"]).map(lambda w: heavy(table.lookup(w)))
    check(local.batch(8), 61)


@pytest.fixture(scope="module", params=[1, 3, 30], ids="{}-files".format)
def files(request, tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("files"), request.param
    for index in range(count):
        rows = ROWS[index::count]
        (folder / f"{index}.txt").write_text("".join(f"{row}\n" for row in rows))
        (folder / f"{index}.csv").write_text("a,b\n" + "".join(f"{r},x{r}\n" for r in rows))
        with tf.io.TFRecordWriter(str(folder / f"{index}.tfrecord"), "GZIP") as writer:
            for row in rows:
                writer.write(b"%d" % row)
    return types.SimpleNamespace(
        count=count,
        pattern=lambda kind: str(folder / f"*.{kind}"),
        names=lambda kind: sorted(map(str, folder.glob(f"*.{kind}"))),
    )


READERS = {
    "tfrecord": lambda files: tf.data.TFRecordDataset(files.names("tfrecord"), "GZIP"),
    "text": lambda files: tf.data.TextLineDataset(files.names("txt"), num_parallel_reads=2),
    "list_files": lambda files: Dataset.list_files(files.pattern("txt")).interleave(
        tf.data.TextLineDataset, num_parallel_calls=AUTOTUNE
    ),
    "csv by file": lambda files: Dataset.list_files(files.pattern("csv")).interleave(
        lambda name: tf.data.experimental.CsvDataset(name, [0, ""], header=True)
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_few_small_files_are_divided_by_record_and_many_by_file(check, heavy, files, reader):
    local = READERS[reader](files).map(heavy)
    check(local, 60)
    reading = next(
        line
        for line in dsrun.explain(local, ordered=False).splitlines()
        if line.startswith(("flat", "inter"))
    )
    assert ("divided" if files.count == 30 else "every worker") in reading


def test_csv_files_in_one_reader(check, heavy, files):
    rows = tf.data.experimental.CsvDataset(files.names("csv"), [0, ""], header=True)
    check(rows.map(heavy), 60)


def test_make_csv_dataset(check, heavy, files):
    batches = tf.data.experimental.make_csv_dataset(files.pattern("csv"), 4, num_epochs=1)
    check(batches.unbatch().map(heavy), 60)


def test_files_sharded_by_rank(check, heavy, files):
    names = Dataset.from_tensor_slices(files.names("txt")).shard(3, 0)
    check(names.interleave(tf.data.TextLineDataset).map(heavy), 60 if files.count == 1 else 20)
