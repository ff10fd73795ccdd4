"""Takes large constants out of a graph, which is sent anew for each epoch."""

from __future__ import annotations

import dataclasses
import hashlib

import tensorflow as tf

from dsrun.engine import callbacks, stages, tensors
from dsrun.engine.graph import Node, const, rewrite

_LARGE_BYTES = 16 * 1024


@dataclasses.dataclass(frozen=True)
class Constant:
    """`content` is the numbers' own bytes, or for other types a serialized tensor."""

    type: int
    shape: list[int]
    content: bytes = dataclasses.field(repr=False)


def extract(root: Node) -> tuple[Node, dict[str, Constant]]:
    """A graph that fetches its large constants by name, and what goes under each name."""
    stored = {}

    def change(node: Node) -> Node:
        if node.op != "Const" or not (constant := _if_large(node)):
            return node
        digest = hashlib.sha256(constant.content)
        digest.update(repr(constant).encode())
        name = digest.hexdigest()[:32]
        stored[name] = constant
        dtype = tf.as_dtype(constant.type)
        fetched = stages.callback(
            callbacks.CONSTANT, [(const(name, tf.string), tf.string)], [tensors.carrier(dtype)]
        )
        return tensors.restored(fetched, dtype)

    return rewrite(root, change), stored


def _if_large(node: Node) -> Constant | None:
    tensor = node.attrs["value"].tensor
    if tensors.is_plain(tf.as_dtype(tensor.dtype)):
        content = tensor.tensor_content  # Empty where one value stands for all.
    else:
        content = tensor.SerializeToString(deterministic=True)
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    return Constant(tensor.dtype, shape, content) if len(content) >= _LARGE_BYTES else None
