"""dsrun.explain, and the table of operations in the docs."""

import itertools
import os
import pathlib
import re

import tensorflow as tf

import dsrun
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
PAGE = pathlib.Path(__file__).parents[4] / "docs" / "operations.md"


def places(dataset, **options):
    table = dsrun.explain(dataset, **options).partition("\n\n")[0].splitlines()[1:]
    return [tuple(re.split(r"  +", line)[:2]) for line in table]


def test_it_prints_where_each_operation_runs_and_why(capsys):
    local = Dataset.range(10**9).map(tf.abs).cache().take(5).filter(lambda x: x > 1).batch(2)
    assert [where for _, where in places(local)] == [
        "trainer",
        "divided",
        "kept",
        "trainer",
        "trainer",
        "trainer",
    ]
    assert places(local, ordered=False) == [
        ("range", "every worker"),
        ("map", "divided"),
        ("cache", "kept"),
        ("take", "every worker"),
        ("filter", "divided"),
        ("batch", "divided"),
    ]
    assert "groups neighbours, but other ones than locally" in capsys.readouterr().out


def test_a_cache_of_random_values_runs_in_the_trainer():
    local = Dataset.range(9).map(lambda _: tf.random.uniform([])).cache().batch(2)
    assert [where for _, where in places(local)][1:] == ["divided", "trainer", "trainer"]


def test_it_warns_where_errors_before_a_cache_cost_a_batch_in_every_pass():
    rows, advice = Dataset.range(9).map(tf.abs), "Put ignore_errors before the cache"
    assert advice in " ".join(dsrun.explain(rows.cache().batch(2).ignore_errors()).split())
    for harmless in rows.ignore_errors().cache().batch(2), rows.cache().map(tf.abs):
        assert advice not in " ".join(dsrun.explain(harmless.ignore_errors()).split())


def test_it_says_whether_a_stream_is_exact():
    def text(dataset, **options):
        return " ".join(dsrun.explain(dataset, **options).split())

    rows = Dataset.range(999).shuffle(9)
    assert "is exact: each example arrives once, whatever fails. It can be resumed" in text(rows)
    picked = rows.flat_map(lambda n: Dataset.range(n).shuffle(9).take(2))
    assert "not exact, because a shuffle without a seed" in text(picked, ordered=False)
    moved = rows.filter(lambda n: tf.square(n) > 4).batch(4).map(tf.sort).unbatch()
    assert "not exact, because a map between batch and unbatch" in text(moved, ordered=False)
    assert "is exact: each example" in text(moved)


def test_it_says_why_a_pipeline_runs_on_one_worker():
    local = Dataset.range(9).map(tf.abs).scan(0.0, lambda s, x: (s + tf.random.uniform([]), x))
    assert {where for _, where in places(local)} == {"one worker"}
    assert "scan needs its whole input" in " ".join(dsrun.explain(local).split())


def test_the_advice_for_a_pipeline_on_one_worker_divides_it(send):
    def from_a_library(share):
        def rows():
            return ((100 * share + row, os.getpid()) for row in range(20))

        return Dataset.from_generator(rows, (tf.int64, tf.int64)).take(15)

    advice = "from_tensor_slices(shares).interleave(lambda share: share, len(shares))"
    assert advice in " ".join(dsrun.explain(from_a_library(0)).split())
    shares = [from_a_library(share) for share in range(4)]
    local = Dataset.from_tensor_slices(shares).interleave(lambda share: share, len(shares))
    assert "Warning" not in dsrun.explain(local)
    rows, workers = zip(*listed(send(local)))
    assert list(rows) == [row for row, _ in listed(local)]
    assert len(set(workers)) == 2


def test_ranks_are_warned_of_costly_work_that_cannot_be_divided_for_them(send, caplog):
    local = Dataset.range(9).map(tf.abs).unique()
    shared = {"size": 2, "reuse_dataset": True, "ordered": False}
    for dataset in local, local.map(tf.abs):
        ranks = [send(dataset, rank=rank, **shared) for rank in range(2)]
        assert sorted(itertools.chain(*in_parallel(listed, ranks))) == list(range(9))
    assert "runs whole on one worker, which is slow: unique needs its whole input" in caplog.text
    assert "Every worker repeats the map before unique" in caplog.text
    assert "send it with reuse_dataset=False" in caplog.text


def test_the_docs_table_has_every_public_source_and_method():
    rows = [line.split("|")[1] for line in PAGE.read_text().splitlines() if line.startswith("|")]
    documented = set(re.findall(r"`(\w+)", " ".join(rows)))
    public = {name for name in dir(Dataset) if not name.startswith("_")}
    public.discard("send_to_data_service")  # dsrun.compute_service adds it, if a test imports that.
    for module in tf.data, tf.data.experimental:
        public |= {name for name in dir(module) if re.fullmatch(r"[A-Z]\w+Dataset", name)}
    assert not public - documented
