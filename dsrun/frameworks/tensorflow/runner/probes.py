"""Has a task announce each example before it works on it, so that one which kills it is named."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, Node, add_to, const
from dsrun.frameworks.tensorflow.graph.sequential import make_sequential
from dsrun.frameworks.tensorflow.private import FunctionDef
from dsrun.frameworks.tensorflow.runner.gates import TaskGates
from dsrun.frameworks.tensorflow.runner.labeller import describe
from dsrun.net.messages.workers import NoteSuspect

NOTE = "dsrun_note_suspect"
_LONGEST_VALUE = 300
_MOST_VALUES = 4


def watch(graph: GraphDef, task: str) -> None:
    make_sequential(graph)
    for function in graph.library.function:
        names = [argument.name for argument in function.signature.input_arg]
        if labels.LABEL in names and function.node_def:
            _watch(function, names.index(labels.LABEL), task)


def _watch(function: FunctionDef, width: int, task: str) -> None:
    arguments = [(a.name, tf.as_dtype(a.type)) for a in function.signature.input_arg[:width]]
    shown = [(name, dtype) for name, dtype in arguments if tensors.is_seen(dtype)]
    types = [tf.string, *(dtype for _, dtype in shown)]

    def announce(*given: Node) -> Node:
        return stages.callback(NOTE, [(const(task, tf.string), tf.string), *zip(given, types)], [])

    function.signature.is_stateful = True
    work = list(function.node_def)
    before = add_to(function, [labels.LABEL, *(name for name, _ in shown)], announce)[0]
    add_to(function, [], lambda: announce(const(b"", tf.string)))
    after = function.node_def[-1]
    for node in work:
        node.input.append(f"^{before.partition(':')[0]}")
        after.input.append(f"^{node.name}")
    function.signature.control_output.append(after.name)
    function.control_ret[after.name] = after.name


def note(gates: TaskGates, label: bytes, *values: Any) -> list[Any]:
    if gates.labeller:
        shown = ", ".join(map(_shown, values[:_MOST_VALUES]))
        text = f"{describe(label, gates.width)}, which is {shown}" if label else ""
        gates.ask(NoteSuspect(label, text, gates.labeller.tracker.has_made, task=gates.name))
    return []


def _shown(value: Any) -> str:
    array = np.array(value, object if isinstance(value, bytes) else None)
    text = repr(array.ravel()[:8].tolist() if array.ndim else array.item())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
