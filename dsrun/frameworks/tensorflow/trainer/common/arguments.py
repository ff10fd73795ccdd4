"""Checks the arguments of send_to_data_service and dsrun.dds. A wrong one is a ConfigError."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dsrun.errors import ConfigError


def is_divided(mode: Any) -> bool:
    """Whether a processing_mode divides each epoch among the workers.

    If it does not, each worker runs all of the epoch.
    """
    policy = tf.data.experimental.service.ShardingPolicy
    if isinstance(mode, policy):  # Each policy but OFF asks for each element once.
        return mode is not policy.OFF
    if not isinstance(mode, str) or mode not in ("distributed_epoch", "parallel_epochs"):
        raise ConfigError(
            'processing_mode must be "distributed_epoch", "parallel_epochs" or a ShardingPolicy, '
            f"not {mode!r}."
        )
    return mode == "distributed_epoch"


def compression_of(compression: Any) -> str | None:
    """The compression's name in lower case, or None."""
    name = compression.lower() if isinstance(compression, str) else compression
    if name not in ("auto", "snappy", None):
        raise ConfigError(f'compression must be "auto", "snappy" or None, not {compression!r}.')
    return name


def check_names(job_name: Any, trainer_id: Any, round_robin: bool) -> None:
    """Check job_name and trainer_id, and that they go with the other arguments.

    Trainers with a trainer_id all read the same endless stream, each at its own pace. With
    round_robin, ranks take equally many elements of a shared stream.
    """
    for name, value in ("job_name", job_name), ("trainer_id", trainer_id):
        if value is not None and not (isinstance(value, str) and value):
            raise ConfigError(f"{name} must be a string that is not empty, not {value!r}.")
    if trainer_id and not job_name:
        raise ConfigError(
            "trainer_id needs a job_name, which names the stream that trainers share."
        )
    if trainer_id and round_robin:
        raise ConfigError(
            "trainer_id can't be combined with round_robin: its trainers don't wait for each "
            "other. Leave one of them out."
        )


def check_ordered(ordered: Any) -> None:
    if ordered is not None and not isinstance(ordered, bool):
        raise ConfigError(f"ordered must be True, False or None, not {ordered!r}.")


def obstacle_to_order(ordered: bool | None, divided: bool, trainer_id: str | None) -> str | None:
    """The argument that rules out an ordered stream, or None. With ordered=True that is an error.

    An ordered stream gives the elements of the local pipeline, in their local order. `divided` is
    the result of `is_divided`.
    """
    if divided and not trainer_id:
        return None
    obstacle = "trainer_id" if trainer_id else '"parallel_epochs"'
    if ordered:
        raise ConfigError(
            f"ordered=True can't be combined with {obstacle}, whose stream is not the local one. "
            "Leave one of them out."
        )
    return obstacle
