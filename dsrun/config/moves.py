"""Finds a service's coordinator after another rank has taken it over.

The *coordinator* is the server that manages a service, and it runs in one of the service's
processes, its *ranks*. If that rank is lost, the launcher may appoint another, which is a *move*.

The new coordinator has the same key, and a new service id. It rewrites the config file, and also
answers on the port of its rank's worker, so that a process which can't see that file finds it too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence

from dsrun.bounded import BoundedDict
from dsrun.config.configfile import MissingFileError
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import calls, network
from dsrun.net.calls import Connection, Service
from dsrun.net.messages.status import GetStatus, WorkerInfo

_log = logging.getLogger(__name__)

_ATTEMPT_S, _LONGEST_ATTEMPT_S = 2.0, 8.0  # The least and the most time for one try to connect.
_RETRY_S = 0.1
_NOTICE_S = 5.0
# The launcher appoints the lowest rank that is left. So it is enough to remember the ports of the
# first _RANKS_EACH ranks on each host, and _MOST_PORTS in all.
_RANKS_EACH, _MOST_PORTS = 2, 12


@dataclasses.dataclass
class _Whereabouts:
    """Where to look for one service: a function that reads its file, and its workers' ports."""

    read: Callable[[], Service] | None = None
    ports: Sequence[tuple[str, int]] = ()


_trails: BoundedDict[bytes, _Whereabouts] = BoundedDict(1000)  # By key.


def _whereabouts(service: Service) -> _Whereabouts:
    if (known := _trails.get(service.key)) is None:
        known = _trails[service.key] = _Whereabouts()
    return known


def note_file(service: Service, read: Callable[[], Service]) -> None:
    """Remembers how to read the service's config file again."""
    _whereabouts(service).read = read


def note_workers(service: Service, workers: Sequence[WorkerInfo]) -> None:
    """Remembers the ports of the workers whose ranks are likeliest to become the coordinator."""
    by_host: dict[str, list[tuple[str, int]]] = {}
    for worker in sorted(workers, key=lambda worker: worker.rank):
        by_host.setdefault(worker.host, []).append(network.parse_address(worker.address))
    ports = [port for own in by_host.values() for port in own[:_RANKS_EACH]]
    _whereabouts(service).ports = ports[:_MOST_PORTS] or _whereabouts(service).ports


def on_file(service: Service) -> Service | None:
    """The service's config as its file has it now. None if that is unknown, gone or another's."""
    with contextlib.suppress(ConfigError):
        if (read := _whereabouts(service).read) and (now := read()).key == service.key:
            return now
    return None


def has_ended(service: Service) -> bool:
    """Whether the service is over, so that waiting for a new coordinator is pointless.

    It is if its file is gone or has another key, since a move never removes the file. With no file
    to read, it is if no worker's port is known either.
    """
    known = _whereabouts(service)
    try:
        return known.read().key != service.key if known.read else not known.ports
    except ConfigError as error:
        return isinstance(error, MissingFileError)


def find(service: Service, connect_timeout_s: float | None = None) -> Connection:
    """Connects to the coordinator, with one try at every place where it may be now."""
    listed = (on_file(service) or service).addresses.values()
    elsewhere = [*(address for some in listed for address in some), *_whereabouts(service).ports]
    return Connection(service, connect_timeout_s, elsewhere if service.may_move else ())


def connect(service: Service, *, waits: bool = True) -> Connection:
    """Connects to the coordinator, wherever it is.

    If `waits` is set, this keeps trying for the service's timeout, so that a new coordinator has
    time to come up. Otherwise it looks in each place once, and gives them all of that time.
    """
    if not service.may_move:
        return Connection(service)
    start, attempt_s, has_warned = time.monotonic(), min(_ATTEMPT_S, service.timeout), False
    with contextlib.suppress(ServiceUnavailableError):
        return Connection(service, attempt_s)
    while True:
        left_s = start + service.timeout - time.monotonic()
        try:
            return find(service, max(min(attempt_s, left_s) if waits else left_s, _RETRY_S))
        except ServiceUnavailableError:
            waited_s = time.monotonic() - start
            if not waits or waited_s >= service.timeout or has_ended(service):
                raise
        if waited_s > _NOTICE_S and not has_warned:
            has_warned = True
            _log.warning("Waiting for the dsrun service %s to answer.", service.service_id)
        # The tries get longer as the wait goes on.
        attempt_s = min(max(attempt_s, waited_s / 2), _LONGEST_ATTEMPT_S)
        time.sleep(_RETRY_S)


def move_detector(
    service: Service, connection: Connection, service_id: str
) -> Callable[[], None] | None:
    """A function to call while a reply on `connection` is overdue. None if the service can't move.

    The function looks for a coordinator at another address, with an id other than `service_id`. If
    it finds one, it ends all of this process's connections to the old address.
    """

    def leave_if_moved() -> None:
        # A host that is cut off closes nothing. Only a successor's answer shows that it is lost.
        with contextlib.suppress(ServiceUnavailableError), find(service, _ATTEMPT_S) as other:
            is_elsewhere = other.address != connection.address
            if is_elsewhere and other.call(GetStatus()).service_id != service_id:
                calls.abandon(service.key, connection.address)

    return leave_if_moved if service.may_move else None
