"""Stands in for `tml.reader.dds` of Twitter's the-algorithm-ml: change only the import."""

from __future__ import annotations

from dsrun import logs
from dsrun.protocol import roles
from dsrun.service.options import ServiceOptions
from dsrun.service.serving import run_role

__all__ = ["maybe_start_dataset_service"]


def maybe_start_dataset_service() -> None:
    """Serve this process's role, and exit when the service ends. With no role, return at once.

    Programs call this first and go on to train, which a process that has served must not do.
    """
    layout = roles.from_environment()
    if layout and layout.role:
        logs.configure()
        raise SystemExit(run_role(ServiceOptions()))
