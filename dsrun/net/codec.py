"""Elements as they cross a channel: large arrays go from memory to memory, without a copy."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import cramjam
import numpy as np

from dsrun.net.aligned import aligned_bytes
from dsrun.net.channel import Channel

_ONE_READ_BYTES = 64 * 1024
_LARGEST_COMPRESSED = 1 << 31  # Snappy's format ends at 4 GB.


@dataclasses.dataclass(frozen=True)
class Parcel:
    """One element's arrays or, on a packed stream, `count` elements stacked on a first axis."""

    arrays: Sequence[np.ndarray]
    count: int = 1

    @property
    def size_bytes(self) -> int:
        return sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in self.arrays)

    def split(self, most: int) -> tuple[Parcel, Parcel | None]:
        """The first `most` elements, and the rest if there is any."""
        if self.count <= most:
            return self, None
        first = Parcel([array[:most] for array in self.arrays], most)
        return first, Parcel([array[most:] for array in self.arrays], self.count - most)


def joined(parcels: Sequence[Parcel]) -> Parcel:
    if len(parcels) == 1:
        return parcels[0]
    columns = zip(*(parcel.arrays for parcel in parcels))
    return Parcel([np.concatenate(column) for column in columns], sum(p.count for p in parcels))


def buffers_of(parcel: Parcel) -> list[np.ndarray]:
    """Flat bytes. An array of strings gives two buffers: their lengths, and their content."""
    buffers = []
    for array in parcel.arrays:
        if array.dtype == object:
            strings = array.reshape(-1).tolist()
            buffers.append(np.fromiter(map(len, strings), np.int64, len(strings)).view(np.uint8))
            buffers.append(np.frombuffer(b"".join(strings), np.uint8))
        else:
            buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return buffers


def compressed(buffer: np.ndarray) -> Any:
    """The buffer itself where Snappy does not make it shorter. Lengths tell the two apart."""
    if not 0 < len(buffer) < _LARGEST_COMPRESSED:
        return buffer
    packed = cramjam.snappy.compress_raw(buffer.data)
    return packed if len(packed) < len(buffer) else buffer


def header_of(parcel: Parcel, buffers: Sequence[np.ndarray]) -> dict[str, Any]:
    shapes = [array.shape for array in parcel.arrays]
    return {"count": parcel.count, "shapes": shapes, "lengths": [len(b) for b in buffers]}


def read_buffers(channel: Channel, sizes: Sequence[int]) -> list[np.ndarray]:
    if sum(sizes) <= _ONE_READ_BYTES:
        block = np.empty(sum(sizes), np.uint8)
        channel.read_into(block)
        return [block[end - size : end] for end, size in zip(itertools.accumulate(sizes), sizes)]
    buffers = [aligned_bytes(size) for size in sizes]
    for buffer in buffers:
        channel.read_into(buffer)
    return buffers


def restored(header: Mapping[str, Any], buffers: list[np.ndarray], types: Sequence[Any]) -> Parcel:
    """`types` are NumPy's."""
    remaining = iter(map(_expanded, buffers, header["lengths"]))
    arrays = []
    for dtype, shape in zip(types, header["shapes"]):
        if np.dtype(dtype) == object:
            ends = np.cumsum(next(remaining).view(np.int64)).tolist()
            content = next(remaining).tobytes()
            array = np.empty(len(ends), object)
            array[:] = [content[start:end] for start, end in zip([0, *ends], ends)]
        else:
            array = next(remaining).view(dtype)
        arrays.append(array.reshape(shape))
    return Parcel(arrays, header["count"])


def _expanded(buffer: np.ndarray, length: int) -> np.ndarray:
    if len(buffer) == length:
        return buffer
    whole = aligned_bytes(length)
    cramjam.snappy.decompress_raw_into(buffer.data, whole.data)
    return whole
