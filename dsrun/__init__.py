"""Run tf.data pipelines on a service of CPU workers, and feed trainers from it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dsrun.errors import ConfigError, DsrunError, PipelineError, ServiceUnavailableError

if TYPE_CHECKING:
    from dsrun.client.send import explain, send_to_data_service
    from dsrun.protocol.config import TfDataServiceConfig

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "DsrunError",
    "PipelineError",
    "ServiceUnavailableError",
    "TfDataServiceConfig",
    "explain",
    "send_to_data_service",
]

# Loaded on first use: TensorFlow takes seconds to import, and the launcher never needs it.
_HOMES = {
    "TfDataServiceConfig": "dsrun.protocol.config",
    "explain": "dsrun.client.send",
    "send_to_data_service": "dsrun.client.send",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dsrun' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
