"""Reads one feed through a dataset that was built for another.

With other numbers of ranks or workers a pipeline may be planned differently. A state's positions
belong to the former plan, so that runs the rest of the state's epoch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import eager, stages, tensors
from dsrun.frameworks.tensorflow.graph.arrivals import Decoding, arrivals
from dsrun.frameworks.tensorflow.graph.nodes import const, emit, types_of
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.trainer.passes import PASSES, Reader
from dsrun.net.arrays import FLAT, flattened

_PACK = 64


def adapted(reader: Reader, own: Decoding, wanted: Decoding) -> Reader:
    """A reader whose arrays are in the `wanted` form."""
    if _form(own) == _form(wanted):
        return reader
    opened = _Opened(reader, own)
    elements = arrivals(const(PASSES.number_of(opened)), own)
    if not isinstance(wanted, Transfer):
        return _Adapter(opened, iter([[tensors.boxed(emit(elements, {}).SerializeToString())]]))
    rows = wanted.sending(elements)
    is_stacked = _form(wanted) == "stacked"
    graph = emit(eager.as_it_is(stages.batched(rows, _PACK) if is_stacked else rows), {})
    iterator = eager.ArrayIterator(eager.build(graph.SerializeToString()), types_of(wanted.rows))
    arrays: Iterator[Sequence[np.ndarray]] = iter(iterator.next, None)
    if wanted.packing == FLAT:
        arrays = (flattened([element]).arrays for element in arrays)
    return _Adapter(opened, arrays)


def _form(transfer: Decoding) -> str | None:
    if not isinstance(transfer, Transfer):
        return None
    return transfer.packing if transfer.packing in ("", FLAT) else "stacked"


class _Opened:
    """A feed with one pass, which is open already."""

    def __init__(self, reader: Reader, transfer: Decoding) -> None:
        self.reader, self.transfer = reader, transfer

    def open(self) -> Reader:
        return self.reader


class _Adapter:
    """Gives the arrays that a graph on top of the opened feed makes."""

    def __init__(self, opened: _Opened, arrays: Iterator[Sequence[np.ndarray]]) -> None:
        self._opened, self._arrays = opened, arrays

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        try:
            return next(self._arrays)
        except tf.errors.OpError as error:
            raise PASSES.errors.pop(PASSES.number_of(self._opened), error) from None

    def close(self) -> None:
        self._opened.reader.close()
