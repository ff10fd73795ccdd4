"""How an element travels: the last stage on the workers, and its reverse in the trainer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, make, signature

# A message costs about as much as copying 500 KB, so small elements travel in packs. A worker makes
# TIMED ones from what comes within a few milliseconds. PLANNED ones are batches in the graph.
TIMED, PLANNED = "timed", "planned"
PACK_BYTES = 1 << 20
_SMALL_BYTES = 32 * 1024


def element_bytes(specs: Specs) -> int:
    """The size of the numbers whose shape is fixed."""
    fixed = [s for s in specs if s.shape.is_fully_defined() and tensors.is_plain(s.dtype)]
    return sum(spec.shape.num_elements() * spec.dtype.size for spec in fixed)


def may_be_packed(specs: Specs) -> bool:
    """Whether elements are likely small. Those with an open size and more axes are often not."""
    flat = all(spec.shape.is_fully_defined() or spec.shape.rank == 1 for spec in specs)
    return flat and element_bytes(specs) <= _SMALL_BYTES


@dataclasses.dataclass(frozen=True)
class Transfer:
    """How the elements of one stream are turned into arrays, and back."""

    specs: tuple[tf.TensorSpec, ...]
    compression: str | None = None
    packing: str = ""

    @property
    def carriers(self) -> list[tf.DType]:
        """The types of a batch's arrays."""
        return [s.dtype if self._goes_as_it_is(s) else tf.string for s in self.specs]

    @property
    def rows(self) -> list[tf.TensorSpec]:
        """An element as it is sent."""
        return [spec if self._goes_as_it_is(spec) else stages.TEXT for spec in self.specs]

    def _goes_as_it_is(self, spec: tf.TensorSpec) -> bool:
        """The others are serialized, which makes each a scalar that can be stacked."""
        if not self.packing:
            return tensors.is_plain(spec.dtype)
        # An open shape has None for its size, and TensorFlow's unbatch crashes on a size of 0.
        is_dense = tensors.is_plain(spec.dtype) or spec.dtype == tf.string
        return is_dense and bool(spec.shape.num_elements())

    def sending(self, dataset: Node) -> Node:
        """The workers' last stage. Components beyond the stream's own pass as they are."""
        if all(map(self._goes_as_it_is, self.specs)):
            return dataset
        width = len(self.specs)
        return stages.mapped(
            dataset,
            [*self.rows, *dataset.specs[width:]],
            lambda *parts: [*self._each(parts, tensors.serialized), *parts[width:]],
        )

    def receiving(self, batches: Node, finish: Callable[[Node], Node]) -> Node:
        """The elements, in a graph that is given each batch's arrays.

        `finish` adds stages that change no element. On a packed stream they see whole packs.
        """
        if not self.packing:
            return finish(stages.mapped(batches, self.specs, lambda *parts: self.restoring(parts)))
        # Only the cardinality that unbatch derives looks at this declared size of a pack.
        stacked = [tf.TensorSpec([1, *spec.shape], spec.dtype) for spec in self.rows]
        packs = finish(stages.mapped(batches, stacked, lambda *parts: parts))
        return self.restored(make("UnbatchDataset", packs, **signature(self.rows)))

    def restored(self, rows: Node) -> Node:
        """The reverse of `sending`."""
        if all(map(self._goes_as_it_is, self.specs)):
            return rows
        return stages.mapped(rows, self.specs, lambda *parts: self.restoring(parts))

    def restoring(self, carried: Sequence[Node]) -> list[Node]:
        return self._each(carried, tensors.parsed)

    def _each(self, parts: Sequence[Node], convert: tensors.Conversion) -> list[Node]:
        return [
            part if self._goes_as_it_is(spec) else convert(part, spec.dtype)
            for part, spec in zip(parts, self.specs)
        ]
