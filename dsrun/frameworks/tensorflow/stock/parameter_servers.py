"""Feeds the workers of a ParameterServerStrategy.

They run graphs and no Python of the user's, so TensorFlow's own reader reads for them.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
import weakref
from typing import Any

import tensorflow as tf

from dsrun.client import target
from dsrun.client.streams.assignments import REFRESH_S
from dsrun.client.streams.lease import Job, Source
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index, resolve_config
from dsrun.errors import ConfigError, DsrunError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import requirements
from dsrun.frameworks.tensorflow.plan.planner import Setting, make_plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.stock.elements import StockTransfer
from dsrun.frameworks.tensorflow.trainer.stream import Reading, announce
from dsrun.net import losses, network
from dsrun.net.tensorflow_rpc import Dispatcher, NoAnswerError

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
    found = target.find(config, dispatcher_index(config, 0, size=1))
    with tf.device(private.local_cpu()):
        plan = make_plan(dataset, Setting(max(1, len(found.workers)), key=config.key))
        requirements.check_no_tail(plan, "a parameter-server strategy")
        for warning in plan.warnings:
            log.warning("%s", warning)
        stock = StockTransfer(tuple(plan.sent.specs))
        reading = Reading(by_tensorflow=True)
        source = announce(found, plan, Program(plan, stock), Transfer(stock.specs), reading)
    return PerWorkerDataset(coordinator, source, stock.metadata(), dataset.element_spec)


class PerWorkerDataset:
    def __init__(
        self, coordinator: Any, source: Source, metadata: bytes, element_spec: Any
    ) -> None:
        self._coordinator = coordinator
        self._source = source
        self._metadata = metadata
        self.element_spec = element_spec

    def __iter__(self) -> Any:
        """A new epoch, which stays open as long as the iterator is held."""
        job, hosts = Job(self._source), _worker_hosts()
        try:
            with tf.device(private.local_cpu()):
                job.open()
            job.past.open = False  # Its readers can't say where they were, so it can't be resumed.
            timeout_s = self._source.presence.config.timeout
            with Dispatcher.of(job.dispatcher, timeout_s) as dispatcher:
                dispatcher.register(job.key, job.graph, self._metadata)
                client = dispatcher.start(job.key, job.key)
            job.coordinator.call("hold", epoch=job.key, client=client)
            _admit(job, hosts)
            address, key, spec = job.dispatcher["address"], job.key, self.element_spec
            datasets = self._coordinator.create_per_worker_dataset(
                lambda: private.read_job(address, key, key, spec)
            )
            iterator = iter(datasets)
        except BaseException:
            job.close()
            raise
        weakref.finalize(iterator, job.close)
        tended = job, client, hosts, self._coordinator
        threading.Thread(target=_tend, args=tended, name="dsrun-job", daemon=True).start()
        return iterator


def _worker_hosts() -> set[str]:
    cluster = private.connected_cluster().as_dict()["worker"]
    addresses = cluster.values() if isinstance(cluster, dict) else cluster
    return {network.parted(address)[0] for address in addresses}


def _admit(job: Job, hosts: set[str]) -> None:
    """This process vouches for the strategy's workers, which never call dsrun themselves."""
    addresses = set()
    for host in hosts:
        with contextlib.suppress(OSError):  # A pod that is being replaced has no address.
            addresses |= {entry[4][0] for entry in socket.getaddrinfo(host, None)}
    job.coordinator.call("addresses", hosts=list(addresses))


def _tend(job: Job, client: int, hosts: set[str], coordinator: Any) -> None:
    """Watches for the strategy's workers, whose readers would wait for a dead service for ever."""
    try:
        _watch(job, client, hosts)
    except (DsrunError, ValueError) as error:  # gRPC raises ValueError on a closed channel.
        while not job.closed.wait(REFRESH_S / 4):
            private.fail_running_closures(coordinator, error)


def _watch(job: Job, client: int, hosts: set[str]) -> None:
    presence, told = job.source.presence, 0
    limit_s = presence.config.timeout - 3 * REFRESH_S
    dispatcher = job.own(Dispatcher.of(job.dispatcher, REFRESH_S))
    answered_at = time.monotonic()
    while not job.closed.wait(REFRESH_S):
        known = job.refresh()["losses"]
        for loss in known[told:]:
            log.warning("%s", losses.describe(loss))
        told = len(known)
        presence.check()
        _admit(job, hosts)  # A worker may come back under another address.
        try:
            dispatcher.tasks(client)  # Which keeps the job alive.
            answered_at = time.monotonic()
        except NoAnswerError:
            if time.monotonic() - answered_at > max(limit_s, 3 * REFRESH_S):
                raise
