"""A trainer's rank and size."""

from __future__ import annotations

import operator
import sys
from typing import Any

from dsrun.config import placement
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError


def resolve(rank: int | None, size: int | None) -> Placement:
    """Fill in what the caller left out, from a running framework or else from the launcher."""
    launched = placement.from_environment()
    found = _from_framework() or (launched and (launched.rank, launched.size))
    rank = (found[0] if found else 0) if rank is None else _whole("rank", rank)
    # Horovod's helper takes a rank without a size, which only a shared stream needs.
    size = (found[1] if found else None) if size is None else _whole("size", size)
    if size is None:
        size = rank + 1
    if not 0 <= rank < size:
        raise ConfigError(
            f"rank={rank} is outside a run of size={size}. Ranks count from 0 to size - 1."
        )
    if launched and (launched.rank, launched.size) == (rank, size):
        return launched
    return Placement(rank, size, "caller")


def launch_with_partners(place: Placement) -> str | None:
    """The launch's id, if it has more processes than `place` has ranks."""
    launched = placement.from_environment()
    found = _from_framework() or (launched and (launched.rank, launched.size))
    if not found or found[1] <= place.size:
        return None
    return launched.job_id if launched else ""


def is_size_known(size: int | None) -> bool:
    return size is not None or bool(_from_framework() or placement.from_environment())


def _whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ConfigError(f"{name} must be a whole number, not {value!r}.") from None


def _from_framework() -> tuple[int, int] | None:
    """Only frameworks that the program has imported and started are asked."""
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    for name in ("horovod.tensorflow", "horovod.torch"):
        horovod = sys.modules.get(name)
        if horovod and horovod.is_initialized():
            return horovod.rank(), horovod.size()
    jax: Any = sys.modules.get("jax")
    if getattr(getattr(jax, "distributed", None), "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None
