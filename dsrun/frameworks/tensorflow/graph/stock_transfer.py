"""Elements as TensorFlow's own workers send them, and its own reader takes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, make, signature, types_of
from dsrun.frameworks.tensorflow.private import TensorProto, job_metadata


@dataclasses.dataclass(frozen=True)
class StockTransfer:
    """How the elements of one job are sent by TensorFlow's worker, and restored here."""

    specs: tuple[tf.TensorSpec, ...]
    wants_compression: bool = False

    @property
    def compress(self) -> bool:
        """A worker takes an element that is one variant, as a ragged tensor is, for compressed."""
        return self.wants_compression or types_of(self.specs) == [tf.variant]

    def metadata(self, element_spec: Any = None, *, endless: bool = False) -> bytes:
        return job_metadata(self.compress, element_spec, endless)

    def sending(self, dataset: Node) -> Node:
        if not self.compress:
            return dataset
        return stages.mapped(
            dataset,
            [tf.TensorSpec([], tf.variant)],
            lambda *parts: [make("CompressElement", *parts, input_types=types_of(self.specs))],
        )

    @property
    def carriers(self) -> list[tf.DType]:
        return [tf.string] if self.compress else [tensors.carrier(s.dtype) for s in self.specs]

    def arrays_of(self, element: Any) -> list[np.ndarray]:
        """`element` is a worker's answer."""
        if not self.compress:
            return list(map(_carried, element.uncompressed.tensors, types_of(self.specs)))
        variant = {"type_name": "tensorflow.data.CompressedElement", "metadata": element.compressed}
        proto = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=[variant])
        return [tensors.boxed(proto.SerializeToString())]

    def receiving(self, carried: Node, finish: Callable[[Node], Node]) -> Node:
        def restore(*parts: Node) -> list[Node]:
            if not self.compress:
                return list(map(tensors.restored, parts, types_of(self.specs)))
            packed = tensors.restored(parts[0], tf.variant)
            element = make("UncompressElement", packed, **signature(self.specs))
            return [element[index] for index in range(len(self.specs))]

        return finish(stages.mapped(carried, self.specs, restore))


def _carried(serialized: bytes, dtype: tf.DType) -> np.ndarray:
    """Workers always send a tensor's values packed, so they need no conversion."""
    if not tensors.is_plain(dtype):
        return tensors.boxed(serialized)
    proto = TensorProto.FromString(serialized)
    shape = [dim.size for dim in proto.tensor_shape.dim]
    return np.frombuffer(proto.tensor_content, dtype.as_numpy_dtype).reshape(shape)
