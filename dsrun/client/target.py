"""Where a rank sends its work: the service, its group of workers, and the rank's own place."""

from __future__ import annotations

import dataclasses
import os

from dsrun.client import ranks
from dsrun.config.discovery import resolve_config
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index
from dsrun.errors import ConfigError
from dsrun.net import pickles
from dsrun.net.calls import Connection
from dsrun.net.messages.status import DispatcherInfo, GetStatus
from dsrun.net.messages.trainers import NO_TENSORFLOW

ALONE = Placement(0, 1, "caller")


@dataclasses.dataclass(frozen=True)
class Target:
    """A trainer's rank at a service. `group` is the index of the workers that it uses."""

    config: TfDataServiceConfig
    group: int
    place: Placement = ALONE

    def find_dispatcher(self) -> tuple[DispatcherInfo, int]:
        """The group's dispatcher, and how many of its workers are up, or else 1."""
        with Connection(self.config) as connection:
            status = connection.call(GetStatus())
        up = sum((w.dispatcher, w.state) == (self.group, "up") for w in status.workers)
        for dispatcher in status.dispatchers:
            if dispatcher.index == self.group:
                return dispatcher, max(1, up)
        if self.config.dispatcher_side == "compute":
            raise ConfigError(NO_TENSORFLOW)
        raise ConfigError(
            "This service leaves its dispatchers to the trainers (--dispatcher-side training). "
            "Make this call, and read its dataset, inside "
            "`with dsrun.tf_data_service(config, rank):`."
        )


class LoaderTarget:
    """A loader's target, found anew at each use: Lightning makes its ranks after its loaders."""

    def __init__(
        self,
        given: TfDataServiceConfig | str | os.PathLike[str] | None,
        rank: int | None,
        size: int | None,
    ) -> None:
        self._rank, self._size = rank, size
        place = self._place()
        self.config = resolve_config(given)
        pickles.check_key(self.config.key)
        self._latest = self._at(place)

    def find(self) -> Target:
        """Once a process group has been destroyed, the rank that it gave stays."""
        if ranks.is_size_known(None):
            self._latest = self._at(self._place())
        return self._latest

    def _place(self) -> Placement:
        place = ranks.resolve(self._rank, self._size)
        if place.rank and not ranks.is_size_known(self._size):
            raise ConfigError("Ranks that divide the data must know how many they are. Pass size.")
        return place

    def _at(self, place: Placement) -> Target:
        size = place.size if ranks.is_size_known(self._size) else None
        return Target(self.config, dispatcher_index(self.config, place.rank, size), place)
