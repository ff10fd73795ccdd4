"""send_to_data_service and explain."""

from __future__ import annotations

import logging
import os

import tensorflow as tf

from dsrun.client import ranks
from dsrun.client.target import ALONE, Target
from dsrun.config.discovery import resolve_config
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.graph.nodes import walk
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import requirements
from dsrun.frameworks.tensorflow.plan.explain import describe
from dsrun.frameworks.tensorflow.plan.operations import is_a
from dsrun.frameworks.tensorflow.plan.planner import Plan, Setting, make_plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.trainer import arguments, keras_epochs
from dsrun.frameworks.tensorflow.trainer.dataset import FeedDataset
from dsrun.frameworks.tensorflow.trainer.stream import Reading, Stream, announce

log = logging.getLogger("dsrun")

_UNKNOWN = tf.data.UNKNOWN_CARDINALITY


def send_to_data_service(
    dataset: tf.data.Dataset,
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
    rank: int | None = None,
    size: int | None = None,
    processing_mode: str | tf.data.experimental.service.ShardingPolicy = "distributed_epoch",
    reuse_dataset: bool = False,
    round_robin: bool = False,
    *,
    job_name: str | None = None,
    trainer_id: str | None = None,
    compression: str | None = "auto",
    optimize: bool = True,
) -> tf.data.Dataset:
    """Run `dataset` on the service's workers, and return a dataset that reads the result.

    Args:
        dataset: The pipeline. What you apply to the result runs in this process.
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of torch.distributed, Horovod or the launcher.
        size: The number of ranks, with the same default.
        processing_mode: "distributed_epoch" divides an epoch among the workers. With
            "parallel_epochs" every worker runs all of it.
        reuse_dataset: The ranks share one stream, and each element goes to one of them. By default
            each rank gets the whole of its own pipeline.
        round_robin: With reuse_dataset, every rank gets the same number of elements.
        job_name: Names the run whose ranks share the stream, and implies reuse_dataset. It tells
            apart runs that no launcher started.
        trainer_id: With job_name, every trainer of that job reads the same infinite stream, which
            the workers compute once. Each id has its own place in it.
        compression: "auto", "snappy" or None.
        optimize: False turns the speed rewrites off, and no rule that keeps the data right.

    Raises:
        PipelineError: The service can't give the same data as the local pipeline.
        ConfigError: An argument or the config file is wrong.
        ServiceUnavailableError: The service does not answer.
    """
    divided = arguments.is_divided(processing_mode)
    compression = arguments.compression_of(compression)
    arguments.check_names(job_name, trainer_id, round_robin)
    place = ranks.resolve(rank, size)
    shared = not trainer_id and (reuse_dataset or job_name is not None)
    if shared and place.rank and not ranks.is_size_known(size):
        raise ConfigError("Ranks that share a stream must know how many they are. Pass size.")
    config = resolve_config(compute_config)
    index = _dispatcher_index(config, place, shared, ranks.is_size_known(size))
    target = Target(config, index, place)

    readers = place if shared else ALONE
    workers, packs = target.find_dispatcher()[1], not trainer_id  # A sweep takes them in turn.
    setting = Setting(workers, divided, readers.size > 1, optimize, config.key, packs)
    plan = make_plan(dataset, setting)
    if trainer_id:
        requirements.check_no_tail(plan, "the cross-trainer cache")
        requirements.check_endless(plan, int(dataset.cardinality()))
    for warning in plan.warnings:
        log.warning("%s", warning)
    if round_robin and not shared:
        log.warning("round_robin=True does nothing without reuse_dataset=True.")
    if not (shared or trainer_id or plan.shards) and place.size > 1 and place.rank == 0:
        log.warning(
            "Each of the %d ranks gets the whole of its own dataset. To divide one dataset among "
            "them, pass reuse_dataset=True.",
            place.size,
        )

    has_tail = plan.sent is not plan.original
    total, lockstep = _total(dataset, plan, readers), round_robin and readers.size > 1
    endless = requirements.is_endless(plan, int(dataset.cardinality()))
    reading = Reading(
        readers, lockstep, job_name, trainer_id or "", _UNKNOWN if has_tail else total, endless
    )
    transfer = Transfer(tuple(plan.sent.specs), compression, plan.packing)
    source = announce(target, plan, Program(plan, transfer), transfer, reading)
    stream = Stream(source, transfer, reading)
    keras_epochs.install()
    if not has_tail:
        return FeedDataset(stream, dataset.element_spec, None, {}, stream.cardinality)
    cardinality = total if readers.size == 1 or total < 0 else _UNKNOWN
    return FeedDataset(
        stream, dataset.element_spec, plan.with_tail, plan.library, cardinality, tuned=True
    )


def explain(dataset: tf.data.Dataset) -> str:
    """Print what runs where and why, on a service of two workers, and return that text."""
    text = describe(make_plan(dataset, Setting(workers=2, packs=True)))
    print(text)
    return text


def _dispatcher_index(
    config: TfDataServiceConfig, place: Placement, shared: bool, is_size_known: bool
) -> int:
    if config.dispatchers > 1 and shared and place.size > 1:
        raise ConfigError(
            f"The {place.size} ranks can share a stream only through one dispatcher, and this "
            f"service has {config.dispatchers}. Start it with --dispatchers 1, or pass "
            "reuse_dataset=False."
        )
    return dispatcher_index(config, place.rank, place.size if is_size_known else None)


def _total(dataset: tf.data.Dataset, plan: Plan, readers: Placement) -> int:
    """The cardinality of an epoch over all ranks, where it is sure to be the local one."""
    local = int(dataset.cardinality())
    if not plan.is_sure_of(local):
        return _UNKNOWN
    if local == tf.data.INFINITE_CARDINALITY:
        return local
    # Ranks would stop at their share of an asserted count, and never see that it was too low.
    asserted = readers.size > 1 and any(is_a(n, "AssertCardinality") for n in walk(plan.original))
    hinted = tf.data.experimental.SHARD_HINT in plan.shards  # TensorFlow's count is then nonsense.
    exact = plan.setting.divided and not (plan.uneven or asserted or hinted)
    return local if exact else _UNKNOWN
