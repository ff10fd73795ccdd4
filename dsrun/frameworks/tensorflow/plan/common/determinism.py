"""Tells what is fixed about a pipeline's elements and their order.

Some functions here find which order the program has asked for, and whether its shuffles have seeds.
The others (`why_base_may_differ`, `why_steps_may_differ`) tell whether a second reading gives the
same examples in the same order. Recovery from a fault rests on that, since it knows the examples
that were delivered only by their positions.

An *expansion* is a flat_map or an interleave. Its *base* is the dataset that its function makes,
before any final maps, filters and shuffles. In `flat_map(lambda name:
TFRecordDataset(name).map(parse))` that is the TFRecordDataset. A `Node` is an operation of the
pipeline itself, and a NodeDef is one inside a graph function.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.common import seeds
from dsrun.frameworks.tensorflow.plan.common.operations import (
    GENERATOR,
    Functions,
    Kind,
    argument,
    constant_value,
    draws_random_numbers,
    is_dataset,
    kind_of,
    listed_datasets,
    public_name,
    sources_of,
    stem,
)
from dsrun.frameworks.tensorflow.private import FunctionDef

# With these kinds, such as a filter, an element's value decides whether and where it comes out.
_BY_VALUE = (Kind.ELEMENTWISE, Kind.ORDERED, Kind.REGROUP, Kind.CHOOSE, Kind.IGNORE_ERRORS)
# How the names of tf.random.Generator's operations begin.
_DRAWS_FROM_A_VARIABLE = ("RngReadAndSkip", "StatefulUniform", "StatefulStandardNormal")

# The operations that may follow a base, without the "Dataset" in their names.
_AFTER_BASE = ("Map", "ParallelMap", "Filter", "Shuffle", "Prefetch", "IgnoreErrors", "Options")


class Order(NamedTuple):
    """Whether a stream keeps the local order. `why` completes a sentence that ends in "because"."""

    is_kept: bool
    why: str


def demanded_order(dataset: tf.data.Dataset) -> Order | None:
    """The order that the program has asked TensorFlow to keep, or None if it has not."""
    if private.is_op_determinism_enabled():
        return Order(True, "op determinism is enabled")
    if dataset.options().deterministic:
        return Order(True, "its options say deterministic=True")
    return None


def why_order_is_free(dataset: tf.data.Dataset, root: Node, functions: Functions) -> str:
    """How the program has allowed elements to come out of order. Empty if it has not."""
    for node in walk(root):
        attrs = [node.attrs, *(i.attr for f in functions.reached(node) for i in f.node_def)]
        if any("deterministic" in a and a["deterministic"].s == b"false" for a in attrs):
            return f"its {public_name(node.op)} has deterministic=False"
    return "its options say deterministic=False" if dataset.options().deterministic is False else ""


def has_fixed_order(root: Node, frozen: set[str], functions: Functions) -> bool:
    """Whether every pass over the pipeline gives its elements in the same order.

    `frozen` names the nodes before a cache. They don't count, as the cache keeps their first order.
    """
    return not any(
        seeds.changes_each_time(node) or _has_unseeded_order(node, functions)
        for node in walk(root)
        if node.name not in frozen
    )


def has_a_seed(root: Node, functions: Functions) -> bool:
    """Whether the program has given a seed to a shuffle, a Dataset.random or a random operation.

    Shuffles and Dataset.random count only in the pipeline itself. Inside its functions, only
    operations with seed attributes count, such as RandomUniform.
    """
    inner = [each for n in walk(root) for f in functions.reached(n) for each in f.node_def]
    return any(_is_given_a_seed(node) for node in filter(seeds.is_seeded_op, walk(root))) or any(
        draws_random_numbers(each.op) and (each.attr["seed"].i or each.attr["seed2"].i)
        for each in inner
    )


def _is_given_a_seed(node: Node) -> bool:
    """Whether a shuffle or Dataset.random has a seed. TensorFlow writes (0, 0) for none."""
    first = seeds.first_seed_input(node)
    return bool(argument(node, first) or argument(node, first + 1))


def is_seeded(root: Node, functions: Functions) -> bool:
    """Whether two processes that build this pipeline get the same order."""
    if not all(map(_is_given_a_seed, filter(seeds.is_seeded_op, walk(root)))):
        return False
    return not any(_has_unseeded_order(node, functions) for node in walk(root))


def _has_unseeded_order(node: Node, functions: Functions) -> bool:
    """Whether one of the node's functions makes a shuffle without a seed."""
    return any(map(unseeded_orders, functions.reached(node)))


