"""Feeds the workers of a ParameterServerStrategy.

They run graphs and no Python of the user's, so TensorFlow's own reader reads for them.
"""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
import weakref
from typing import Any

import tensorflow as tf

from dsrun.client.streams.assignments import POLL_S
from dsrun.client.streams.lease import EpochLease, Source
from dsrun.client.target import Target
from dsrun.config import moves
from dsrun.config.discovery import resolve_config
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.stock_transfer import StockTransfer
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import requirements
from dsrun.frameworks.tensorflow.plan.plan import Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.stock.strategy_hosts import strategy_hosts
from dsrun.frameworks.tensorflow.trainer.stream import Reading, announce
from dsrun.net import witness
from dsrun.net.messages.trainers import HoldStockJob, PollAssignments
from dsrun.net.tensorflow_rpc import DispatcherClient, NoAnswerError

log = logging.getLogger("dsrun")


def per_worker_dataset(
    coordinator: tf.distribute.coordinator.ClusterCoordinator,
    dataset: tf.data.Dataset,
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
) -> PerWorkerDataset:
    """Run `dataset` on the service, as one stream that the strategy's workers share.

    Use the result as that of `coordinator.create_per_worker_dataset`: pass `iter()` of it to
    `coordinator.schedule`.
    """
    if not isinstance(coordinator, tf.distribute.coordinator.ClusterCoordinator):
        raise ConfigError(f"Expected a ClusterCoordinator, not a {type(coordinator).__name__}.")
    config = resolve_config(compute_config)
    target = Target(config, dispatcher_index(config, 0, size=1))
    _, workers = target.find_dispatcher()
    hosts = filter(None, (host.addresses() for host in strategy_hosts()))
    target.check_plain_text("A parameter-server strategy", hosts)
    with tf.device(private.local_cpu()):
        plan = make_plan(dataset, Setting(workers, key=config.key))
        requirements.check_no_tail(plan, "a parameter-server strategy")
        if packages := {module.partition(".")[0] or "MODULE" for module in plan.modules.values()}:
            plan.warnings.append(
                "This pipeline has operations of a library, which TensorFlow's own workers can't "
                f"load. The service must have been started with --import {min(packages)}."
            )
        for warning in plan.warnings:
            log.warning("%s", warning)
        stock = StockTransfer(tuple(plan.sent.specs))
        reading = Reading(by_tensorflow=True)
        source = announce(target, plan, Program(plan, stock), Transfer(stock.specs), reading)
    return PerWorkerDataset(coordinator, source, stock.metadata(), dataset.element_spec)


class PerWorkerDataset:
    """A stream on the service that a strategy's workers share. Each iteration is one epoch."""

    def __init__(
        self, coordinator: Any, source: Source, metadata: bytes, element_spec: Any
    ) -> None:
        self._coordinator = coordinator
        self._source = source
        self._metadata = metadata
        self.element_spec = element_spec

    def __iter__(self) -> Any:
        """A new epoch, which stays open as long as the iterator is held."""
        lease = EpochLease(self._source)
        try:
            with tf.device(private.local_cpu()):
                lease.open()
            lease.history.open = (
                False  # Its readers can't say where they were, so it can't be resumed.
            )
            config = self._source.session.config
            info = lease.epoch.dispatcher
            assert info
            with DispatcherClient.of(info, config, config.timeout) as dispatcher:
                dispatcher.register(lease.epoch.key, lease.graph, self._metadata)
                client = dispatcher.start(lease.epoch.key, lease.epoch.key)
            lease.coordinator.call(HoldStockJob(lease.epoch.key, client))
            _vouch_for_workers(config)
            address, key, spec = info.address, lease.epoch.key, self.element_spec
            datasets = self._coordinator.create_per_worker_dataset(
                lambda: private.read_job(address, key, key, spec)
            )
            iterator = iter(datasets)
        except BaseException:
            lease.close()
            raise
        weakref.finalize(iterator, lease.close)
        watched = lease, client, self._coordinator
        threading.Thread(target=_guard, args=watched, name="dsrun-job", daemon=True).start()
        return iterator


def _vouch_for_workers(config: TfDataServiceConfig) -> None:
    connect = functools.partial(moves.connect, config, waits=False)
    for host in strategy_hosts():
        witness.begin((config.key, *host.workers.values()), host, connect, config.timeout)


def _guard(lease: EpochLease, client: int, coordinator: Any) -> None:
    """Watches for the strategy's workers, whose readers would wait for a dead service for ever."""
    try:
        _watch(lease, client)
    except Exception as error:
        while not lease.closed.wait(POLL_S / 4):
            private.fail_running_closures(coordinator, error)


def _watch(lease: EpochLease, client: int) -> None:
    session, logged = lease.source.session, -1
    limit_s = session.config.timeout - 3 * POLL_S
    assert lease.epoch.dispatcher
    dispatcher = lease.own(DispatcherClient.of(lease.epoch.dispatcher, session.config, POLL_S))
    answered_at = time.monotonic()
    while not lease.closed.wait(POLL_S):
        poll = PollAssignments(lease.epoch.key, lease.epoch.reader)
        for number, loss in lease.coordinator.call(poll).losses.items():
            if number > logged:
                logged = number
                log.warning("%s", loss.describe())
        session.check()
        try:
            dispatcher.tasks(client)  # Which keeps the job alive.
            answered_at = time.monotonic()
        except NoAnswerError:
            if time.monotonic() - answered_at > max(limit_s, 3 * POLL_S):
                raise
