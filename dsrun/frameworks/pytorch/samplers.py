"""Looks into the user's samplers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils import data

from dsrun import randomness

# These settle their order at their first step.
_FIXED = {
    kind.__iter__
    for kind in (
        data.BatchSampler,
        data.DistributedSampler,
        data.RandomSampler,
        data.SequentialSampler,
        data.WeightedRandomSampler,
        range,
    )
}


def chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    if sampler is not None:
        yield sampler
        for name in "sampler", "batch_sampler":
            if (inner := attributes(sampler).get(name)) is not sampler:
                yield from chain(inner)


def are_fixed(samplers: Iterable[Any]) -> bool:
    """Whether nothing that the program does during a pass can change that pass's order."""
    return all(getattr(type(sampler), "__iter__", None) in _FIXED for sampler in samplers)


def attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def generators_of(samplers: Iterable[Any], *more: Any) -> list[Any]:
    held = [value for sampler in samplers for value in attributes(sampler).values()]
    return [value for value in (*held, *more) if isinstance(value, randomness.generator_types())]