def unseeded_orders(function: FunctionDef) -> list[tuple[Any, int]]:
    """The shuffles and Dataset.random calls in a function that have no seed.

    Each is a NodeDef, and comes with the index of the first of its two seed inputs.
    """
    by_name = {node.name: node for node in function.node_def}
    found: list[tuple[Any, int]] = []
    for node in function.node_def:
        first = seeds.FIRST_SEED_INPUT.get(stem(node.op) or "")
        # ShuffleDatasetV2 has no seed inputs.
        if first is not None and node.op != "ShuffleDatasetV2":
            given = [by_name.get(name.partition(":")[0]) for name in node.input[first : first + 2]]
            if all(constant_value(seed) == 0 for seed in given):
                found.append((node, first))
    return found


def has_random_op(ops: Iterable[str]) -> bool:
    """Whether any of these operations draws random numbers, from a seed or from a generator."""
    return any(draws_random_numbers(op) or op.startswith(_DRAWS_FROM_A_VARIABLE) for op in ops)


def why_base_may_differ(expansion: Node, function: FunctionDef, functions: Functions) -> str:
    """Why an expansion's base may give other examples for the same input. Empty if it can't.

    `function` is the expansion's own. The datasets that it captures, or is given as elements, count
    as part of the base.
    """
    later = {node.name for node in after_base(function)}
    own = [node for node in function.node_def if node.name not in later]
    given = sources_of(expansion)[1:]
    # The input's elements may be datasets, from a list of those or from a map that makes them.
    if any(spec.dtype == tf.variant for spec in expansion.inputs[0].specs):
        listed = listed_datasets(expansion.inputs[0])
        if any(map(seeds.changes_each_time, walk(*listed))):
            return "a shuffle inside a list of datasets is repeated"
        # `stem` is None for an operation that makes no dataset, so these are the nodes whose
        # functions make datasets.
        makers = [n for n in walk(expansion.inputs[0]) if any(map(stem, functions.ops(n)))]
        given += listed + [node for node in makers if kind_of(node.op) is Kind.MAP]
    # Examples are known by their positions in the base. So a shuffle without a seed does no harm
    # after the base, but within it, it changes which example has which position. An example is
    # `TFRecordDataset(name).shuffle(100).take(10)`, whose take picks by position.
    if any(node.name not in later for node, _ in unseeded_orders(function)):
        return "a shuffle without a seed comes before an operation that goes by position"
    return why_steps_may_differ([*own, *filter(is_dataset, walk(*given))], functions)


def why_steps_may_differ(nodes: list[Any], functions: Functions) -> str:
    """Why these Nodes or NodeDefs may give other examples the next time. Empty if they can't.

    An example with other random values, as from an augmentation, counts as the same one.

    So `map(augment)` alone passes. `map(augment).filter(f)` does not, since the random values may
    then decide which examples come out.
    """
    reached = [function for node in nodes for function in functions.reached(node)]
    ops = {node.op for node in nodes} | {n.op for function in reached for n in function.node_def}
    if GENERATOR in ops:
        return "a generator can't be read twice alike"
    if unknown := sorted(op for op in ops if stem(op) and kind_of(op) is Kind.UNKNOWN):
        return f"{public_name(unknown[0])} is not known to give the same elements twice"
    if any(map(unseeded_orders, reached)) or "RandomShuffle" in ops:
        return "a shuffle without a seed comes before an operation that goes by position"
    # A draw outside of a map, as in a filter's predicate, may always decide what comes out. A draw
    # in a map can only do so if some operation goes by the values.
    others = [node for node in nodes if kind_of(node.op) is not Kind.MAP]
    direct = {op for node in others for op in (node.op, *functions.ops(node))}
    goes_by_value = "UnbatchDataset" in ops or any(kind_of(op) in _BY_VALUE for op in ops)
    if has_random_op(direct) or (goes_by_value and has_random_op(ops)):
        return "random numbers decide which elements there are"
    return ""


def after_base(function: FunctionDef) -> list[Any]:
    """The NodeDefs that an expansion's function applies to its base, the last one first.

    It walks back from the function's result, over Identity and the operations of _AFTER_BASE. It
    stops at a dataset that is used twice, and at a map without preserve_cardinality, which may end
    its dataset early.
    """
    by_name = {node.name: node for node in function.node_def}
    used = [name for node in function.node_def for name in node.input if name[0] != "^"]
    uses = collections.Counter(name.partition(":")[0] for name in [*used, *function.ret.values()])
    found, (reference,) = [], function.ret.values()
    while (node := by_name.get(reference.partition(":")[0])) and uses[node.name] == 1:
        is_map, kept = (
            stem(node.op) in ("Map", "ParallelMap"),
            node.attr.get("preserve_cardinality"),
        )
        stops = is_map and not (kept and kept.b)
        if stops or not (node.op == "Identity" or stem(node.op) in _AFTER_BASE):
            break
        found.append(node)
        reference = node.input[0]
    return found
