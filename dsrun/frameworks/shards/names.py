"""Checksums of a list of shards, by which a state is recognised. The data may have moved since."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_PATHS = str, bytes, os.PathLike


def of_files(shards: list[Any]) -> int:
    """Of the paths' last parts, and of whole numbers."""
    return _checksum(shards, os.path.basename, lambda shard: shard if _is_list(shard) else None)


def of_contents(shards: list[Any]) -> int:
    """Also of what dicts and dataclasses hold, and of the folders that differ between shards."""
    rows = [list(_paths(shard)) for shard in shards]
    # The n-th paths of all shards are taken to lie under one folder, which is left out.
    folders = {_common_folder(column) for column in zip(*rows)}
    by_length = sorted(folders, key=len, reverse=True)

    def shortened(path: str) -> str:
        folder = next((folder for folder in by_length if path.startswith(folder)), None)
        return os.path.basename(path) if folder is None else path[len(folder) :]

    return _checksum(shards, shortened, _parts)


def _checksum(shards: list[Any], shorten: Callable[[str], str], parts: Callable[[Any], Any]) -> int:
    def name(shard: Any) -> str:
        if isinstance(shard, _PATHS):
            return shorten(_text(shard))
        if (inner := parts(shard)) is not None:
            return ",".join(map(name, inner))
        return str(shard) if isinstance(shard, (int, np.integer)) else ""

    return zlib.crc32(os.fsencode("/".join(map(name, shards))))


def _parts(shard: Any) -> Any:
    if isinstance(shard, Mapping):
        return [shard[key] for key in sorted(shard, key=str)]
    if isinstance(shard, (range, slice)):
        return shard.start, shard.stop, shard.step
    if dataclasses.is_dataclass(shard):
        return [getattr(shard, field.name, None) for field in dataclasses.fields(shard)]
    return shard if _is_list(shard) else None


def _paths(shard: Any) -> Iterator[str]:
    if isinstance(shard, _PATHS):
        yield _text(shard)
    for part in _parts(shard) or ():
        yield from _paths(part)


def _common_folder(paths: tuple[str, ...]) -> str:
    start = os.path.commonprefix(paths)  # noqa: RUF071, commonpath mangles URLs
    return start[: start.rfind("/") + 1]


def _is_list(shard: Any) -> bool:
    return isinstance(shard, (list, tuple))


def _text(path: Any) -> str:
    return os.fsdecode(path).rstrip("/")
