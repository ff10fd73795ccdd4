"""Takes large constants out of a graph, which is sent anew for each epoch."""

from __future__ import annotations

import hashlib

import tensorflow as tf

from dsrun.engine import callbacks, stages, tensors
from dsrun.engine.graph import GraphDef, Node, const, rewrite

_LARGE_BYTES = 16 * 1024


def extract(root: Node) -> tuple[Node, dict[str, bytes]]:
    """A graph that fetches its large constants by name, and what to store under each name."""
    stored = {}

    def change(node: Node) -> Node:
        if node.op != "Const" or node.attrs["value"].ByteSize() < _LARGE_BYTES:
            return node
        holder = GraphDef()
        holder.node.add(name="value", op="Const", attr=node.attrs)
        serialized = holder.SerializeToString(deterministic=True)
        name = f"dsrun-constant-{hashlib.sha256(serialized).hexdigest()[:32]}"
        stored[name] = serialized
        dtype = tf.as_dtype(node.attrs["dtype"].type)
        fetched = stages.callback(
            callbacks.CONSTANT, [(const(name, tf.string), tf.string)], [tensors.carrier(dtype)]
        )
        return tensors.restored(fetched, dtype)

    return rewrite(root, change), stored
