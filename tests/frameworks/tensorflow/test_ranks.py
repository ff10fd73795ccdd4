"""Several ranks: who gets what, and what happens when ranks don't agree."""

import collections
import dataclasses
import gc
import itertools
import logging
import threading

import pytest
import tensorflow as tf

import dsrun
from dsrun.client import ranks
from tests.support.data import counted, in_parallel, listed

Dataset = tf.data.Dataset


def shared(service, dataset, size=2, config=None, **options):
    return [
        dsrun.send_to_data_service(
            dataset, config or service.config, rank, size, reuse_dataset=True, **options
        )
        for rank in range(size)
    ]


def impatient(service):
    return dataclasses.replace(service.config, timeout=1)


def together(shares):
    return sorted(itertools.chain(*shares))


def unknown_length(n):
    return Dataset.range(n).filter(lambda x: x >= 0)


def test_by_default_each_rank_gets_everything_and_rank_0_says_so(service, caplog):
    for rank, lines in (1, 0), (0, 1):
        sent = dsrun.send_to_data_service(Dataset.range(25), service.config, rank, 2)
        assert sorted(listed(sent)) == list(range(25))
        assert caplog.text.count("Each of the 2 ranks gets the whole") == lines


def test_ranks_that_shard_by_hand_get_their_shards(service, caplog):
    for rank in range(3):
        local = Dataset.range(25).shard(3, rank)
        assert counted(dsrun.send_to_data_service(local, service.config, rank, 3)) == counted(local)
    assert "gets the whole" not in caplog.text


@pytest.mark.parametrize("size", [2, 3])
def test_a_shared_epoch_gives_each_element_to_one_rank(service, size):
    sent = shared(service, Dataset.range(200).shuffle(200), size)
    assert sent[0].cardinality() == tf.data.UNKNOWN_CARDINALITY
    for _ in range(3):
        assert together(in_parallel(listed, sent)) == list(range(200))


@pytest.mark.parametrize("round_robin", [False, True])
def test_a_passs_worth_of_a_shared_endless_streams_steps_is_a_pass(service, round_robin):
    local = Dataset.range(96).shuffle(96).repeat().map(lambda x: tf.fill([5000], x)).batch(4)

    def three_passes(sent):
        return [batch[:, 0].numpy().tolist() for batch in sent.take(36)]

    shares = in_parallel(three_passes, shared(service, local, round_robin=round_robin))
    for start in 0, 12, 24:
        batches = [batch for share in shares for batch in share[start : start + 12]]
        assert together(batches) == list(range(96))


def test_shared_parallel_epochs(service):
    sent = shared(service, Dataset.range(50), processing_mode="parallel_epochs")
    assert together(in_parallel(listed, sent)) == sorted([*range(50)] * 2)


def test_a_rank_that_comes_late_to_an_epoch_repeats_nothing(service):
    first, second = shared(service, Dataset.range(40))
    assert [sorted(listed(first)) for _ in range(2)] == [list(range(40))] * 2
    assert [listed(second) for _ in range(2)] == [[], []]
    assert together(in_parallel(listed, [first, second])) == list(range(40))


def test_training_and_validation_never_mix_whatever_the_order_of_calls(service):
    sets = {"train": Dataset.range(60), "validation": Dataset.range(100, 130)}
    sent = {
        (name, rank): dsrun.send_to_data_service(
            sets[name], service.config, rank, 2, reuse_dataset=True
        )
        for rank, names in enumerate([["train", "validation"], ["validation", "train"]])
        for name in names
    }
    for name in ["train", "validation"] * 2:
        assert together(in_parallel(listed, [sent[name, 0], sent[name, 1]])) == listed(sets[name])


@pytest.mark.parametrize("names", [(None, None), ("a", "b")])
def test_two_runs_at_once_and_a_restarted_run_each_get_full_epochs(service, names):
    for _ in range(2):
        a, b = (shared(service, Dataset.range(90), job_name=name) for name in names)
        shares = in_parallel(listed, [*a, *b])
        assert together(shares[:2]) == together(shares[2:]) == list(range(90))


def test_a_dataset_that_was_sent_and_dropped_unread_holds_nobody_up(service):
    def send(rank):
        return dsrun.send_to_data_service(Dataset.range(33), service.config, rank, 2, job_name="j")

    unread = send(1)
    first = send(0)
    assert sorted(listed(first)) == list(range(33))
    del unread
    gc.collect()
    assert listed(send(1)) == []


def test_ranks_with_different_seeds_still_share_one_shuffle(service):
    sent = [
        dsrun.send_to_data_service(
            Dataset.range(100).shuffle(100, seed=rank + 1), service.config, rank, 2, job_name="s"
        )
        for rank in range(2)
    ]
    assert together(in_parallel(listed, sent)) == list(range(100))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("length", [1, 47])
@pytest.mark.parametrize("make", [Dataset.range, unknown_length])
@pytest.mark.parametrize("ordered", [None, False])
def test_round_robin_gives_equal_counts_and_logs_the_rest(
    service, caplog, make, length, size, ordered
):
    sent = shared(service, make(length), size, round_robin=True, ordered=ordered)
    barrier = threading.Barrier(size)

    def train(dataset):
        """Like an all-reduce, the barrier breaks if one rank takes a step that another doesn't."""
        return [(int(value), barrier.wait(20))[0] for value in dataset]

    for _ in range(3):
        caplog.clear()
        shares = in_parallel(train, sent)
        assert len({len(share) for share in shares}) == 1
        assert len(set(together(shares))) == len(together(shares))
        left_over = length - len(together(shares))
        assert left_over <= (size - 1) * (
            1 if ordered is None else service.config.workers_per_dispatcher
        )
        logged = [
            record.args[ordered is False] for record in caplog.records if "left over" in record.msg
        ]
        assert sum(logged) == left_over


