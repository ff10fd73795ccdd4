"""Expands Slurm's compressed node lists, such as `gpu[01-03,07],login`."""

from __future__ import annotations

import itertools
import math
import re

from dsrun.errors import ConfigError

_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")
# More than any cluster has, so that a slip like n[1-10000000000] can't fill the memory.
_MAX_NODES = 1_000_000


def expand(text: str) -> list[str]:
    """The names in their order, as `scontrol show hostnames` prints them."""
    if _ENTRY.sub("", text).replace(",", "").strip():
        raise _nodelist_error(text, "its brackets don't pair up")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        # Plain text and the insides of brackets take turns.
        parts = re.split(r"[\[\]]", entry)
        choices = [_expand_ranges(text, part) if i % 2 else [part] for i, part in enumerate(parts)]
        if len(names) + math.prod(map(len, choices)) > _MAX_NODES:
            raise _nodelist_error(text, f"it has more than {_MAX_NODES} nodes")
        names += map("".join, itertools.product(*choices))
    return names


def _expand_ranges(text: str, ranges: str) -> list[str]:
    """The numbers that `ranges`, such as "01-03,07", stands for. `text` is for errors."""
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _nodelist_error(text, f"{item!r} is neither a number nor a rising range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > _MAX_NODES:
            raise _nodelist_error(text, f"it has more than {_MAX_NODES} nodes")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _nodelist_error(text: str, reason: str) -> ConfigError:
    return ConfigError(f"{text!r} is not a Slurm node list like 'gpu[01-03,07],login': {reason}.")
