"""dsrun.explain, and the table of operations in the docs."""

import pathlib
import re

import tensorflow as tf

import dsrun

Dataset = tf.data.Dataset
PAGE = pathlib.Path(__file__).parents[4] / "docs" / "operations.md"


def places(dataset):
    table = dsrun.explain(dataset).partition("\n\n")[0].splitlines()[1:]
    return [tuple(re.split(r"  +", line)[:2]) for line in table]


def test_it_prints_where_each_operation_runs_and_why(capsys):
    local = Dataset.range(9).map(tf.abs).cache().take(5).filter(lambda x: x > 1).batch(2)
    assert places(local) == [
        ("range", "every worker"),
        ("map", "divided"),
        ("cache", "removed"),
        ("take", "every worker"),
        ("filter", "divided"),
        ("batch", "divided"),
    ]
    assert "groups neighbours; each worker's last batch may be short" in capsys.readouterr().out


def test_a_cache_of_random_values_runs_in_the_trainer():
    local = Dataset.range(9).map(lambda _: tf.random.uniform([])).cache().batch(2)
    assert [where for _, where in places(local)][1:] == ["divided", "trainer", "trainer"]


def test_it_says_why_a_pipeline_runs_on_one_worker():
    local = Dataset.range(9).map(tf.abs).unique()
    assert {where for _, where in places(local)} == {"one worker"}
    assert "unique needs its whole input" in " ".join(dsrun.explain(local).split())


def test_it_warns_of_costly_work_that_every_worker_repeats():
    local = Dataset.range(9).map(tf.abs).unique().map(tf.abs)
    assert "Every worker repeats the map before unique" in dsrun.explain(local)


def test_the_docs_table_has_every_public_source_and_method():
    rows = [line.split("|")[1] for line in PAGE.read_text().splitlines() if line.startswith("|")]
    documented = set(re.findall(r"`(\w+)", " ".join(rows)))
    public = {name for name in dir(Dataset) if not name.startswith("_")}
    for module in tf.data, tf.data.experimental:
        public |= {name for name in dir(module) if re.fullmatch(r"[A-Z]\w+Dataset", name)}
    assert not public - documented
