"""Which dispatcher a rank uses."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from dsrun.errors import ConfigError
from dsrun.protocol.config import TfDataServiceConfig, resolve_config


def index_for(config: TfDataServiceConfig, rank: int) -> int:
    if config.dispatchers == 1:
        return 0
    if not 0 <= rank < config.dispatchers:
        raise ConfigError(
            f"This service has {config.dispatchers} dispatchers, one for each rank, and this is "
            f"rank {rank}. Start it with as many --dispatchers as there are ranks, or with one."
        )
    return rank


@contextlib.contextmanager
def tf_data_service(
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None, rank: int
) -> Iterator[str]:
    """Give the address of this rank's dispatcher, for calling TensorFlow directly."""
    config = resolve_config(compute_config)
    dispatchers = config.compute_client(verbose=0).status()["dispatchers"]
    yield dispatchers[index_for(config, rank)]["address"]
