"""A stream's state: what it resumes, on which ranks, and what it refuses."""

import collections
import itertools
import json
import logging

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.client.streams import state as states
from dsrun.frameworks.tensorflow.graph import eager
from dsrun.frameworks.tensorflow.graph.nodes import const, emit, set_values
from dsrun.frameworks.tensorflow.plan.common import positions, seeds, serialization
from dsrun.net import ids, messages
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
Pair = collections.namedtuple("Pair", "a b")


def through_json(state):
    return json.loads(json.dumps(state))


def rows(batches):
    return [row for batch in batches for row in batch]


def first(count, iterable):
    return listed(itertools.islice(iterable, count))


def wide(number):
    return tf.fill([5000], number)


def shuffled(size=120, seed=None):
    return Dataset.range(size).shuffle(size, seed).map(tf.abs).batch(4)


def plain(size=120):
    return Dataset.range(size).map(tf.abs).batch(4)


@pytest.mark.parametrize("ordered", [False, True])
def test_the_rest_of_the_epoch_and_then_the_epochs_that_would_have_followed(send, ordered):
    def build():
        return Dataset.range(300).shuffle(300).take(120).map(tf.abs).batch(4)

    sent = send(build(), ordered=ordered)
    listed(sent)
    iterator = iter(sent)
    first(11, iterator)
    state = through_json(sent.state_dict())
    wanted = [listed(iterator), listed(sent)]
    between = through_json(sent.state_dict())
    wanted.append(listed(sent))

    arrange = list if ordered else sorted
    (resumed := send(build(), ordered=ordered)).load_state_dict(state)
    assert resumed.state_dict() == state
    assert [arrange(listed(resumed)) for _ in wanted] == list(map(arrange, wanted))
    resumed.load_state_dict(between)
    assert arrange(listed(resumed)) == arrange(wanted[-1])


def test_an_ordered_resume_draws_the_same_numbers_and_runs_no_map_again(send, tmp_path):
    def noting(value):
        (tmp_path / str(value)).touch()
        return value

    def augment(value):
        return tf.numpy_function(noting, [value], tf.int64), tf.random.uniform([], seed=3)

    local = Dataset.range(60).map(augment).batch(3)
    sent = send(local)
    whole, state = listed(sent), sent.state_dict(consumed=15)
    for path in tmp_path.iterdir():
        path.unlink()
    (resumed := send(local)).load_state_dict(state)
    assert listed(resumed) == whole[15:]
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == list(range(45, 60))


def test_rows_in_packs_resume_in_the_middle_of_one(send):
    local = Dataset.from_tensor_slices(np.arange(5000)).shuffle(5000)
    sent, seen = send(local), []
    for count in 777, 1:
        seen += first(count, sent)
        state = sent.state_dict()
        (sent := send(local)).load_state_dict(state)
    batches = sent.batch(100)
    iterator = iter(batches.prefetch(1))
    seen += rows(first(3, iterator))
    sent.load_state_dict(sent.state_dict(consumed=len(seen)))
    assert sorted(seen + rows(listed(batches))) == list(range(5000))
    assert (sent.state_dict()["taken"], sent.state_dict()["has_ended"]) == (5000, True)
    assert len(batches) == 50


@pytest.mark.parametrize(
    "shape", [lambda x: {"a": x}, lambda x: (x,), lambda x: (x, {"b": x}), lambda x: Pair(x, x)]
)
def test_batches_made_in_the_trainer_keep_their_structure(send, shape):
    local = Dataset.from_tensor_slices(shape(np.arange(8))).shuffle(8)
    batches = send(local).batch(8, True)
    assert batches.element_spec == local.batch(8, True).element_spec
    assert sorted(tf.nest.flatten(next(iter(batches)))[0].numpy()) == list(range(8))


def test_consumed_counts_from_the_start_of_the_epoch_behind_a_prefetch(send, caplog):
    sent = send(shuffled())
    iterator = iter(sent.prefetch(8))
    seen = first(5, iterator)
    sent.state_dict()
    assert "state_dict(consumed=n)" in caplog.text
    sent.load_state_dict(sent.state_dict(consumed=5))
    iterator = iter(sent.prefetch(8))
    seen += first(6, iterator)
    for wrong, advice in (4, "add the 5 elements"), (31, "has read only"), (-1, "whole number"):
        with pytest.raises(dsrun.ConfigError, match=advice):
            sent.state_dict(consumed=wrong)
    sent.load_state_dict(sent.state_dict(consumed=11))
    assert sorted(rows(seen + listed(sent))) == list(range(120))


