"""Sends several small batches as one answer, since a message costs more than such a batch does.

That answer is a *bundle*. A *runner*, the process that makes a loader's batches, builds it with
`make_bundle`, and the trainer takes the batches out one at a time.
"""

from __future__ import annotations

import functools
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dsrun.net import codec, failures
from dsrun.net.messages.data import Failure, Form
from dsrun.net.payload import WHOLE, LoaderTask

# The trainer plans a bundle to stay within this time and this size.
BUNDLE_S, BUNDLE_BYTES = 0.01, 2 << 20
_OVERRUN = 4  # A bundle is cut short at so many times its planned time or size.


class BundleRequest(NamedTuple):
    """The requests for a bundle's batches, one for each batch.

    The bundle's samples are numbered in one sequence, so that an error can name one by its
    position. `starts` has the position of each batch's first sample.
    """

    requests: list[Any]
    starts: list[int]


class _Entry(NamedTuple):
    """One batch of a bundle, or else the failure in its place.

    `data` is its pickle, and `spans` has the start and end of each large array in `Bundle.arrays`.
    """

    data: bytes
    spans: list[tuple[int, int]]
    failure: Failure | None = None


class Bundle(NamedTuple):
    """The batches that a runner has made for a BundleRequest: the first few, or all.

    The large arrays of all batches lie in the one buffer `arrays`. Each batch is unpickled by the
    thread that takes it, since a background thread would have to win the interpreter's lock back
    from the training loop for each tensor.
    """

    entries: list[_Entry]
    arrays: Any

    def load(self, number: int) -> Any:
        """Unpickles one batch, or returns the Failure in its place.

        Its arrays are copies, so that keeping it holds no other batch's memory.
        """
        data, spans, failure = self.entries[number]
        if failure:
            return failure
        arrays = np.frombuffer(self.arrays, np.uint8)
        return pickle.loads(data, buffers=[arrays[start:end].copy() for start, end in spans])

    def first(self) -> Any:
        """The first batch, which is the only one that is compared between two runners' bundles.

        How many batches follow it depends on timing.
        """
        return self.load(0)


def make_bundle(
    task: LoaderTask, wanted: BundleRequest, chain: int, at: Callable[[int], None]
) -> tuple[Bundle, Failure | None]:
    """Makes the wanted batches, and returns their bundle and the failure that ended it, if any.

    It also stops early where the batches are far slower or larger than was expected. `chain` and
    `at` are as for LoaderTask.make.
    """
    entries, parts, dtypes = list[_Entry](), list[np.ndarray](), set[Any]()
    deadline, size, last_position = time.monotonic() + _OVERRUN * BUNDLE_S, 0, WHOLE

    def note(start: int, position: int) -> None:
        """Reports a position within the batch that begins at `start` as one within the bundle."""
        nonlocal last_position
        last_position = position
        at(WHOLE if position == WHOLE else start + position)

    for request, start in zip(*wanted):
        try:
            value, _ = task.make(request, chain, functools.partial(note, start))
            note(start, WHOLE)
            failure, (data, apart) = task.check(value), codec.pickled(value)
        except BaseException as error:
            failure = failures.describe(error, last_position)
            entries.append(_Entry(b"", [], failure))
            break
        spans = []
        for buffer in apart:  # Copied now, because the next batch may be made in the same memory.
            parts += [np.frombuffer(part, np.uint8).copy() for part in buffer.parts]
            dtypes.add(buffer.form and np.dtype(buffer.form.dtype))
            spans.append((size, size := size + buffer.size_bytes))
        entries.append(_Entry(data, spans))
        if failure or size > _OVERRUN * BUNDLE_BYTES or time.monotonic() > deadline:
            break
    # If all the arrays have one type, the buffer is described as of that type, for its compression.
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    form = Form(dtype.str, (size // dtype.itemsize,)) if dtype is not None else None
    return Bundle(entries, pickle.PickleBuffer(codec.Gathered(parts, form))), failure
