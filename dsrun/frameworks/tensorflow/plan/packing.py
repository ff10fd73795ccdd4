"""Chooses how small elements are packed into larger messages."""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature, walk
from dsrun.frameworks.tensorflow.graph.transfer import PACK_BYTES, are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan.counts import count
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import Kind, is_a, is_dataset, kind_of
from dsrun.net.arrays import PACK_ELEMENTS

NAME = "dsrun_pack"

_IN_MEMORY = ("Range", "TensorSlice", "Tensor", "List")
_NEVER_WAIT = {
    Kind.MAP, Kind.SHUFFLE, Kind.REPEAT, Kind.POSITIONAL, Kind.ZIP, Kind.CONCATENATE, Kind.HINT
}  # fmt: skip
_PACKS_EACH = 8  # With fewer in an epoch, some workers and ranks would get none.
_LEAST_ELEMENTS = 32


def planned(work: Node, functions: Functions, workers: int) -> Node | None:
    """`work` in batches that the trainer takes apart, where filling one can't take long.

    The planner then treats them as it does a user's batches: one lookup fetches all of their rows.
    """
    for node in filter(is_dataset, walk(work)):
        is_quick = is_a(node, *_IN_MEMORY) or kind_of(node.op) in _NEVER_WAIT
        if not (is_quick and functions.are_light(node)):
            return None
    if not are_stackable(work.specs):
        return None
    fair = (count(work) or 0) / (_PACKS_EACH * workers)
    size = int(min(PACK_ELEMENTS, PACK_BYTES / element_bytes(work.specs), fair))
    if size < _LEAST_ELEMENTS:
        return None
    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in work.specs]
    batch = make("BatchDatasetV2", work, const(size), const(False, tf.bool), **signature(specs))
    return Node(batch.op, batch.inputs, batch.attrs, name=NAME)