@pytest.mark.parametrize("build", [shuffled, plain])
@pytest.mark.parametrize("ordered", [None, True])
def test_other_numbers_of_ranks_resume_from_the_states_of_all(send, build, ordered):
    """Without an order, one rank's stream of `plain` is ordered and that of several is not."""
    seen, saved = [], None
    for counts in [3], [2, 4], [1, 1, 1], [None]:
        size = len(counts)
        shared = {"size": size, "reuse_dataset": True, "ordered": ordered}
        ranks = [send(build(), rank=rank, **shared) for rank in range(size)]
        for rank in ranks if saved else ():
            rank.load_state_dict(saved)
        seen += rows(in_parallel(lambda pair: first(*pair), zip(counts, ranks)))
        saved = through_json([rank.state_dict() for rank in ranks])
    assert sorted(rows(seen)) == sorted(rows(listed(ranks[0]))) == list(range(120))


def test_lockstep_ranks_resume_from_their_own_states_in_step(send):
    def ranks():
        shared = {"size": 2, "reuse_dataset": True, "round_robin": True}
        return [send(shuffled(), rank=rank, **shared) for rank in range(2)]

    before = ranks()
    seen = in_parallel(lambda rank: first(6, rank), before)
    saved, after = [rank.state_dict() for rank in before], ranks()
    with pytest.raises(dsrun.ConfigError, match=r"state of rank 0 of 2.*list of all ranks"):
        after[1].load_state_dict(saved[0])
    for rank, state in zip(after, saved):
        rank.load_state_dict(state)
    rest = in_parallel(listed, after)
    assert list(map(len, rest)) == [9, 9]
    assert sorted(rows(rows(seen + rest))) == list(range(120))
    assert list(map(len, in_parallel(listed, after))) == [len(after[0])] * 2 == [15, 15]


def test_a_state_grows_with_the_buffers_and_not_with_what_was_read(send):
    def kept(number):
        return tf.strings.to_hash_bucket_fast(tf.as_string(number), 2) == 0

    files = Dataset.range(0, 10**9, 5000).interleave(lambda n: Dataset.range(n, n + 5000), 2)
    sent = send(files.filter(kept).shuffle(200).batch(100))
    iterator, sizes = iter(sent), []
    for count in 50, 250:
        first(count, iterator)
        sizes.append(len(json.dumps(sent.state_dict())))
    assert sizes[1] < 2 * sizes[0] < 40_000


def test_workers_seek_to_a_place_that_they_could_never_read_up_to(send):
    sent, far = (
        send(Dataset.from_tensor_slices(np.arange(9)).repeat().map(wide), ordered=False),
        9 * 10**10,
    )
    fields = sent.state_dict()
    width = fields["layout"]["width"]
    done = ids.IdSet(width, [ids.children(ids.pass_id(0, 0, width), 1, 0, far + 4)])
    state = messages.convert({**fields, "taken": far + 4}, states.State)
    state.receipt.ids = done.encode()
    sent.load_state_dict(states.dump(state))
    assert first(1, sent)[0][0] in (4, 5)  # Each worker is dealt one of the next two.


def test_a_resumed_pass_that_is_empty_says_so(send, caplog):
    sent = send(plain())
    first(30, sent)
    sent.load_state_dict(sent.state_dict())
    assert (listed(sent), len(listed(sent))) == ([], 30)
    assert "The resumed pass is empty" in caplog.text


def test_there_is_no_state_while_an_older_iterator_is_read(send):
    sent = send(shuffled())
    first(2, training := iter(sent))
    first(1, sent)
    first(1, training)
    with pytest.raises(dsrun.PipelineError, match="two of its iterators"):
        sent.state_dict()
    listed(training)
    assert sent.state_dict()["has_ended"]


