"""Run input pipelines on a service of CPU workers, and feed trainers from it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dsrun.errors import ConfigError, DsrunError, PipelineError, ServiceUnavailableError

if TYPE_CHECKING:
    from dsrun.agent.training_side import tf_data_service
    from dsrun.cli.start import start
    from dsrun.config.service_config import TfDataServiceConfig
    from dsrun.frameworks.numpy.trainer import DataLoader
    from dsrun.frameworks.shards.trainer import from_shards
    from dsrun.frameworks.tensorflow.trainer.send import explain, send_to_data_service
    from dsrun.frameworks.tensorflow.trainer.stock.parameter_servers import per_worker_dataset

__version__ = "0.3.0"

__all__ = [
    "ConfigError",
    "DataLoader",
    "DsrunError",
    "PipelineError",
    "ServiceUnavailableError",
    "TfDataServiceConfig",
    "explain",
    "from_shards",
    "per_worker_dataset",
    "send_to_data_service",
    "start",
    "tf_data_service",
]

# Loaded on first use: TensorFlow takes seconds to import, and the launcher never needs it.
_HOMES = {
    "DataLoader": "dsrun.frameworks.numpy.trainer",
    "TfDataServiceConfig": "dsrun.config.service_config",
    "explain": "dsrun.frameworks.tensorflow.trainer.send",
    "from_shards": "dsrun.frameworks.shards.trainer",
    "per_worker_dataset": "dsrun.frameworks.tensorflow.trainer.stock.parameter_servers",
    "send_to_data_service": "dsrun.frameworks.tensorflow.trainer.send",
    "start": "dsrun.cli.start",
    "tf_data_service": "dsrun.agent.training_side",
}


def __getattr__(name: str) -> Any:
    """Imports a public name, or the submodule `dds` or `torch`, when it is first used."""
    if name in ("dds", "torch"):
        return importlib.import_module(f"dsrun.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'dsrun' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
