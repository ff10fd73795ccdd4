"""Where a trainer rank sends its work: the service, its group of workers, and its own place.

A service's workers are divided into *groups*, one for each of TensorFlow's dispatchers, and each
rank uses one group. A rank's *place* is its number and the number of ranks. The *coordinator* is
the part of the service that answers these questions. It can move to another host if its own is
lost.
"""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Collection, Iterable

from dsrun.client import ranks
from dsrun.config import moves
from dsrun.config.discovery import resolve_config
from dsrun.config.placement import Placement
from dsrun.config.polling import POLL_S
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.config.service_options import GetOptions
from dsrun.errors import ConfigError
from dsrun.net import network, pickles, routes
from dsrun.net.messages import Call, Reply
from dsrun.net.messages.status import DispatcherInfo, GetStatus
from dsrun.net.messages.trainers import NO_TENSORFLOW

ALONE = Placement(0, 1, "caller")
# The most workers that are planned for before they exist. A plan for more would divide even a long
# list of files by record and not by file, so that each worker reads all files.
_ELASTIC_PLAN = 8


@dataclasses.dataclass(frozen=True)
class Target:
    """A trainer's rank at a service. `group` is the index of the workers that it uses."""

    config: TfDataServiceConfig
    group: int
    place: Placement = ALONE

    def find_dispatcher(self) -> tuple[DispatcherInfo, int]:
        """Ask for the group's TensorFlow dispatcher, and for how many of its workers are up.

        That number is at least 1. Raises ConfigError if the service has no dispatcher for this
        trainer.
        """
        deadline = time.monotonic() + self.config.timeout
        while (status := self._ask(GetStatus())).state == "starting" and not status.dispatchers:
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_S)  # The coordinator has just moved, or been started again.
        up = sum((w.dispatcher, w.state) == (self.group, "up") for w in status.workers)
        for dispatcher in sorted(status.dispatchers, key=lambda each: each.index != self.group):
            # The group's own comes first. After the coordinator has moved, a group with no rank
            # left borrows another's, unless dispatchers run inside the trainers.
            if dispatcher.index == self.group or self.config.dispatcher_side == "compute":
                return dispatcher, max(1, up)
        if self.config.dispatcher_side == "compute":
            raise ConfigError(NO_TENSORFLOW)
        raise ConfigError(
            "This service leaves its dispatchers to the trainers (--dispatcher-side training). "
            "Make this call, and read its dataset, inside "
            "`with dsrun.tf_data_service(config, rank):`."
        )

    def least_to_plan_for(self) -> int:
        """The fewest workers that a pipeline should be divided for, however many are up now.

        A plan for one worker might leave those that an elastic service adds without work.
        """
        most = self._ask(GetOptions()).most_workers or 1
        return min(-(-most // self.config.dispatchers), _ELASTIC_PLAN)

    def check_plain_text(self, reader: str, hosts: Iterable[Collection[str]]) -> None:
        """Raise ConfigError if --encrypt keeps one of these hosts from using TensorFlow's gRPC.

        That is not encrypted, so it is allowed only within one host, or from an address of --allow.
        Each of `hosts` holds one host's addresses. `reader` names what reads there, for the
        message.
        """
        if not (options := self._ask(GetOptions())).encrypt:
            return
        status = self._ask(GetStatus())
        is_all_here = all(map(routes.is_here, [*status.dispatchers, *status.workers]))
        own = set(network.all_hosts())
        for addresses in hosts:
            outward = sorted(host for host in addresses if not network.is_loopback(host))
            if is_all_here and own.issuperset(outward):
                continue
            if not any(network.covers(options.allow, host) for host in outward or own):
                raise ConfigError(
                    f"{reader} reads with TensorFlow's own gRPC, which is plain text, and this "
                    f"service has --encrypt. Use send_to_data_service, or start the service with "
                    f"--allow for the readers' addresses ({', '.join(outward) or 'this host'}) to "
                    "leave their traffic unencrypted, or without --encrypt."
                )

    def _ask(self, question: Call[Reply]) -> Reply:
        """Make one call to the coordinator, on a connection of its own."""
        with moves.connect(self.config) as connection:
            return connection.call(question)


class LoaderTarget:
    """Finds a loader's `Target` anew at each use.

    The rank may not be known when the loader is made: Lightning starts its ranks after its loaders.
    """

    def __init__(
        self,
        given: TfDataServiceConfig | str | os.PathLike[str] | None,
        rank: int | None,
        size: int | None,
    ) -> None:
        self._rank, self._size = rank, size
        place = self._place()
        self.config = resolve_config(given)
        # A loader sends pickles, which must be signed with a key.
        pickles.check_key(self.config.key)
        self._latest = self._at(place)

    def find(self) -> Target:
        """The target for this process's present rank.

        Once a process group has been destroyed, the rank that it gave stays.
        """
        if ranks.is_size_known(None):
            self._latest = self._at(self._place())
        return self._latest

    def _place(self) -> Placement:
        """This process's rank and size. Raises ConfigError for a rank above 0 with no size."""
        place = ranks.resolve(self._rank, self._size)
        if place.rank and not ranks.is_size_known(self._size):
            raise ConfigError("Ranks that divide the data must know how many they are. Pass size.")
        return place

    def _at(self, place: Placement) -> Target:
        """The target for a rank, with the group of workers that serves it."""
        size = place.size if ranks.is_size_known(self._size) else None
        return Target(self.config, dispatcher_index(self.config, place.rank, size), place)
