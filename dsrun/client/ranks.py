"""Finds a trainer's rank, and the number of ranks (its size), from arguments or the launch."""

from __future__ import annotations

import operator
import sys
from typing import Any

from dsrun.config import placement
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError


def resolve(rank: int | None, size: int | None) -> Placement:
    """Fill in the rank and size that the caller left out.

    They come from a running framework, or else from the launcher's environment. With neither, the
    rank is 0.
    """
    launched = placement.from_environment()
    found_rank, found_size = _rank_and_size(launched) or (0, None)
    rank = found_rank if rank is None else _whole("rank", rank)
    size = found_size if size is None else _whole("size", size)
    # Horovod's helper for the data service takes a rank without a size. Only ranks that share data
    # need the true size, so the smallest one that has this rank will do.
    if size is None:
        size = rank + 1
    if not 0 <= rank < size:
        raise ConfigError(
            f"rank={rank} is outside a run of size={size}. Ranks count from 0 to size - 1."
        )
    if launched and (launched.rank, launched.size) == (rank, size):
        return launched
    return Placement(rank, size, "caller")  # The last field says where the numbers come from.


def launch_with_partners(place: Placement) -> str | None:
    """The id of this process's launch, if that has more processes than `place` has ranks.

    Several processes then give the same rank, as under model parallelism. The id is "" for a launch
    that has none, and the result is None if there are no such processes.
    """
    launched = placement.from_environment()
    found = _rank_and_size(launched)
    if not found or found[1] <= place.size:
        return None
    return launched.job_id if launched else ""


def is_size_known(size: int | None) -> bool:
    """Whether the number of ranks was given, or a framework or the launcher tells it."""
    return size is not None or bool(_from_framework() or placement.from_environment())


def _rank_and_size(launched: Placement | None) -> tuple[int, int] | None:
    """The rank and size that a running framework gives, or else the launcher's."""
    return _from_framework() or ((launched.rank, launched.size) if launched else None)


def _whole(name: str, value: Any) -> int:
    """An argument as an int. Raises ConfigError if it is not a whole number."""
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} must be a whole number, not {value!r}.") from None


def _from_framework() -> tuple[int, int] | None:
    """The rank and size from torch.distributed, Horovod or JAX.

    Only frameworks that the program has imported and started are asked.
    """
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    for name in ("horovod.tensorflow", "horovod.torch"):
        horovod = sys.modules.get(name)
        if horovod and horovod.is_initialized():
            return horovod.rank(), horovod.size()
    jax: Any = sys.modules.get("jax")
    # The default, `bool`, returns False where JAX is not imported or lacks this function.
    if getattr(getattr(jax, "distributed", None), "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None
