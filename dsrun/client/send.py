"""send_to_data_service and explain."""

from __future__ import annotations

import logging
import os
from typing import Any

import tensorflow as tf

from dsrun.client import dispatchers, files, ranks
from dsrun.client.stream import Stream
from dsrun.engine import keras_epochs
from dsrun.engine.graph import walk
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.source import ServiceDataset
from dsrun.engine.transfer import Transfer
from dsrun.errors import ConfigError
from dsrun.plan.explain import describe
from dsrun.plan.operations import is_a
from dsrun.plan.planner import Plan, Setting, make_plan
from dsrun.protocol.config import TfDataServiceConfig, resolve_config
from dsrun.protocol.placement import Placement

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
        compression: "auto", "snappy" or None.
        optimize: False turns the speed rewrites off, and no rule that keeps the data right.

    Raises:
        PipelineError: The service can't give the same data as the local pipeline.
        ConfigError: An argument or the config file is wrong.
        ServiceUnavailableError: The service does not answer.
    """
    divided, compress = _is_divided(processing_mode), _is_compressed(compression)
    if job_name is not None and not (isinstance(job_name, str) and job_name):
        raise ConfigError(f"job_name must be a string that is not empty, not {job_name!r}.")
    place = ranks.resolve(rank, size)
    shared = reuse_dataset or job_name is not None
    if shared and place.rank and not ranks.is_size_known(size):
        raise ConfigError("Ranks that share a stream must know how many they are. Pass size.")
    config = resolve_config(compute_config)
    status = config.compute_client(verbose=0).status()
    index = _dispatcher_index(config, place, shared)
    workers = [w for w in status["workers"] if (w["dispatcher"], w["state"]) == (index, "up")]

    readers = place if shared else Placement(0, 1, place.launcher)
    plan = make_plan(dataset, Setting(max(1, len(workers)), divided, readers.size > 1, optimize))
    for warning in plan.warnings:
        log.warning("%s", warning)
    if round_robin and not shared:
        log.warning("round_robin=True does nothing without reuse_dataset=True.")
    if not shared and place.size > 1 and place.rank == 0 and not plan.shards:
        log.warning(
            "Each of the %d ranks gets the whole of its own dataset. To divide one dataset among "
            "them, pass reuse_dataset=True.",
            place.size,
        )

    has_tail = plan.sent is not plan.original
    total = _total(dataset, plan, readers)
    transfer = Transfer(tuple(plan.sent.specs), compress, use_lane=optimize)
    stream = Stream(config, plan, transfer, readers, round_robin, _UNKNOWN if has_tail else total)
    with Dispatcher.of(status["dispatchers"][index], config.timeout) as dispatcher:
        files.check_readable(plan.paths, dispatcher, workers, config.timeout)
        stream.announce(index, dispatcher, f"name/{job_name}" if job_name else readers.job_id)
    keras_epochs.install()
    if not has_tail:
        return ServiceDataset(stream, dataset.element_spec, lambda n: n, {}, stream.cardinality)
    cardinality = total if readers.size == 1 or total < 0 else _UNKNOWN
    return ServiceDataset(stream, dataset.element_spec, plan.with_tail, plan.library, cardinality)


def explain(dataset: tf.data.Dataset) -> str:
    """Print what runs where and why, on a service of two workers, and return that text."""
    text = describe(make_plan(dataset, Setting(workers=2)))
    print(text)
    return text


def _is_divided(mode: Any) -> bool:
    policy = tf.data.experimental.service.ShardingPolicy
    if isinstance(mode, policy):  # The static policies also ask for each element once.
        return mode is not policy.OFF
    if not isinstance(mode, str) or mode not in ("distributed_epoch", "parallel_epochs"):
        raise ConfigError(
            'processing_mode must be "distributed_epoch", "parallel_epochs" or a ShardingPolicy, '
            f"not {mode!r}."
        )
    return mode == "distributed_epoch"


def _is_compressed(compression: Any) -> bool:
    name = compression.lower() if isinstance(compression, str) else compression
    if name not in ("auto", "snappy", None):
        raise ConfigError(f'compression must be "auto", "snappy" or None, not {compression!r}.')
    return name == "snappy"


def _dispatcher_index(config: TfDataServiceConfig, place: Placement, shared: bool) -> int:
    if config.dispatchers > 1 and shared and place.size > 1:
        raise ConfigError(
            "Ranks can share a stream only through one dispatcher, and this service has "
            f"{config.dispatchers}. Start it with --dispatchers 1, or leave out reuse_dataset."
        )
    return dispatchers.index_for(config, place.rank)


def _total(dataset: tf.data.Dataset, plan: Plan, readers: Placement) -> int:
    """The cardinality of an epoch over all ranks, where it is sure to be the local one."""
    local = int(dataset.cardinality())
    if local == tf.data.INFINITE_CARDINALITY:
        return local
    # Ranks would stop at their share of an asserted count, and never see that it was too low.
    asserted = readers.size > 1 and any(is_a(n, "AssertCardinality") for n in walk(plan.original))
    hinted = tf.data.experimental.SHARD_HINT in plan.shards  # TensorFlow's count is then nonsense.
    exact = plan.setting.divided and not (plan.uneven or asserted or hinted)
    return local if exact else _UNKNOWN
