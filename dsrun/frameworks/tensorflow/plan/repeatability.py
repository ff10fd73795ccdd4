"""Whether a second reading gives the same elements in the same order, which exactness rests on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import expansions, order, seeds
from dsrun.frameworks.tensorflow.plan.functions import GENERATOR, Functions, draws_random_numbers
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    is_dataset,
    kind_of,
    public_name,
    sources_of,
    stem,
)
from dsrun.frameworks.tensorflow.private import FunctionDef

# With these, where an element goes depends on its value.
_PICKY = (Kind.ELEMENTWISE, Kind.ORDERED, Kind.REGROUP, Kind.CHOOSE, Kind.IGNORE_ERRORS)
_DRAWS_FROM_A_VARIABLE = ("RngReadAndSkip", "StatefulUniform", "StatefulStandardNormal")


def draws(ops: Iterable[str]) -> bool:
    return any(draws_random_numbers(op) or op.startswith(_DRAWS_FROM_A_VARIABLE) for op in ops)


def of_base(expansion: Node, function: FunctionDef, functions: Functions) -> str:
    """Why what an expansion makes of an input may differ the next time. Empty if it can't."""
    later = {node.name for node in expansions.after_base(function)}
    own = [node for node in function.node_def if node.name not in later]
    given = sources_of(expansion)[1:]
    if any(spec.dtype == tf.variant for spec in expansion.inputs[0].specs):
        lists = [node for node in walk(expansion.inputs[0]) if kind_of(node.op) is Kind.SOURCE]
        listed = [dataset for node in lists for dataset in sources_of(node)]
        if any(map(seeds.changes_each_time, walk(*listed))):
            return "a shuffle inside a list of datasets is repeated"
        makers = [n for n in walk(expansion.inputs[0]) if any(map(stem, functions.ops(n)))]
        given += listed + [node for node in makers if kind_of(node.op) is Kind.MAP]
    if any(node.name not in later for node, _ in order.unseeded_orders(function)):
        return "a shuffle without a seed comes before an operation that goes by position"
    return of_steps([*own, *filter(is_dataset, walk(*given))], functions)


def of_steps(nodes: list[Any], functions: Functions) -> str:
    """The same for these Nodes or NodeDefs. Random values alone make no other example."""
    reached = [function for node in nodes for function in functions.reached(node)]
    ops = {node.op for node in nodes} | {n.op for function in reached for n in function.node_def}
    if GENERATOR in ops:
        return "a generator can't be read twice alike"
    if unknown := sorted(op for op in ops if stem(op) and kind_of(op) is Kind.UNKNOWN):
        return f"{public_name(unknown[0])} is not known to give the same elements twice"
    if any(map(order.unseeded_orders, reached)) or "RandomShuffle" in ops:
        return "a shuffle without a seed comes before an operation that goes by position"
    others = [node for node in nodes if kind_of(node.op) is not Kind.MAP]
    direct = {op for node in others for op in (node.op, *functions.ops(node))}
    is_picky = "UnbatchDataset" in ops or any(kind_of(op) in _PICKY for op in ops)
    if draws(direct) or (is_picky and draws(ops)):
        return "random numbers decide which elements there are"
    return ""
