"""Cuts a batch into pieces for several runners, and joins their answers without a copy.

A runner is a process that loads samples and collates them. A *piece* is a run of a batch's samples.
A *leaf* is one field of a sample, such as the image in `(image, label)`, and a default collation
stacks each leaf into one array. The trainer receives all pieces of a large leaf side by side in one
buffer, which then already is the whole batch's array.

Pieces that differ in structure, shape or type are not joined, since only the collation itself knows
what it would make of such samples.
"""

from __future__ import annotations

import collections
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsrun.net.buffers import Allocate

# A block is the run of samples that share a seed. These bound its size and their number in a batch.
_FEWEST_SAMPLES, _MOST_BLOCKS = 4, 32


def block_size(samples: int) -> int:
    """After how many of a batch's samples the random generators are seeded anew.

    A batch is only cut there, so its draws do not depend on how it is divided.
    """
    return max(_FEWEST_SAMPLES, math.ceil(samples / _MOST_BLOCKS))


def cuts(samples: int, pieces: int) -> list[int]:
    """The positions at which a batch's pieces begin, and then the position where the last ends.

    Pieces hold whole blocks, so there may be fewer than were asked for. `cuts(16, 2)` is `[0, 8,
    16]`.
    """
    size = block_size(samples)
    blocks = math.ceil(samples / size)
    return sorted({samples, *(number * blocks // pieces * size for number in range(pieces))})


class UnlikePiecesError(Exception):
    """The pieces differ in structure, shape or type, so the batch has to be made whole."""


class ArrayKind(NamedTuple):
    """How to handle one framework's arrays.

    `memory` gives an array's address, and its strides in bytes.
    """

    memory: Callable[[Any], tuple[int, tuple[int, ...]]]
    concatenate: Callable[[Sequence[Any]], Any]
    # Given an array, a buffer and a number of rows, this makes a view of the buffer that is like
    # the array, but has that many rows.
    longer: Callable[[Any, np.ndarray, int], Any]


# By the type of array. The plug-in for torch adds its tensors.
ARRAY_KINDS: dict[type, ArrayKind] = {
    np.ndarray: ArrayKind(
        lambda array: (array.ctypes.data, array.strides),
        np.concatenate,
        lambda a, memory, rows: np.ndarray((rows, *a.shape[1:]), a.dtype, memory, 0, a.strides),
    )
}


class Places:
    """The memory of one divided batch, with a buffer for each large leaf."""

    def __init__(self, samples: int, new: Callable[[int], np.ndarray]) -> None:
        """`samples` is the size of the whole batch, and `new` allocates so many bytes."""
        self._samples, self._new = samples, new
        self._lock = threading.Lock()
        # The key is the size of one sample's row. Leaves with rows of the same size are in the
        # order in which they arrive.
        self._buffers: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def of(self, start: int, end: int) -> Allocate:
        """Makes the allocator that puts the arrays of samples `start` to `end` in their places.

        The allocator gets the number and the size of each buffer of the piece's answer. It returns
        None, for ordinary memory, if the buffer is the pickle (number 0), or is not a whole number
        of rows. If the piece is made twice, only the first answer gets the places.
        """
        given: dict[int, int] = {}  # A row's size, by the number of the piece's buffer.

        def allocate(number: int, size: int) -> np.ndarray | None:
            row, rest = divmod(size, end - start)
            with self._lock:
                if rest or not number or number in given:  # The first buffer is the pickle.
                    return None
                # `alike` counts this piece's earlier leaves with rows of the same size.
                alike, buffers = list(given.values()).count(row), self._buffers[row]
                if alike == len(buffers):
                    buffers.append(self._new(row * self._samples))
                given[number] = row
                return buffers[alike][start * row : end * row]

        return allocate

    def joined(self, pieces: Sequence[Any]) -> Any:
        """Joins the pieces into the whole batch, or raises UnlikePiecesError.

        It goes through dicts, lists and tuples, and joins the arrays or the lists of texts in them.
        """
        first, kind = pieces[0], type(pieces[0])
        if any(type(piece) is not kind for piece in pieces):
            raise UnlikePiecesError
        if kind in ARRAY_KINDS:
            return self._joined_arrays(pieces, ARRAY_KINDS[kind])
        if kind in (dict, collections.OrderedDict) and all(list(p) == list(first) for p in pieces):
            return kind((key, self.joined([piece[key] for piece in pieces])) for key in first)
        if kind in (list, tuple) and all(p and isinstance(p[0], (str, bytes)) for p in pieces):
            return kind(itertools.chain(*pieces))  # torch leaves texts as they are.
        is_named = issubclass(kind, tuple) and hasattr(kind, "_fields")
        if (is_named or kind in (list, tuple)) and len(set(map(len, pieces))) == 1:
            columns = [self.joined(column) for column in zip(*pieces)]
            return kind(*columns) if is_named else kind(columns)
        raise UnlikePiecesError

    def _joined_arrays(self, pieces: Sequence[Any], kind: ArrayKind) -> Any:
        """One array of all the pieces' rows: a view if they lie side by side, and else a copy."""
        addresses, strides = zip(*map(kind.memory, pieces))
        forms = {(piece.dtype, piece.shape[1:]) for piece in pieces}
        if len(forms) > 1 or sum(map(len, pieces)) != self._samples:
            raise UnlikePiecesError
        row = pieces[0].nbytes // len(pieces[0])
        starts = itertools.accumulate([0, *(len(piece) * row for piece in pieces[:-1])])
        # Where each piece implies that the whole array starts. If all agree, they lie side by side.
        origins = {address - start for address, start in zip(addresses, starts)}
        if strides[0][0] == row and len(set(strides)) == len(origins) == 1:
            for buffer in self._buffers.get(row, ()):
                if buffer.ctypes.data in origins:
                    return kind.longer(pieces[0], buffer, self._samples)
        return kind.concatenate(pieces)
