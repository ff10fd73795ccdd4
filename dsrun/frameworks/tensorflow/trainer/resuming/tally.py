"""Counts the elements that leave a dataset. A reader in Python sees only what is prefetched."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Node, const, make, signature

_END = 1 << 62  # Added once the dataset's reader has been told that no element is left.
_numbers = itertools.count()


class Tally:
    """A variable that functions find by name. A captured one would be copied with its dataset."""

    def __init__(self) -> None:
        self._name = f"dsrun_tally_{next(_numbers)}"
        self._device = private.local_cpu()
        with private.eager_mode(), tf.device(self._device):
            self._handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)
        self.reset()

    def reset(self) -> None:
        with private.eager_mode(), tf.device(self._device):
            tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.constant(0, tf.int64))

    def read(self) -> tuple[int, bool]:
        """The count, and whether the end has been read too."""
        with private.eager_mode(), tf.device(self._device):
            value = int(tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int64))
        return value % _END, value >= _END

    def counting(self, dataset: Node) -> Node:
        """The same elements, with the same cardinality."""
        # The map comes last, since a concatenation takes an unknown rank for that of a scalar.
        marked, specs = self.noting_the_end(dataset), dataset.specs
        return stages.mapped(marked, specs, lambda *parts: self._adding(1, dataset, *parts))

    def noting_the_end(self, dataset: Node) -> Node:
        specs = dataset.specs
        once = stages.counting(1)
        mark = stages.mapped(once, once.specs, lambda zero: self._adding(_END, once, zero))
        nothing = stages.zipped(mark, stages.counting(0))
        nothing = stages.mapped(nothing, specs, lambda *_: [stages.zero(s.dtype) for s in specs])
        return make("ConcatenateDataset", dataset, nothing, **signature(specs))

    def counting_rows(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """For batches of elements that have not been counted, and whose first part is dense."""

        @tf.autograph.experimental.do_not_convert
        def count(*parts: Any) -> Any:
            self._add(tf.shape(tf.nest.flatten(parts)[0], tf.int64)[0])
            return parts if type(batches.element_spec) is tuple else parts[0]

        return batches.map(count)

    def with_the_end(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """As `noting_the_end`, for a dataset of the user's."""
        plain = tf.autograph.experimental.do_not_convert
        mark = tf.data.Dataset.from_tensors(np.int64(_END)).map(plain(lambda n: self._add(n)))
        nothing = tf.data.Dataset.zip(mark, batches.take(0)).map(plain(lambda _, batch: batch))
        return batches.concatenate(nothing)

    def _add(self, amount: tf.Tensor) -> tf.Tensor:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=amount)
        return amount

    def _adding(self, amount: int, dataset: Node, first: Node, *rest: Node) -> list[Node]:
        handle = make(
            "VarHandleOp", shared_name=self._name, dtype=tf.int64, shape=AttrValue(shape={})
        )
        added = make("AssignAddVariableOp", handle, const(amount), dtype=tf.int64)
        return [stages.after(added, first, dataset.specs[0].dtype), *rest]
