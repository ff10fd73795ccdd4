"""The hosts of a strategy's workers, which never call dsrun, so that their chief vouches for them.

It has a worker read its host's table of sockets, and vouches for those of that worker's own user.
"""

from __future__ import annotations

import collections
import contextlib
import socket
from collections.abc import Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.net import callers, network
from dsrun.net.messages.access import Caller, User

_READ_MS = 2500


class StrategyHost:
    """A host by its `name` in the cluster, with the address of each of its workers by task."""

    is_here = False

    def __init__(self, name: str, workers: dict[int, str]) -> None:
        self.name, self.workers = name, workers

    def addresses(self) -> list[str]:
        with contextlib.suppress(OSError):  # A pod that is being replaced has no address.
            return sorted({str(entry[4][0]) for entry in socket.getaddrinfo(self.name, None)})
        return []

    def users_of(self, asked: Sequence[Caller]) -> list[User | None]:
        for task, address in self.workers.items():
            with contextlib.suppress(tf.errors.OpError):  # That worker is down.
                status, rows = _read(task, address)
                own = next(int(line.split()[2]) for line in status if line.startswith("Uid:"))
                uids = callers.uids_of(asked, rows.copy)
                return [callers.this_user() if uid == own else None for uid in uids]
        return [None] * len(asked)


def strategy_hosts() -> list[StrategyHost]:
    cluster = private.connected_cluster()
    by_name: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for task in cluster.task_indices("worker"):
        address = cluster.task_address("worker", task)
        by_name[network.parted(address)[0]][task] = address
    return [StrategyHost(*pair) for pair in by_name.items()]


def _read(task: int, address: str) -> list[list[str]]:
    """The lines of the worker's status, and of its host's tables.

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
