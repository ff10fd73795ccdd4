"""The dispatcher and the workers that a rank sends its pipelines to."""

from __future__ import annotations

import dataclasses
from typing import Any

from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError

ALONE = Placement(0, 1, "caller")


@dataclasses.dataclass(frozen=True)
class Target:
    """`dispatcher` and `workers` are entries of the status document."""

    config: TfDataServiceConfig
    dispatcher: dict[str, Any]
    workers: list[dict[str, Any]]
    place: Placement


def find(config: TfDataServiceConfig, index: int, place: Placement = ALONE) -> Target:
    status = config.compute_client(verbose=0).status()
    for dispatcher in status["dispatchers"]:
        if dispatcher["index"] == index:
            up = [w for w in status["workers"] if (w["dispatcher"], w["state"]) == (index, "up")]
            return Target(config, dispatcher, up, place)
    raise ConfigError(
        "This service leaves its dispatchers to the trainers (--dispatcher-side training). Make "
        "this call, and read its dataset, inside `with dsrun.tf_data_service(config, rank):`."
    )