def test_states_that_are_refused(send, tmp_path):
    def from_file():
        return send(tf.data.TextLineDataset(str(tmp_path / "lines")).shuffle(9))

    (tmp_path / "lines").write_text("a\nb\nc\n")
    sent, reader = send(shuffled()), from_file()
    first(2, sent), first(1, reader)
    state, of_file = sent.state_dict(), reader.state_dict()
    (tmp_path / "lines").write_text("a\nB\nc\n")
    other_buffer = Dataset.range(120).shuffle(7).map(tf.abs).batch(4)
    for dataset, given, message in [
        (sent, {**state, "taken": 3}, "damaged"),
        (sent, {key: value for key, value in state.items() if key != "receipt"}, "damaged"),
        (sent, {**state, "version": 3}, "version 3"),
        (sent, json.dumps(state), "This str is not the state"),
        (sent, [state, state], r"ranks \[0, 0\] of 1"),
        (send(shuffled(121)), state, "another pipeline"),
        (send(other_buffer), state, "buffer_size"),
        (from_file(), of_file, "files have changed"),
    ]:
        with pytest.raises(dsrun.ConfigError, match=message):
            dataset.load_state_dict(given)
    assert sorted(rows(listed(sent))) == list(range(120))


@pytest.mark.parametrize("saved", ["dataset", "iterator", "numpy iterator"])
def test_a_checkpoint_holds_the_dataset_or_its_iterator(send, tmp_path, saved):
    def start():
        sent = send(shuffled())
        iterator = sent.as_numpy_iterator() if saved == "numpy iterator" else iter(sent)
        return tf.train.Checkpoint(data=sent if saved == "dataset" else iterator), iterator

    checkpoint, iterator = start()
    step = next if saved == "numpy iterator" else tf.function(lambda given: next(given))
    seen = [step(iterator) for _ in range(7)]
    path = checkpoint.save(str(tmp_path / "checkpoint"))
    checkpoint, iterator = start()
    checkpoint.restore(path).assert_consumed()
    assert sorted(np.concatenate([*seen, *iterator])) == list(range(120))


@pytest.mark.parametrize("policy", list(tf.data.experimental.ExternalStatePolicy))
def test_an_iterator_over_further_stages_is_refused_by_name(send, tmp_path, policy):
    options = tf.data.Options()
    options.experimental_external_state_policy = policy
    checkpoint = tf.train.Checkpoint(data=iter(send(plain()).with_options(options)))
    with pytest.raises(
        dsrun.PipelineError, match=r"after dsrun's dataset.*Checkpoint\(data=dataset"
    ):
        checkpoint.save(str(tmp_path / "checkpoint"))


def test_a_checkpoint_is_saved_with_a_warning_where_the_stream_has_no_state(send, tmp_path, caplog):
    sent = send(Dataset.range(9).map(lambda _: tf.random.uniform([])).cache())
    with pytest.raises(
        dsrun.PipelineError, match="no state, because its cache runs in the trainer"
    ):
        sent.state_dict()
    checkpoint = tf.train.Checkpoint(data=sent)
    checkpoint.restore(checkpoint.save(str(tmp_path / "checkpoint")))
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "The data starts afresh" in caplog.text


SOUGHT = {
    "range": lambda: Dataset.range(90, 3, -4).skip(2).shard(2, 1).take(9).batch(2),
    "zip": lambda: Dataset.zip(Dataset.range(30), Dataset.range(7).repeat(3)).map(tf.add),
    "passes": lambda: Dataset.range(9).shuffle(9, seed=1).repeat(4).batch(2),
    "passes of a filter": lambda: Dataset.range(9).filter(lambda x: x > 2).repeat(3),
    "an endless shuffle": lambda: Dataset.range(9).repeat().shuffle(4, seed=1),
    "endless batches": lambda: Dataset.range(9).repeat().batch(2),
    "endless shuffled batches": lambda: Dataset.range(9).repeat().shuffle(4, seed=1).batch(7),
}


@pytest.mark.parametrize("name", SOUGHT)
def test_seeking_gives_what_skipping_does(name):
    root, library = serialization.read_graph(SOUGHT[name]())
    root, drawn = seeds.make_settable(root, set(), True)
    values = {name: const(value) for name, value in seeds.constants_for(0, drawn).items()}

    def sought(start):
        graph = emit(positions.seek(root, const(start), in_stretches=True), library)
        set_values(graph, values)
        variant = eager.build(graph.SerializeToString())
        return first(40, tf.data.experimental.from_variant(variant, SOUGHT[name]().element_spec))

    for start in 0, 1, 4, 9, 13, 50:
        assert sought(start) == first(40, SOUGHT[name]().skip(start))
    if "endless" in name:
        far = 10**12
        assert sought(far)[7:] == sought(far + 7)[:-7]
