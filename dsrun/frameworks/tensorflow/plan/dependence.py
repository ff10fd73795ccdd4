"""Whether an operation's elements depend on which examples are its neighbours."""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import seeds
from dsrun.frameworks.tensorflow.plan.counts import may_not_end
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    drop_remainder_index,
    is_a,
    kind_of,
    sources_of,
)


def may_drop(node: Node) -> bool:
    """Whether it leaves a short last batch out."""
    if is_a(node, "GroupByWindow"):
        return any(spec.shape.rank and spec.shape[0] for spec in node.specs)
    return kind_of(node.op) is Kind.BATCH and drop_remainder_index(node) is not None


def collapses(step: Node) -> bool:
    """Whether a map does away with the batch axis, which makes each batch an example."""
    given = {spec.shape[0] for spec in step.inputs[0].specs if spec.shape.rank}
    return any(
        spec.shape[0] not in {None, *given} if spec.shape.rank else spec.shape.rank == 0
        for spec in step.specs
        if spec.dtype != tf.variant
    )


def needs_all_inputs(expansion: Node, functions: Functions) -> bool:
    """Whether what one input turns into depends on the inputs before it.

    An endless dataset keeps the later ones out, and a captured shuffle changes with each use.
    """
    captured = sources_of(expansion)[1:]
    lists = [n for n in walk(expansion.inputs[0]) if kind_of(n.op) is Kind.SOURCE]
    listed = [dataset for node in lists for dataset in sources_of(node)]
    return (
        functions.repeat_for_ever(expansion)
        or any(map(may_not_end, captured + listed))
        or any(map(seeds.changes_each_time, walk(*captured)))
    )
