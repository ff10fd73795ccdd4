"""Sends several small batches as one answer, since a message costs more than such a batch does."""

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

BUNDLE_S, BUNDLE_BYTES = 0.01, 2 << 20
_OVERRUN = 4  # A bundle is cut short at so many times its planned time or size.


class BundleRequest(NamedTuple):
    """The requests for a bundle's batches.

    A sample's position counts through the whole bundle, and `starts` has each batch's first.
    """

    requests: list[Any]
    starts: list[int]


class _Entry(NamedTuple):
    """A batch's pickle and the spans of its arrays, or else the failure in its place."""

    data: bytes
    spans: list[tuple[int, int]]
    failure: Failure | None = None


class Bundle(NamedTuple):
    """The batches that a runner has made for a BundleRequest: the first few, or all.

    The arrays of all lie in one buffer. Each batch is unpickled by the thread that takes it.
    Another would have to win the interpreter's lock back from the training loop for each tensor.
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
        """The first batch, which a check can compare. How many follow it depends on timing."""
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
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    form = Form(dtype.str, (size // dtype.itemsize,)) if dtype is not None else None
    return Bundle(entries, pickle.PickleBuffer(codec.Gathered(parts, form))), failure
