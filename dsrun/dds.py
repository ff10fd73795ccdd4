"""A replacement for `tml.reader.dds` of Twitter's the-algorithm-ml: change only the import.

It uses TensorFlow's own tf.data service, in which a dataset is registered with a *dispatcher* and
then read from the workers by its id. A process's *role* (dispatcher, worker, or none for a trainer)
comes from the platform's environment variables (see `config.roles`).
"""

from __future__ import annotations

import os
import secrets
import sys
from typing import TYPE_CHECKING, Any

from dsrun import logs
from dsrun.config import roles
from dsrun.config.discovery import resolve_config
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.net import network

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = [
    "distribute_from_dataset_id",
    "maybe_distribute_dataset",
    "maybe_start_dataset_service",
    "register_dataset",
]

# This is tf.data.AUTOTUNE, which a process that only serves should not import TensorFlow for.
_AUTOTUNE = -1


def maybe_start_dataset_service() -> None:
    """Serve this process's role, and exit when the service ends. With no role, return at once.

    Programs call this first and go on to train, which a process that has served must not do.
    """
    layout = roles.from_environment()
    if layout and layout.role:
        from dsrun.agent.role_main import run_role
        from dsrun.cli.options import JOURNAL_VARIABLE
        from dsrun.config.service_options import ServiceOptions
        from dsrun.process.signals import act_as_an_ordinary_process

        act_as_an_ordinary_process()
        logs.configure()
        work_dir = os.environ.get(JOURNAL_VARIABLE, "").strip() or None
        try:
            raise SystemExit(run_role(ServiceOptions(work_dir=work_dir)))
        finally:
            logs.drain(patiently=False)


def register_dataset(
    dataset: tf.data.Dataset, dataset_service: str, compression: str | None = "AUTO"
) -> tuple[str, str]:
    """Register a dataset from rank 0, and give every rank the same (dataset_id, job_name).

    The ranks are those of torch.distributed.
    """
    from dsrun.frameworks.tensorflow.trainer.stock import registered

    group = sys.modules.get("torch.distributed")
    if not (group and group.is_available() and group.is_initialized()):
        group = None
    outcome: list[Any] = [None, None]  # The result, or why there is none.
    try:
        if group is None or group.get_rank() == 0:
            _own_service()  # This has the service admit this user's connections.
            dataset_id = registered.register(dataset, dataset_service, compression)
            outcome[0] = dataset_id, secrets.token_hex(8)
    except Exception as error:
        outcome[1] = str(error)
        raise
    finally:
        if group:  # After a failure too, or the other ranks would wait here for ever.
            group.broadcast_object_list(outcome, src=0)
    if outcome[0] is None:
        raise ConfigError(f"Rank 0 could not register the dataset: {outcome[1]}")
    return outcome[0]


def distribute_from_dataset_id(
    dataset_service: str,
    dataset_id: str | bytes,
    job_name: str | None,
    compression: str | None = "AUTO",
    prefetch: int | None = _AUTOTUNE,
) -> tf.data.Dataset:
    """Reads a registered dataset in parallel_epochs mode, in which every worker runs all of it.

    `compression` is only checked for a valid value, since the registration has decided it.
    """
    from dsrun.frameworks.tensorflow.trainer.common import arguments
    from dsrun.frameworks.tensorflow.trainer.stock import registered

    arguments.compression_of(compression)
    config, address = _own_service() or (None, "")
    is_own = address.removeprefix("grpc://") == dataset_service.removeprefix("grpc://")
    # The config is of no use for a service other than the environment's.
    config = config if is_own else None
    return registered.read(dataset_service, dataset_id, job_name, config, prefetch)


def maybe_distribute_dataset(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Register and read, so that workers run one pipeline for all ranks.

    Where the environment names no service, the dataset is returned as it is.
    """
    if not (own := _own_service()):
        return dataset
    _, service = own
    return distribute_from_dataset_id(service, *register_dataset(dataset, service))


def _own_service() -> tuple[TfDataServiceConfig, str] | None:
    """The config of the service that the environment names, and its dispatcher's address.

    Returns None if it names none. TensorFlow's reader can't prove the service's key, so this call
    also starts, where one is needed, the thread that vouches for this user's connections.
    """
    if not (roles.from_environment() or os.environ.get(CONFIG_VARIABLE)):
        return None
    from dsrun.client.target import Target

    target = Target(resolve_config(None), 0)
    target.check_plain_text("dsrun.dds", [network.all_hosts()])
    return target.config, target.find_dispatcher()[0].address
