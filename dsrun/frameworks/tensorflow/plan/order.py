"""Whether a stream keeps the local order, and why."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import seeds
from dsrun.frameworks.tensorflow.plan.functions import Functions, constant_value
from dsrun.frameworks.tensorflow.plan.operations import argument, is_a, public_name, stem


class Order(NamedTuple):
    """`why` completes a sentence that ends in "because"."""

    is_kept: bool
    why: str


def demanded(dataset: tf.data.Dataset) -> Order | None:
    """What the program has told TensorFlow about the order of this pipeline."""
    if private.is_op_determinism_enabled():
        return Order(True, "op determinism is enabled")
    if (wish := dataset.options().deterministic) is not None:
        return Order(wish, f"its options say deterministic={wish}")
    return None


def by_default(root: Node, frozen: set[str], functions: Functions, *, is_endless: bool) -> Order:
    """`frozen` names the nodes whose first order a cache keeps."""
    for node in walk(root):
        attrs = [node.attrs, *(i.attr for f in functions.reached(node) for i in f.node_def)]
        if any("deterministic" in a and a["deterministic"].s == b"false" for a in attrs):
            return Order(False, f"its {public_name(node.op)} has deterministic=False")
        is_changing = seeds.changes_each_time(node) or _has_unseeded_order(node, functions)
        if is_changing and node.name not in frozen:
            name = "shuffle" if is_a(node, "Shuffle") else public_name(node.op)
            return Order(False, f"its {name} gives each pass another order")
    if is_endless:
        return Order(False, "it is endless")
    return Order(True, "it is finite, and has no stage that reshuffles")


def is_seeded(root: Node, functions: Functions) -> bool:
    """Whether two processes that build this pipeline get the same order."""
    for node in walk(root):
        first = seeds.FIRST_SEED_INPUT.get(stem(node.op) or "", 0)
        if seeds.is_seeded_op(node) and not (argument(node, first) or argument(node, first + 1)):
            return False
    return not any(_has_unseeded_order(node, functions) for node in walk(root))


def _has_unseeded_order(node: Node, functions: Functions) -> bool:
    """Whether one of the node's functions makes a shuffle without a seed."""
    return any(map(unseeded_orders, functions.reached(node)))


def unseeded_orders(function: private.FunctionDef) -> list[tuple[Any, int]]:
    """The shuffles in a function that have no seed, each with the place of its first seed input."""
    by_name = {node.name: node for node in function.node_def}
    found: list[tuple[Any, int]] = []
    for node in function.node_def:
        first = seeds.FIRST_SEED_INPUT.get(stem(node.op) or "")
        if first is not None and node.op != "ShuffleDatasetV2":
            given = [by_name.get(name.partition(":")[0]) for name in node.input[first : first + 2]]
            if all(constant_value(seed) == 0 for seed in given):
                found.append((node, first))
    return found
