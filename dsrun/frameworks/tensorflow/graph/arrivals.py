"""The stages through which a trainer's graph takes elements from Python. See trainer.passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature

OPEN, NEXT = "dsrun_open", "dsrun_next"


class Decoding(Protocol):
    """How a reader's arrays become elements."""

    @property
    def carriers(self) -> list[tf.DType]: ...

    def receiving(self, carried: Node, finish: Callable[[Node], Node], /) -> Node: ...


def arrivals(
    feed: Node, transfer: Decoding, finish: Callable[[Node], Node] = lambda node: node
) -> Node:
    """What the feed with this number gives. `finish` adds stages that change no element."""
    captured = [(feed, tf.int64)]

    def start(_: Node, feed: Node) -> Node:
        once = stages.single(
            [stages.callback(OPEN, [(feed, tf.int64)], [tf.int64])], [stages.INDEX]
        )
        return make("RepeatDataset", once, const(-1), **signature([stages.INDEX]))

    numbers = stages.flat_mapped(stages.counting(1), [stages.INDEX], start, captured)
    types = [tf.bool, tf.bool, *transfer.carriers]

    def poll(*arguments: Node) -> list[Node]:
        carriers = const([dtype.as_datatype_enum for dtype in transfer.carriers])
        answer = stages.callback(NEXT, [(node, tf.int64) for node in (*arguments, carriers)], types)
        return [answer[index] for index in range(len(types))]

    answers = stages.mapped(numbers, [tf.TensorSpec(None, t) for t in types], poll, captured)
    return transfer.receiving(stages.where_first(stages.while_first(answers)), finish)
