"""Looks into the user's samplers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from dsrun import randomness


def chain(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it wraps."""
    if sampler is not None:
        yield sampler
        for name in "sampler", "batch_sampler":
            if (inner := attributes(sampler).get(name)) is not sampler:
                yield from chain(inner)


def attributes(sampler: Any) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def generators_of(samplers: Iterable[Any], *more: Any) -> list[Any]:
    held = [value for sampler in samplers for value in attributes(sampler).values()]
    return [value for value in (*held, *more) if isinstance(value, randomness.generator_types())]
