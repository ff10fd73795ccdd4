"""NumPy arrays that TensorFlow and torch can adopt without a copy, and batches of them.

An *element* is one item of a tf.data pipeline, held as a list of arrays. A *runner* is the process
that makes elements and sends them to a trainer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

_ALIGNMENT = 64  # TensorFlow's and torch's own allocators align to this many bytes.
PACK_ELEMENTS = 2048  # The most elements that are stacked into one batch.
# A message costs about as much as copying 500 KB, so several elements travel together, as a pack.
# These are the ways to make one. TIMED: the runner stacks the small rows that come within a moment.
# FLAT: the same for elements of any shape (see `flattened`). PLANNED: the graph batches them.
TIMED, FLAT, PLANNED = "timed", "flat", "planned"


def aligned_bytes(size: int) -> np.ndarray:
    """An uninitialised array of bytes, at an address that the frameworks accept as a tensor's."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A copy of the array, at an address that the frameworks accept as a tensor's."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclasses.dataclass(frozen=True)
class Batch:
    """The arrays of one element, or of `count` elements that are stacked on a first axis.

    The first `whole` arrays have no such axis. They hold the values of all the elements together,
    as the runs that `flattened` makes do, and so are never cut.
    """

    arrays: Sequence[np.ndarray]
    count: int = 1
    whole: int = 0

    @property
    def size_bytes(self) -> int:
        """The size of the data. For an array of strings, that is the sum of their lengths."""
        return sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in self.arrays)

    def split(self, most: int) -> tuple[Batch, Batch | None]:
        """Divides the batch into its first `most` elements and the rest, if there is any."""
        if self.count <= most:
            return self, None
        common, own = self.arrays[: self.whole], self.arrays[self.whole :]
        first = Batch([*common, *(array[:most] for array in own)], most, self.whole)
        rest = [*common, *(array[most:] for array in own)]
        return first, Batch(rest, self.count - most, self.whole)


def joined(batches: Sequence[Batch]) -> Batch:
    """Concatenates stacked batches into one. They must have no `whole` arrays."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.arrays for batch in batches))
    return Batch([np.concatenate(column) for column in columns], sum(b.count for b in batches))


def flattened(elements: Sequence[Sequence[np.ndarray]]) -> Batch:
    """Packs elements of any shape into one batch. Their strings must be scalars.

    A column is the arrays that the elements have at the same index. Each column of numbers becomes
    one flat run of values. A table follows, with a row for each element that gives the start, the
    size and the shape of its arrays in those runs. The columns of strings come last.
    """
    columns = list(zip(*elements))
    numbers = [column for column in columns if column[0].dtype != object]
    # Each row begins with a 0 that means nothing, since TensorFlow can't unbatch empty rows.
    table: list[list[int]] = [[0] for _ in elements]
    for column in numbers:
        start = 0
        for row, array in zip(table, column):
            row += start, array.size, *array.shape
            start += array.size
    runs = [np.concatenate(c, axis=None) if len(c) > 1 else c[0].reshape(-1) for c in numbers]
    strings = [np.stack(column) for column in columns if column[0].dtype == object]
    return Batch([*runs, np.array(table, np.int64), *strings], len(elements), len(runs))
