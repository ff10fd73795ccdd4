"""Whether a stream keeps the local order, and why."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import seeds
from dsrun.frameworks.tensorflow.plan.functions import (
    Functions,
    constant_value,
    draws_random_numbers,
)
from dsrun.frameworks.tensorflow.plan.operations import argument, public_name, stem


class Order(NamedTuple):
    """`why` completes a sentence that ends in "because"."""

    is_kept: bool
    why: str


def demanded(dataset: tf.data.Dataset) -> Order | None:
    """What the program has told TensorFlow about the order of this pipeline."""
    if private.is_op_determinism_enabled():
        return Order(True, "op determinism is enabled")
    return (
        Order(True, "its options say deterministic=True")
        if dataset.options().deterministic
        else None
    )


def leave_given(dataset: tf.data.Dataset, root: Node, functions: Functions) -> str:
    """How the program has allowed another order. Empty if it has not."""
    for node in walk(root):
        attrs = [node.attrs, *(i.attr for f in functions.reached(node) for i in f.node_def)]
        if any("deterministic" in a and a["deterministic"].s == b"false" for a in attrs):
            return f"its {public_name(node.op)} has deterministic=False"
    return "its options say deterministic=False" * (dataset.options().deterministic is False)


def is_fixed(root: Node, frozen: set[str], functions: Functions) -> bool:
    """Whether each pass has one order. `frozen` names the nodes whose first one a cache keeps."""
    return not any(
        seeds.changes_each_time(node) or _has_unseeded_order(node, functions)
        for node in walk(root)
        if node.name not in frozen
    )


def has_a_seed(root: Node, functions: Functions) -> bool:
    """Whether the program has asked for any shuffle or draw to repeat."""
    inner = [each for n in walk(root) for f in functions.reached(n) for each in f.node_def]
    return any(_is_given_a_seed(node) for node in filter(seeds.is_seeded_op, walk(root))) or any(
        draws_random_numbers(each.op) and (each.attr["seed"].i or each.attr["seed2"].i)
        for each in inner
    )


def _is_given_a_seed(node: Node) -> bool:
    first = seeds.FIRST_SEED_INPUT[stem(node.op) or ""]
    return bool(argument(node, first) or argument(node, first + 1))


def is_seeded(root: Node, functions: Functions) -> bool:
    """Whether two processes that build this pipeline get the same order."""
    if not all(map(_is_given_a_seed, filter(seeds.is_seeded_op, walk(root)))):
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
