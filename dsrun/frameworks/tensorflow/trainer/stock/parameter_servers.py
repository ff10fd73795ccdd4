"""Feeds the workers of a ParameterServerStrategy from the service.

The strategy's workers run graphs and no Python of the user's. So TensorFlow's own ("stock") reader
reads for them, from TensorFlow's own dispatcher and workers in the service. This module runs in the
*chief*, the process that has the ClusterCoordinator. That is not dsrun's own coordinator, the
service's central server, which is reached through a `lease`: the object that keeps an epoch open.

The service admits a connection only if it knows whose it is, and the strategy's workers can't prove
that, since they never call dsrun. So the chief answers for them, as their *witness*. It has a
worker read its host's table of sockets, and vouches for those that belong to that worker's own
user.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dsrun.client.streams.assignments import POLL_S
from dsrun.client.streams.membership import AnnouncedStream, EpochLease
from dsrun.client.target import Target
from dsrun.config import moves
from dsrun.config.discovery import resolve_config
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.transfer import StockTransfer, Transfer
from dsrun.frameworks.tensorflow.plan.common.plan import Setting, check_no_tail
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer.common.membership import ReadOptions
from dsrun.frameworks.tensorflow.trainer.unordered import UnorderedProgram, announce
from dsrun.net import callers, network
from dsrun.net.messages.access import Caller, User
from dsrun.net.messages.trainers import HoldStockJob, PollAssignments
from dsrun.net.tensorflow_rpc import DispatcherClient, NoAnswerError

log = logging.getLogger("dsrun")

_READ_MS = 2500  # How long a worker may take to read its host's table of sockets.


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
        check_no_tail(plan, "a parameter-server strategy")
        # `plan.modules` has the module of each operation that is not TensorFlow's own, or "".
        if packages := {module.partition(".")[0] or "MODULE" for module in plan.modules.values()}:
            plan.warnings.append(
                "This pipeline has operations of a library, which TensorFlow's own workers can't "
                f"load. The service must have been started with --import {min(packages)}."
            )
        for warning in plan.warnings:
            log.warning("%s", warning)
        stock = StockTransfer(tuple(plan.sent.specs))
        reading = ReadOptions(by_tensorflow=True)
        source = announce(
            target, plan, UnorderedProgram(plan, stock), Transfer(stock.specs), reading
        )
    return PerWorkerDataset(coordinator, source, stock.metadata(), dataset.element_spec)


class PerWorkerDataset:
    """A stream on the service that a strategy's workers share. Each iteration is one epoch."""

    def __init__(
        self, coordinator: Any, source: AnnouncedStream, metadata: bytes, element_spec: Any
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
            # TensorFlow's readers can't say where they were, so a restarted service can't resume
            # this epoch.
            lease.history.open = False
            config = self._source.session.config
            info = lease.epoch.dispatcher
            assert info
            # The epoch's key names both the dataset and the job. The chief joins that job as a
            # client that reads nothing, which keeps the job alive.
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
        threading.Thread(target=_guard_epoch, args=watched, name="dsrun-job", daemon=True).start()
        return iterator


def _vouch_for_workers(config: TfDataServiceConfig) -> None:
    """Answer the service's questions about who is calling from the strategy's hosts."""
    connect = functools.partial(moves.connect, config, waits=False)
    for host in strategy_hosts():
        callers.start_witness((config.key, *host.workers.values()), host, connect, config.timeout)


def _guard_epoch(lease: EpochLease, client: int, coordinator: Any) -> None:
    """Once the service fails, make the strategy's running functions fail too.

    The workers' readers would wait for a dead service for ever.
    """
    try:
        _watch_service(lease, client)
    except Exception as error:
        while not lease.closed.wait(POLL_S / 4):
            private.fail_running_closures(coordinator, error)


def _watch_service(lease: EpochLease, client: int) -> None:
    """Keep the epoch's job alive and log the data that faults lose, until the epoch is closed.

    `client` is the chief's id at the dispatcher. This raises if the service fails, or if the
    dispatcher has not answered for nearly the service's timeout.
    """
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


class StrategyHost:
    """A host by its `name` in the cluster, with the address of each of its workers by task."""

    is_here = False  # The chief does not take it for its own host. See Host in net.callers.

    def __init__(self, name: str, workers: dict[int, str]) -> None:
        self.name, self.workers = name, workers

    def addresses(self) -> list[str]:
        with contextlib.suppress(OSError):  # A pod that is being replaced has no address.
            return sorted({str(entry[4][0]) for entry in socket.getaddrinfo(self.name, None)})
        return []

    def users_of(self, asked: Sequence[Caller]) -> list[User | None]:
        """The user to vouch for, for each of these connections from this host.

        That is the chief's own user if the socket belongs to the user that the host's worker runs
        as, and None otherwise. The first worker on the host that answers is used.
        """
        for task, address in self.workers.items():
            with contextlib.suppress(tf.errors.OpError):  # That worker is down.
                status, rows = _read_proc_files(task, address)
                # The second number on this line is the effective user id.
                own = next(int(line.split()[2]) for line in status if line.startswith("Uid:"))
                uids = callers.uids_of(asked, rows.copy)
                return [callers.this_user() if uid == own else None for uid in uids]
        return [None] * len(asked)


def strategy_hosts() -> list[StrategyHost]:
    """The hosts of the workers in the cluster that this process is connected to."""
    cluster = private.connected_cluster()
    by_name: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for task in cluster.task_indices("worker"):
        address = cluster.task_address("worker", task)
        by_name[network.parse_address(address)[0]][task] = address
    return [StrategyHost(*pair) for pair in by_name.items()]


def _read_proc_files(task: int, address: str) -> list[list[str]]:
    """Have a worker read the lines of its own status, and of its host's tables of TCP sockets.

    It takes a session of its own, since the strategy's may be waiting for this very connection.
    """
    device = f"/job:worker/task:{task}"
    with tf.Graph().as_default() as graph, graph.device(f"{device}/device:CPU:0"):
        files = "/proc/self/status", tf.io.matching_files("/proc/net/tcp*")
        lines = [tf.data.TextLineDataset(f).batch(2**30).get_single_element() for f in files]
    settings = tf.compat.v1.ConfigProto(
        device_filters=[device], isolate_session_state=True, operation_timeout_in_ms=_READ_MS
    )
    session = tf.compat.v1.Session(f"grpc://{address}", graph, settings)
    with contextlib.closing(session):
        return [[line.decode("latin-1") for line in some] for some in session.run(lines)]
