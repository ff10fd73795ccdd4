"""Watches a dataset's shared memory for writes, which other hosts' copies would miss."""

from __future__ import annotations

from collections.abc import Sequence

from dsrun.net import blobs
from dsrun.net.payload import Region

_RESENT_BYTES = 1 << 16  # Up to this size, shared memory is sent to persistent runners again.


class SharedRegions:
    """Each region's name is that of the content which the hosts have."""

    def __init__(self, regions: Sequence[tuple[int, int, str]] = ()) -> None:
        self._regions = [Region(*region) for region in regions]

    def have_changed(self) -> bool:
        return any(map(_has_changed, self._regions))

    def are_too_large_to_update(self) -> bool:
        return any(one.size > _RESENT_BYTES and _has_changed(one) for one in self._regions)

    def updates(self) -> list[bytes]:
        """The contents to send again. Each is empty where it is too large for that."""
        contents = [one.read() if one.size <= _RESENT_BYTES else b"" for one in self._regions]
        self._regions = [
            region._replace(name=blobs.name_of([content])) if content else region
            for region, content in zip(self._regions, contents)
        ]
        return contents


def _has_changed(region: Region) -> bool:
    return bool(content := region.read()) and blobs.name_of([content]) != region.name
