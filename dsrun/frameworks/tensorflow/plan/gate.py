"""The stages through which a planned graph talks to the coordinator."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature
from dsrun.frameworks.tensorflow.runner import callbacks

EPOCH = const(b"", tf.string, name=callbacks.TASK_NODE)  # Set for each epoch and part.
CAPTURED_EPOCH = [(EPOCH, tf.string)]


def gated(head: Node, number: int, sizes: Sequence[int], *, has_labels: bool) -> Node:
    """The elements of `head` that this worker owns. GateSizes explains the sizes."""
    rows = [stages.FLAG, *(labels.SPECS if has_labels else ())]

    def next_mask(call: Node, epoch: Node, gate: Node) -> list[Node]:
        arguments = [(call, tf.int64), (epoch, tf.string), (gate, tf.int64)]
        if not has_labels:
            answer = stages.callback(callbacks.MASK, arguments, [tf.bool, tf.bool])
            return [answer[0], answer[1]]
        types = [tf.bool, tf.bool, tf.string, tf.int64]
        answer = stages.callback(callbacks.LABELLED_MASK, arguments, types)
        tokens = labels.like(answer[1], tf.bool, labels.token(answer[3]))
        return [answer[0], answer[1], answer[2], tokens]

    masks = stages.mapped(
        stages.counting(stages.ENDLESS),
        [stages.FLAG, *(tf.TensorSpec([None], spec.dtype) for spec in rows)],
        next_mask,
        [*CAPTURED_EPOCH, (const([number, *sizes]), tf.int64)],
    )
    return stages.labelled_by(
        make("UnbatchDataset", stages.while_first(masks), **signature(rows)), head
    )


def passes(times: int, first: Node | int = 0) -> Node:
    """The numbers of a repeat's passes. TensorFlow's would stop at one where others took all."""
    return stages.taken_while(
        stages.counting(stages.ENDLESS if times < 0 else times, first),
        lambda _, epoch: [stages.callback(callbacks.IS_OPEN, [(epoch, tf.string)], [tf.bool])],
        CAPTURED_EPOCH,
    )
