"""send_to_data_service and explain."""

from __future__ import annotations

import dataclasses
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
from dsrun.frameworks.tensorflow.plan import order, requirements, resuming
from dsrun.frameworks.tensorflow.plan.explain import describe
from dsrun.frameworks.tensorflow.plan.operations import is_a
from dsrun.frameworks.tensorflow.plan.plan import Plan, Reader, Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer import arguments, keras_epochs
from dsrun.frameworks.tensorflow.trainer.resuming.dataset import SentDataset
from dsrun.frameworks.tensorflow.trainer.resuming.feed import ResumableFeed
from dsrun.frameworks.tensorflow.trainer.sender import Sender
from dsrun.frameworks.tensorflow.trainer.stream import Reading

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
    ordered: bool | None = None,
) -> tf.data.Dataset:
    """Run `dataset` on the service's workers, and return a dataset that reads the result.

    That dataset also has `state_dict` and `load_state_dict`, and tf.train.Checkpoint can hold it.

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
        ordered: Whether elements come in the local order. By default they do wherever the
            program could tell. With False, a batch may also hold other examples than locally.

    Raises:
        PipelineError: The service can't give the same data as the local pipeline.
        ConfigError: An argument or the config file is wrong.
        ServiceUnavailableError: The service does not answer.
    """
    divided = arguments.is_divided(processing_mode)
    compression = arguments.compression_of(compression)
    arguments.check_names(job_name, trainer_id, round_robin)
    unordered_by = arguments.check_ordered(ordered, divided, trainer_id)
    place = ranks.resolve(rank, size)
    shared = not trainer_id and (reuse_dataset or job_name is not None)
    if shared and place.rank and not ranks.is_size_known(size):
        raise ConfigError("Ranks that share a stream must know how many they are. Pass size.")
    config = resolve_config(compute_config)
    index = _dispatcher_index(config, place, shared, ranks.is_size_known(size))
    target = Target(config, index, place)

    readers = place if shared else ALONE
    serving, packs = target.find_dispatcher()[1], not trainer_id  # A sweep takes them in turn.
    workers = max(serving, least := target.least_to_plan_for())
    lockstep = round_robin and readers.size > 1
    launch = ranks.launch_with_partners(place)
    # Named jobs are most often groups that have nothing to do with each other.
    has_partners = launch is not None and (job_name is None or bool(ordered))
    reader = Reader(
        wish=ordered,
        place=readers if readers.size > 1 else None,
        lockstep=lockstep,
        has_partners=has_partners,
        binds_partners=has_partners and shared,
        workers=max(config.workers_per_dispatcher, least),
    )
    able = None if unordered_by else reader
    traces = divided and not trainer_id
    setting = Setting(workers, divided, optimize, config.key, packs, able, readers.size > 1, traces)
    setting = dataclasses.replace(setting, serving=serving)
    plan = make_plan(dataset, setting)
    if unordered_by and ordered is None and (wish := order.demanded(dataset)) and wish.is_kept:
        plan.warnings.append(f"With {unordered_by} no order is kept, although {wish.why}.")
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

    reading = Reading(
        readers,
        lockstep,
        job_name,
        trainer_id or "",
        total=_total(dataset, plan),
        is_asserted=any(is_a(node, "AssertCardinality") for node in walk(plan.sent)),
        endless=requirements.is_endless(plan, int(dataset.cardinality())),
        compression=compression,
        launch=launch if shared else None,
    )
    delivered = dataclasses.replace(reading, total=_UNKNOWN) if plan.has_tail else reading
    sender = Sender(dataset, target, setting, delivered)
    never = "its trainers don't wait for each other" if trainer_id else ""
    never = resuming.why_not(plan) if plan.has_tail else never
    first = sender.first(plan, is_shared=shared)
    feed = ResumableFeed(first, sender.again, lockstep=lockstep, never=never)
    keras_epochs.install()
    with_tail, library = (plan.with_tail, plan.library) if plan.has_tail else (None, {})
    sent = SentDataset(feed, dataset.element_spec, with_tail, library, _cardinality(plan, reading))
    for name, value in vars(dataset).items():  # Such as the class_names that Keras adds.
        if not (name.startswith("_") or hasattr(sent, name)):
            setattr(sent, name, value)
    return sent


def _cardinality(plan: Plan, reading: Reading) -> int:
    """Of this rank's dataset."""
    in_turns = plan.skeleton or (reading.lockstep and not plan.has_tail)
    is_certain = in_turns or reading.place.size == 1 or reading.total < 0
    return reading.turns() if is_certain else _UNKNOWN


def explain(dataset: tf.data.Dataset, *, ordered: bool | None = None) -> str:
    """Print what runs where and why, for one rank and two workers, and return that text."""
    arguments.check_ordered(ordered, True, None)
    setting = Setting(workers=2, packs=True, reader=Reader(ordered), traces=True, is_dry_run=True)
    text = describe(make_plan(dataset, setting))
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


def _total(dataset: tf.data.Dataset, plan: Plan) -> int:
    """The cardinality of an epoch over all ranks, where it is sure to be the local one."""
    local = int(dataset.cardinality())
    if not plan.is_sure_of(local):
        return _UNKNOWN
    if local == tf.data.INFINITE_CARDINALITY:
        return local
    hinted = tf.data.experimental.SHARD_HINT in plan.shards  # TensorFlow's count is then nonsense.
    exact = plan.setting.divided and not hinted
    return local if exact else _UNKNOWN
