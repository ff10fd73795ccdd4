"""How an element travels: the last stage on the workers, and its reverse in the trainer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.engine import stages, tensors
from dsrun.engine.graph import Node, Specs, const, make, signature, types_of
from dsrun.engine.lane import LARGE_BYTES, LaneClient
from dsrun.engine.private import TensorProto, job_metadata

PARK = "dsrun_park"


@dataclasses.dataclass(frozen=True)
class Transfer:
    specs: tuple[tf.TensorSpec, ...]
    compress: bool = False
    use_lane: bool = False
    cached: bool = False  # Through the cross-trainer cache, so an element is read many times.
    bare: bool = False  # For TensorFlow's own reader, which knows nothing of notes.

    @staticmethod
    def for_tensorflow(specs: Specs, compress: bool = False) -> Transfer:
        return Transfer(tuple(specs), compress or types_of(specs) == [tf.variant], bare=True)

    def metadata(self, element_spec: Any = None) -> bytes:
        return job_metadata(self.compress, element_spec)

    @property
    def carriers(self) -> list[tf.DType]:
        """The types of the arrays that `receive` returns."""
        return [tf.string] if self.compress else [tensors.carrier(s.dtype) for s in self.specs]

    @functools.cached_property
    def _laned(self) -> list[int]:
        """The components that may be large enough for the lane."""
        return [
            index
            for index, spec in enumerate(self.specs)
            if self.use_lane
            and tensors.is_plain(spec.dtype)
            and (
                not spec.shape.is_fully_defined()
                or spec.shape.num_elements() * spec.dtype.size >= LARGE_BYTES
            )
        ]

    def sending(self, dataset: Node, epoch: Node) -> Node:
        """The workers' last stage."""
        packed = dataset if self.bare and not self.compress else self._packed(dataset, epoch)
        if not self.cached:
            return packed
        endless = const(tf.data.INFINITE_CARDINALITY)  # A worker caches nothing else.
        return make("AssertCardinalityDataset", packed, endless, **signature(packed.specs))

    def _packed(self, dataset: Node, epoch: Node) -> Node:
        types = types_of(self.specs)
        if self.compress:
            return stages.mapped(
                dataset,
                [tf.TensorSpec([], tf.variant)],
                lambda *parts: [make("CompressElement", *parts, input_types=types)],
            )
        laned = self._laned

        # The note comes last even where it is always empty: a worker takes an element that is a
        # single variant, such as a ragged tensor, for a compressed one, and refuses it.
        def with_note(*arguments: Node) -> list[Node]:
            *parts, key = arguments
            if not laned:
                return [*parts, const(b"", tf.string)]
            parked = stages.callback(
                PARK,
                [
                    (key, tf.string),
                    (const(self.cached, tf.bool), tf.bool),
                    *((parts[i], types[i]) for i in laned),
                ],
                [tf.string, *(types[i] for i in laned)],
            )
            for position, index in enumerate(laned, start=1):
                parts[index] = parked[position]
            return [*parts, parked[0]]

        specs = [*(tf.TensorSpec(None, dtype) for dtype in types), stages.TEXT]
        return stages.mapped(dataset, specs, with_note, [(epoch, tf.string)])

    def receive(self, element: Any, lane: LaneClient) -> list[np.ndarray]:
        """The arrays of a worker's answer."""
        if self.compress:
            variant = {
                "type_name": "tensorflow.data.CompressedElement",
                "metadata": element.compressed,
            }
            proto = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[variant])
            return [tensors.boxed(proto.SerializeToString())]
        *parts, last = element.uncompressed.tensors
        arrays = [tensors.to_carrier(part, spec.dtype) for part, spec in zip(parts, self.specs)]
        laned = self._laned
        if laned and (note := _only_string(last)):
            for index, array in zip(laned, lane.collect(note, [arrays[i] for i in laned])):
                arrays[index] = array
        return arrays

    def restoring(self, carried: Sequence[Node]) -> list[Node]:
        """The element's components, in a graph that was given the arrays of `receive`."""
        if self.compress:
            packed = tensors.restored(carried[0], tf.variant)
            parts = make("UncompressElement", packed, **signature(self.specs))
            return [parts[index] for index in range(len(self.specs))]
        return [tensors.restored(node, spec.dtype) for node, spec in zip(carried, self.specs)]


def _only_string(serialized: bytes) -> bytes:
    """The value of a serialized string scalar: its content is a varint length, then the bytes."""
    content = TensorProto.FromString(serialized).tensor_content
    return content[next(i for i, byte in enumerate(content) if byte < 128) + 1 :]
