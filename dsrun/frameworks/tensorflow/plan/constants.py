"""Takes large constants out of a graph, which is sent anew for each epoch."""

from __future__ import annotations

import dataclasses
import weakref

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, rewrite
from dsrun.frameworks.tensorflow.runner import callbacks, constant_store
from dsrun.net.messages.data import ConstantValue

_LARGE_BYTES = 16 * 1024


@dataclasses.dataclass(frozen=True)
class Constant:
    """`content` is the numbers' own bytes, or for other types a serialized tensor."""

    name: str  # A digest.
    type: int
    shape: list[int]
    content: bytes = dataclasses.field(repr=False)

    @property
    def value(self) -> ConstantValue:
        return ConstantValue(self.type, self.shape, len(self.content))


def extract(root: Node) -> tuple[Node, dict[str, Constant]]:
    """A graph that fetches its large constants by name, and what goes under each name."""
    stored = {}

    def change(node: Node) -> Node:
        if not (constant := large(node)):
            return node
        stored[constant.name] = constant
        dtype = tf.as_dtype(constant.type)
        fetched = stages.callback(
            callbacks.CONSTANT,
            [(const(constant.name, tf.string), tf.string)],
            [tensors.carrier(dtype)],
        )
        return tensors.restored(fetched, dtype)

    return rewrite(root, change), stored


_known: weakref.WeakKeyDictionary[Node, Constant | None] = weakref.WeakKeyDictionary()


def large(node: Node) -> Constant | None:
    """The node's value, if it is a large constant. That is copied and digested only once."""
    if node.op == "Const" and node not in _known:
        _known[node] = _if_large(node)
    return _known.get(node)


def _if_large(node: Node) -> Constant | None:
    tensor = node.attrs["value"].tensor
    if tensors.is_plain(tf.as_dtype(tensor.dtype)):
        content = tensor.tensor_content  # Empty where one value stands for all.
    else:
        content = tensor.SerializeToString(deterministic=True)
    if len(content) < _LARGE_BYTES:
        return None
    shape = [axis.size for axis in tensor.tensor_shape.dim]
    return Constant(
        constant_store.name_of(content, tensor.dtype, shape), tensor.dtype, shape, content
    )