def test_round_robin_keeps_a_known_length(service):
    sent = shared(service, Dataset.range(47).batch(5), 3, round_robin=True)
    assert [len(dataset) for dataset in sent] == [3, 3, 3]
    endless = shared(service, Dataset.range(47).repeat(), round_robin=True)
    assert endless[0].cardinality() == tf.data.INFINITE_CARDINALITY
    assert [len(listed(dataset.take(60))) for dataset in endless] == [60, 60]


def test_round_robin_alone_warns(service, caplog):
    sent = dsrun.send_to_data_service(Dataset.range(5), service.config, round_robin=True)
    assert sorted(listed(sent)) == list(range(5))
    assert ("dsrun", logging.WARNING) in [record[:2] for record in caplog.record_tuples]
    assert "round_robin=True does nothing" in caplog.text


@pytest.mark.parametrize("leavers", [{0}, {0, 1}])
@pytest.mark.parametrize("round_robin", [False, True])
@pytest.mark.parametrize("make", [Dataset.range, unknown_length])
@pytest.mark.parametrize("ordered", [True, False])
def test_leaving_an_epoch_early_does_not_disturb_the_next(
    service, make, round_robin, leavers, ordered
):
    sent = shared(service, make(120), round_robin=round_robin, ordered=ordered)

    def two_epochs(rank):
        held = iter(sent[rank])  # Still referenced, as by a training loop's variable.
        list(itertools.islice(held, 2 if rank in leavers else None))
        return listed(sent[rank])

    shares = in_parallel(two_epochs, range(2))
    assert max(collections.Counter(together(shares)).values()) == 1
    if round_robin:
        assert len(shares[0]) == len(shares[1]) >= 59
    else:
        assert together(shares) == list(range(120))


def test_a_rank_that_never_arrives(service):
    sent = dsrun.send_to_data_service(
        Dataset.range(11), impatient(service), 0, 3, reuse_dataset=True
    )
    with pytest.raises(dsrun.ServiceUnavailableError, match="waited 1 s for rank 1, 2 to send"):
        listed(sent)
    with pytest.raises(tf.errors.OpError, match="waited 1 s for rank 1, 2 to send"):
        listed(sent.prefetch(1))


def errors_of(sent):
    def error_of(dataset):
        with pytest.raises(dsrun.DsrunError) as caught:
            listed(dataset)
        return caught.value

    return in_parallel(error_of, sent)


@pytest.mark.parametrize("job_name", [None, "sizes"])
def test_ranks_that_disagree_on_size(service, job_name):
    sent = [
        dsrun.send_to_data_service(
            Dataset.range(12), impatient(service), rank, size, reuse_dataset=True, job_name=job_name
        )
        for rank, size in [(0, 2), (1, 3)]
    ]
    for error in errors_of(sent):
        assert isinstance(error, dsrun.ConfigError)
        assert "disagree on size" in str(error)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rank: Dataset.range(13).shard(2, rank), "sharded by rank with shard"),
        (lambda rank: Dataset.range(rank, 13, 2), "don't shard it by rank"),
    ],
)
def test_a_shared_pipeline_that_is_also_sharded_by_rank(service, make, message):
    sent = [
        dsrun.send_to_data_service(make(rank), service.config, rank, 2, job_name="sharded")
        for rank in range(2)
    ]
    for error in errors_of(sent):
        assert isinstance(error, dsrun.PipelineError)
        assert message in str(error)


def test_all_ranks_may_take_the_same_shard(service):
    sent = shared(service, Dataset.range(14).shard(2, 0))
    assert together(in_parallel(listed, sent)) == list(range(0, 14, 2))


def test_ranks_that_disagree_on_round_robin(service):
    sent = [
        dsrun.send_to_data_service(
            Dataset.range(15), service.config, rank, 2, reuse_dataset=True, round_robin=bool(rank)
        )
        for rank in range(2)
    ]
    assert all("disagree on round_robin" in str(error) for error in errors_of(sent))


def test_ranks_of_which_only_one_keeps_the_order(service):
    options = {"size": 2, "reuse_dataset": True}
    sent = [
        dsrun.send_to_data_service(Dataset.range(16), service.config, r, ordered=bool(r), **options)
        for r in range(2)
    ]
    assert all("Only some of the ranks' streams" in str(error) for error in errors_of(sent))


def test_rank_and_size_come_from_the_launcher(monkeypatch):
    assert dataclasses.astuple(ranks.resolve(None, None))[:2] == (0, 1)
    for name, value in {"RANK": "2", "WORLD_SIZE": "4", "MASTER_PORT": "1234"}.items():
        monkeypatch.setenv(name, value)
    assert dataclasses.astuple(ranks.resolve(None, None)) == (2, 4, "torchrun", "1234")
    assert ranks.resolve(0, 2).job_id == ""  # These ranks are not the launcher's.
