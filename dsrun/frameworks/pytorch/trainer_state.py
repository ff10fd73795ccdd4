"""What a forked worker would know of torch in the trainer, beyond its settings."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed

from dsrun.frameworks.pytorch import collation


class TrainerState:
    """Unpickling this gives the runner that knowledge, so it comes before the user's code."""

    def __reduce__(self) -> Any:
        dist = torch.distributed
        has_group = dist.is_available() and dist.is_initialized()
        group = (dist.get_rank(), dist.get_world_size()) if has_group else None
        return _adopt, (group, collation.added_rules())


def _adopt(group: tuple[int, int] | None, rules: dict[Any, Any]) -> None:
    collation.adopt_rules(rules)
    if group and torch.distributed.is_available():
        rank, size = group
        for module in torch.distributed, sys.modules[torch.distributed.get_backend.__module__]:
            vars(module).update(
                is_initialized=lambda: True,
                get_rank=lambda group=None: rank,
                get_world_size=lambda group=None: size,
            )
