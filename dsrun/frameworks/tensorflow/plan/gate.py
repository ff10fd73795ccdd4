"""The stages through which a planned graph talks to the coordinator."""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature
from dsrun.frameworks.tensorflow.runner import callbacks

EPOCH = const(b"", tf.string, name=callbacks.TASK_NODE)  # Set for each epoch and part.
CAPTURED_EPOCH = [(EPOCH, tf.string)]


def gated(head: Node, number: int, unit: int, dealt: int, total: int, largest: int) -> Node:
    """The elements of `head` that this worker owns. GateSizes explains the sizes."""

    def next_mask(call: Node, epoch: Node, sizes: Node) -> list[Node]:
        arguments = [(call, tf.int64), (epoch, tf.string), (sizes, tf.int64)]
        answer = stages.callback(callbacks.MASK, arguments, [tf.bool, tf.bool])
        return [answer[0], answer[1]]

    masks = stages.mapped(
        stages.counting(stages.ENDLESS),
        [stages.FLAG, tf.TensorSpec([None], tf.bool)],
        next_mask,
        [*CAPTURED_EPOCH, (const([number, unit, dealt, total, largest]), tf.int64)],
    )
    owned = make("UnbatchDataset", stages.while_first(masks), **signature([stages.FLAG]))
    return stages.where_first(stages.zipped(owned, head))


def in_passes(dataset: Node, times: int) -> Node:
    """Repeat a gated dataset. TensorFlow's repeat would stop at a pass where others took all."""
    passes = stages.taken_while(
        stages.counting(stages.ENDLESS if times < 0 else times),
        lambda _, epoch: [stages.callback(callbacks.IS_OPEN, [(epoch, tf.string)], [tf.bool])],
        CAPTURED_EPOCH,
    )
    return stages.once_for_each(passes, dataset)
