"""Datasets that one process registers with a dispatcher, and that others read by id."""

from __future__ import annotations

import itertools
import logging
import secrets
import weakref

import tensorflow as tf

from dsrun.client import ranks
from dsrun.client.session import TrainerSession
from dsrun.client.target import Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node
from dsrun.frameworks.tensorflow.graph.stock_transfer import StockTransfer
from dsrun.frameworks.tensorflow.plan import requirements
from dsrun.frameworks.tensorflow.plan.plan import Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.stock.reader import StockJob, StockReader
from dsrun.frameworks.tensorflow.trainer import arguments
from dsrun.frameworks.tensorflow.trainer.dataset import FeedDataset
from dsrun.net.tensorflow_rpc import DispatcherClient

log = logging.getLogger("dsrun")

_TIMEOUT_S = 60.0


def register(dataset: tf.data.Dataset, service: str, compression: str | None) -> str:
    """Returns the dataset's id. The graph needs nothing of dsrun, so any tf.data service does."""
    plan = make_plan(dataset, Setting(workers=1, divided=False))
    requirements.check_no_python(plan)
    for warning in plan.warnings:
        log.warning("%s", warning)
    compress = arguments.compression_of(compression) == "snappy"
    transfer = StockTransfer(tuple(plan.sent.specs), compress)
    dataset_id = f"dsrun-{secrets.token_hex(12)}"
    graph = Program(plan, transfer).for_epoch(dataset_id, 0, plan.seeds)
    endless = requirements.is_endless(plan, int(dataset.cardinality()))
    metadata = transfer.metadata(dataset.element_spec, endless=endless)
    with DispatcherClient(service.removeprefix("grpc://"), _TIMEOUT_S) as dispatcher:
        dispatcher.register(dataset_id, graph, metadata)
    return dataset_id


def read(
    service: str,
    dataset_id: str | bytes,
    job_name: str | None,
    config: TfDataServiceConfig | None,
    prefetch: int | None,
) -> tf.data.Dataset:
    """`config` is the service's own, where it is dsrun's and known."""
    address, timeout_s = service.removeprefix("grpc://"), config.timeout if config else _TIMEOUT_S
    value = tf.get_static_value(dataset_id) if tf.is_tensor(dataset_id) else dataset_id
    name = value.decode() if isinstance(value, bytes) else str(value)
    with DispatcherClient(address, timeout_s) as dispatcher:
        compressed, element_spec, cardinality = private.parse_metadata(dispatcher.metadata(name))
    if element_spec is None:
        raise ConfigError(
            f"The dataset {name} was registered without its element spec. Register it eagerly, "
            "with dsrun.dds.register_dataset."
        )
    transfer = StockTransfer(tuple(private.flat_specs(element_spec)), compressed)
    endless = cardinality == tf.data.INFINITE_CARDINALITY
    feed = _StockFeed(StockJob(address, name, transfer, endless, timeout_s), job_name, config)

    def with_tail(node: Node) -> Node:
        return node if prefetch is None else stages.prefetched(node, prefetch)

    return FeedDataset(feed, element_spec, with_tail, {}, tf.data.UNKNOWN_CARDINALITY)


class _StockFeed:
    """Opens each repetition of a job on a dispatcher."""

    def __init__(self, job: StockJob, name: str | None, config: TfDataServiceConfig | None) -> None:
        self.transfer = job.transfer
        self._job = job
        self._name = name
        self._epochs = itertools.count()
        self._session: TrainerSession | None = None
        if config:
            self._session = TrainerSession(Target(config, 0, ranks.resolve(None, None)), name or "")
            self.meter = self._session.meter
            weakref.finalize(self, self._session.close)

    def open(self) -> StockReader:
        epoch = next(self._epochs)
        name, repetition = (self._name, epoch) if self._name else (secrets.token_hex(12), 0)
        return StockReader(self._job, name, repetition, epoch, self._session)

    def share_evenly(self) -> int:
        return tf.data.UNKNOWN_CARDINALITY
