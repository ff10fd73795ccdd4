"""Sends a pipeline's Python functions along with its graph. See runner.python_calls."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import environment, pickling
from dsrun.frameworks.python.inheritance.settings import Settings, Surroundings
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import labels, stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Node,
    const,
    function_output,
    make,
    rewrite,
    walk,
)
from dsrun.frameworks.tensorflow.plan.functions import PYTHON_CALLS, Functions
from dsrun.frameworks.tensorflow.plan.intake import GRAPH_LIMIT_BYTES
from dsrun.frameworks.tensorflow.plan.operations import is_a, is_dataset, public_name
from dsrun.frameworks.tensorflow.plan.python_inspection import CodeInspection
from dsrun.frameworks.tensorflow.runner import python_calls

Callables = dict[bytes, Any]  # By token.

# Each task has its own variables, and any function can find one by name, however deeply nested.
_HANDLE = make(
    "VarHandleOp",
    shared_name="dsrun_python",
    dtype=tf.int64,
    shape=tf.compat.v1.AttrValue(shape=tf.TensorShape([1]).as_proto()),
)


def callables(root: Node, functions: Functions) -> Callables:
    """TensorFlow forgets a Python function unless something holds it, as the result does."""
    found: Callables = {}
    for node in walk(root):
        for function in functions.reached(node):
            for inner in function.node_def:
                if inner.op in PYTHON_CALLS:
                    found[inner.attr["token"].s] = _look_up(inner.attr["token"].s.decode(), node)
    return found


def _look_up(token: str, caller: Node) -> Any:
    if token.startswith("dsrun"):
        raise PipelineError(
            "This pipeline already reads from a dsrun service, and can't be sent again. Send the "
            "whole pipeline once, or leave this part of it in the trainer."
        )
    if (function := private.registered_callback(token)) is None:
        raise PipelineError(
            f"The function of {public_name(caller.op)} calls Python code that this process does "
            "not have, as happens when a saved model holds a tf.py_function. Build it again here."
        )
    return function


class Attached(NamedTuple):
    """A graph for a process that has none of its Python functions."""

    work: Node
    warnings: list[str]
    generators: list[Any]  # Of random numbers, in the order in which a runner finds its copies.


def attach(
    work: Node, undivided: Node, functions: Functions, key: bytes, tolerant: bool = False
) -> Attached:
    """The functions are looked for in `undivided`, where dsrun has not yet wrapped any.

    `tolerant` says that errors are ignored after `work`.
    """
    nodes = walk(undivided)
    reached = {f.signature.name: f for node in nodes for f in functions.reached(node)}
    found = callables(undivided, functions)
    tolerant |= any(
        is_a(node, "IgnoreErrors") or "IgnoreErrorsDataset" in functions.ops(node) for node in nodes
    )
    signed, inspection = _signed(list(found.values()), tolerant, key)
    warnings = [
        f"This pipeline's Python code adds to {counter}. Each worker starts each epoch with the "
        "value that it has now. If the data depends on it, take the number from enumerate(), or "
        "send the dataset again for each epoch."
        for counter in inspection.counters[:1]
    ]
    arguments = [
        (const(np.frombuffer(signed, np.uint8), tf.uint8), tf.uint8),
        (const(os.getcwdb(), tf.string), tf.string),
    ]
    # This runs when a task starts, where no ignore_errors() can hide that it failed.
    handle = stages.callback(python_calls.LOAD, arguments, [tf.int64])
    numbers = {token: number for number, token in enumerate(found)}
    callers = {name for name in reached if functions.ops(Node(name)) & PYTHON_CALLS}
    loading = dataclasses.replace(
        make("AssignVariableOp", _HANDLE, handle, dtype=tf.int64),
        defines=tuple(_redirected(reached[name], numbers) for name in reached if name in callers),
    )
    source = next(filter(is_dataset, walk(work)))

    def change(node: Node) -> Node:
        controls = (*node.controls, loading) if node is source else node.controls
        if node is not source and not node.defines:
            return node
        defines = tuple(
            _redirected(f, numbers) if f.signature.name.partition(labels.COPY)[0] in callers else f
            for f in node.defines
        )
        return dataclasses.replace(node, controls=controls, defines=defines)

    work = rewrite(work, change)
    return Attached(work, warnings, inspection.generators)


def _signed(functions: list[Any], tolerant: bool, key: bytes) -> tuple[bytes, CodeInspection]:
    attempts: list[CodeInspection] = []

    def contents() -> pickling.Contents:
        attempts.append(inspection := CodeInspection(ignores_errors=tolerant))
        found = inspection.late_imports, inspection.generators, Settings(with_torch=False)
        first = Surroundings(environment.changed()), functions
        return pickling.Contents(first, found, inspection.substitute)

    signed = pickling.dumps(contents, key, "this pipeline's Python code", is_strict=True).data
    if len(signed) > GRAPH_LIMIT_BYTES - 2**20:
        raise PipelineError(
            f"This pipeline's Python code holds {len(signed):,} bytes of data, and a TensorFlow "
            "graph can't exceed 2 GB. Have the code read the data from files."
        )
    return signed, attempts[-1]


def _redirected(original: Any, numbers: dict[bytes, int]) -> Any:
    """A function whose Python calls go to the task's copies."""
    function = private.FunctionDef()
    function.CopyFrom(original)
    function.signature.is_stateful = True  # Or TensorFlow may run it before the copies exist.

    def add(name: str, node: Node, *inputs: str) -> str:
        function.node_def.add(name=name, op=node.op, input=inputs, attr=node.attrs)
        return function_output(name, node.op)

    calls = [node for node in function.node_def if node.op in PYTHON_CALLS]
    for call in [node for node in calls if node.attr["token"].s in numbers]:
        variable = add(f"{call.name}/dsrun_variable", _HANDLE)
        handle = add(f"{call.name}/dsrun_handle", make("ReadVariableOp", dtype=tf.int64), variable)
        number = add(f"{call.name}/dsrun_number", const(numbers[call.attr["token"].s]))
        call.input[:] = [handle, number, *call.input]
        types_in = call.attr["Tin"].list.type
        types_in[:] = [tf.int64.as_datatype_enum] * 2 + list(types_in)
        eager = call.op == "EagerPyFunc"
        call.op = call.op if eager else "PyFunc"
        call.attr["token"].s = (python_calls.CALL_EAGERLY if eager else python_calls.CALL).encode()
    return function
