"""Handles the state in a pipeline's graph functions: variables, tables and random generators.

TensorFlow writes a *copy* of each variable and table into a dataset's graph: a new handle, an
operation that fills it with the present value, and an Identity that passes the handle on. So every
worker gets its own in every epoch. Steps that run in the trainer get the *original* back. The
workers of an *ordered* stream, which is one that keeps the order of a local run, get a new copy
whenever the original has changed. A *generator* here is a random one, not a from_generator.

The functions from `unseed_random_ops` on settle two more things that depend on who runs a graph:
the seeds of random operations, and the order in which parallel stages give their elements.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import (
    GraphDef,
    Library,
    Node,
    const,
    handle_const,
    make,
    node_lists,
    parse,
    rewrite,
    walk,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    argument,
    constant_value,
    draws_random_numbers,
    first_tuning_input,
    public_name,
    stem,
)

# The operations that give a copy its value. Their first input is the handle, and the rest is data.
_FILLS = ("AssignVariableOp", "LookupTableImportV2")


def writes(node: Node, functions: Functions) -> bool:
    """Whether the node changes a variable or a table, other than by drawing random numbers."""
    return len(functions.written_resources(node)) > len(_generators_of(node, functions))


def variables_of(node: Node, functions: Functions) -> list[Node]:
    """The node's inputs that are variables or mutable tables, other than generators."""
    if not (given := mutable_inputs(node)):
        return []
    return [copy for copy in given if copy.inputs[0] not in _generators_of(node, functions)]


def has_variables(root: Node, functions: Functions) -> bool:
    """Whether the pipeline uses a variable or a mutable table, other than a random generator's."""
    return any(variables_of(node, functions) for node in walk(root))


def mutable_inputs(node: Node) -> list[Node]:
    """The copies of variables and mutable tables that a node's functions are given."""
    return [copy for copy in node.inputs if copy.op == "Identity" and _is_mutable(copy.inputs[0])]


def _is_mutable(handle: Node) -> bool:
    return handle.op == "VarHandleOp" or "MutableHashTable" in handle.op


def check_no_writes(root: Node, functions: Functions, local: Collection[str]) -> None:
    """Refuses a step that changes a variable or a table, unless `local` keeps it in the trainer."""
    for node in walk(root):
        if node.name not in local and writes(node, functions):
            raise PipelineError(
                f"The function of {public_name(node.op)} changes a variable or a table. Each "
                "worker would change its own copy, and the trainer's would stay as it is. "
                f"Apply this {public_name(node.op)} to the dataset that dsrun returns."
            )


def originals(dataset: tf.data.Dataset, root: Node) -> dict[str, tf.Tensor]:
    """The handles of the trainer's variables and tables, by the names of their copies in the graph.

    Those that only datasets inside functions use are missing.
    """
    captured, found = private.captured_by_functions(dataset), dict[str, tf.Tensor]()
    for node in filter(mutable_inputs, walk(root)):
        for function, given in _captures(node):
            pairs = zip(given, captured.get(function, ()))
            found |= {copy.name: handle for copy, handle in pairs if copy in mutable_inputs(node)}
    return found


def _captures(node: Node) -> Iterator[tuple[str, tuple[Node, ...]]]:
    """Each of a node's functions, with the inputs that it captures.

    An operation's definition lists its functions and their lists of captured arguments in the same
    order, as group_by_window does with three of each.
    """
    definition, start = private.op_definition(node.op), 0
    functions = (attr.name for attr in definition.attr if attr.type == "func")
    for declared in definition.input_arg:
        types = declared.type_list_attr
        size = len(node.attrs[types].list.type) if types else 1
        if types and declared.name.endswith("arguments"):
            yield node.attrs[next(functions)].func.name, node.inputs[start : start + size]
        start += size


def with_originals(root: Node, handles: Mapping[str, tf.Tensor]) -> Node:
    """The graph with the trainer's own variables and tables in the place of their copies."""

    def change(node: Node) -> Node:
        if node.name not in handles:
            return node
        return dataclasses.replace(handle_const(handles[node.name]), name=node.name)

    return rewrite(root, change) if handles else root


def holder_of(handles: list[tf.Tensor]) -> tf.data.Dataset:
    """An empty dataset whose graph has copies of these variables and tables, and no other data.

    `resource_digest` of it tells whether they have changed, without serializing the pipeline.
    """

    @tf.autograph.experimental.do_not_convert
    def capture(number: tf.Tensor) -> tf.Tensor:
        return tf.identity_n([number, *handles])[0]

    return tf.data.Dataset.range(0).map(capture)


def resource_digest(dataset: tf.data.Dataset) -> bytes:
    """A digest of the present values of a dataset's variables and tables."""
    total, root = hashlib.sha256(), parse(private.serialized_graph(dataset))[0]
    for node in walk(root):
        for value in node.inputs[1:] if node.op in _FILLS else ():
            total.update(value.attrs["value"].SerializeToString(deterministic=True))
    return total.digest()


def generators_in(root: Node, functions: Functions) -> list[Node]:
    """The variables of all random generators that the pipeline draws from."""
    return list({handle: None for node in walk(root) for handle in _generators_of(node, functions)})


def _generators_of(node: Node, functions: Functions) -> list[Node]:
    """The variables of tf.random.Generator and of Keras's seeds that a node draws from.

    Nothing in a graph marks those. So a variable counts as one if it looks like one, and the node
    both changes it and runs a random operation.
    """
    written = functions.written_resources(node)
    is_random = written and any("Random" in op or "Rng" in op for op in functions.ops(node))
    return list(filter(_holds_a_seed, written)) if is_random else []


