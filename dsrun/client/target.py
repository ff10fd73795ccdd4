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

    @staticmethod
    def of_loader(
        given: TfDataServiceConfig | str | os.PathLike[str] | None,
        rank: int | None,
        size: int | None,
    ) -> Target:
        place, is_size_known = ranks.resolve(rank, size), ranks.is_size_known(size)
        if place.rank and not is_size_known:
            raise ConfigError("Ranks that divide the data must know how many they are. Pass size.")
        config = resolve_config(given)
        pickles.check_key(config.key)
        group = dispatcher_index(config, place.rank, place.size if is_size_known else None)
        return Target(config, group, place)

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
