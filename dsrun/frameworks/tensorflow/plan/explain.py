"""A plan in words."""

from __future__ import annotations

import textwrap

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.functions import PYTHON_CALLS, Functions
from dsrun.frameworks.tensorflow.plan.operations import is_dataset, kind_of, public_name
from dsrun.frameworks.tensorflow.plan.planner import Plan

_PLACES = {
    "every worker": "all workers run it alike, and then each keeps its own share",
    "divided": "each worker runs it on its share",
    "one worker": "one worker runs it for the whole epoch",
    "removed": "not needed: the data is the same without it",
    "trainer": "it runs in this process",
}
_PYTHON = (
    "Python code: the workers get a copy of it, and of the data that it refers to, as they are "
    "when the dataset is sent. Each epoch starts from that copy, with new random seeds."
)


def describe(plan: Plan) -> str:
    functions = Functions(plan.library)
    sent = set(walk(plan.sent))
    repeated = {node.name for node in walk(*plan.heads)}

    def place(node: Node) -> str:
        if node not in sent:
            return "trainer"
        if node.name in plan.removed:
            return "removed"
        if plan.one_worker:
            return "one worker"
        return "every worker" if node.name in repeated else "divided"

    def reason(node: Node) -> str:
        short = "; each worker's last batch may be short" if node.name in plan.uneven else ""
        python = "; calls Python" if functions.ops(node) & PYTHON_CALLS else ""
        return kind_of(node.op).value + python + short

    def row(node: Node) -> tuple[str, str, str]:
        if functions.is_generator(node):
            return "from_generator", place(node), "a source in Python, which can't be divided"
        return public_name(node.op), place(node), reason(node)

    nodes = [node for node in walk(plan.original) if is_dataset(node)]
    dummies = {node.inputs[0] for node in nodes if functions.is_generator(node)}
    rows = [("operation", "runs on", "why")]
    rows += [row(node) for node in nodes if node not in dummies]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{width}}  {where:12}  {why}" for name, where, why in rows]
    used = {where for _, where, _ in rows}
    lines += ["", *(f"{where}: {text}" for where, text in _PLACES.items() if where in used)]
    if plan.packing:
        lines += ["", "The elements are small, so they travel in packs."]
    if plan.runs_python:
        lines += ["", textwrap.fill(_PYTHON, 100)]
    for warning in plan.warnings:
        lines += ["", textwrap.fill(f"Warning: {warning}", 100)]
    return "\n".join(lines)