def _holds_a_seed(handle: Node) -> bool:
    """Whether a variable looks like a random generator's state, which is two or three integers."""
    if handle.op != "VarHandleOp":
        return False
    shape = tf.TensorShape(handle.attrs["shape"].shape)
    return tf.as_dtype(handle.attrs["dtype"].type).is_integer and shape in ([2], [3])


def reseed_generators(root: Node, functions: Functions) -> Node:
    """Gives each copy of a random generator a random state, so that workers don't draw alike."""
    generators = set(generators_in(root, functions))

    def change(node: Node) -> Node:
        if node.op != "AssignVariableOp" or node.inputs[0] not in generators:
            return node
        shape = const(node.inputs[1].value.shape)
        drawn = make("RandomUniformInt", shape, const(0), const(2**30), T=tf.int64, Tout=tf.int64)
        return node.with_inputs({1: make("Cast", drawn, SrcT=tf.int64, DstT=node.attrs["dtype"])})

    return rewrite(root, change)


def generator_states(root: Node, functions: Functions) -> list[list[int]]:
    """The present state of each of the pipeline's random generators."""
    generators = generators_in(root, functions)
    given = [n for n in walk(root) if n.op == "AssignVariableOp" and n.inputs[0] in generators]
    return [assignment.inputs[1].value.tolist() for assignment in given]


def unseed_random_ops(graph: GraphDef) -> None:
    """Clears the seeds of the random operations in the graph's functions, in place.

    With a seed, every worker would apply the same augmentations, and again in each epoch.
    """
    for function in graph.library.function:
        for node in function.node_def:
            if "seed" in node.attr and draws_random_numbers(node.op):
                node.attr["seed"].i = node.attr["seed2"].i = 0


def fix_order(graph: GraphDef) -> None:
    """Makes parallel stages give the same order on every worker, whatever its number of cores."""
    for nodes, _ in node_lists(graph):
        _fix_order(nodes)


def fix_inner_order(graph: GraphDef) -> None:
    """As `fix_order`, but only inside the user's functions."""
    for function in graph.library.function:
        if not function.signature.name.startswith("dsrun_"):
            _fix_order(function.node_def)


def _fix_order(nodes: Any) -> None:
    """Makes these NodeDefs deterministic, in place.

    An interleave's order also depends on its cycle length, which by default follows the number of
    cores. Such a default is replaced by the value that it has on this host.
    """
    by_name = {node.name: node for node in nodes}
    for node in nodes:
        attrs = (
            {attr.name for attr in private.op_definition(node.op).attr} if stem(node.op) else set()
        )
        if "deterministic" in attrs:
            node.attr["deterministic"].s = b"true"
        if "sloppy" in attrs:
            node.attr["sloppy"].b = False
        if inputs := _automatic_inputs(node, by_name):
            is_parallel = stem(node.op) == "ParallelInterleave"
            # The last input is num_parallel_calls. Without it, only the cores limit the cycle.
            calls = constant_value(inputs[-1]) if is_parallel else math.inf
            inputs[0].attr["value"].CopyFrom(const(_automatic_cycle(calls)).attrs["value"])


def _automatic_inputs(node: Any, by_name: dict[str, Any]) -> list[Any]:
    """The NodeDefs of an interleave's inputs from its cycle length on, if that is AUTOTUNE.

    For any other node the list is empty.
    """
    if stem(node.op) not in ("Interleave", "ParallelInterleave"):
        return []
    inputs = [by_name.get(n.partition(":")[0]) for n in node.input if not n.startswith("^")]
    tuning = inputs[1 + len(node.attr["Targuments"].list.type) :]
    return tuning if constant_value(tuning[0]) == tf.data.AUTOTUNE else []


def order_settings(roots: Sequence[Node], library: Library) -> list[int]:
    """The shuffles' buffer sizes and the interleaves' cycle lengths.

    They decide the order of the elements, but the pipeline's fingerprint leaves them out, so a
    saved position records them apart. If an interleave inside a function leaves its cycle length to
    TensorFlow, this host's default is appended.
    """
    buffers = [argument(node, 1) for node in walk(*roots) if stem(node.op) == "Shuffle"]
    cycles = [length for root in roots for length in cycle_lengths(root)]
    for function in library.values():
        by_name = {node.name: node for node in function.node_def}
        if any(_automatic_inputs(node, by_name) for node in function.node_def):
            return [*buffers, *cycles, _automatic_cycle(None)]
    return [*buffers, *cycles]


def cycle_lengths(root: Node) -> list[int]:
    """The cycle length of each interleave. By default it depends on the host's number of cores."""
    found = [node for node in walk(root) if stem(node.op) in ("Interleave", "ParallelInterleave")]
    return [argument(node, first_tuning_input(node)) for node in found]


def _automatic_cycle(calls: float | None) -> int:
    """The cycle length that TensorFlow would pick on this host.

    `calls` is num_parallel_calls. It is negative for AUTOTUNE, and None where it is not known.
    """
    if calls is not None and calls > 0:
        return int(min(calls, len(os.sched_getaffinity(0))))
    # Outside a function, TensorFlow writes its choice into the graph.
    probe = tf.data.Dataset.range(0).interleave(
        tf.data.Dataset.range, num_parallel_calls=tf.data.AUTOTUNE
    )
    return argument(parse(private.serialized_graph(probe))[0], 1)
