"""A plan in words."""

from __future__ import annotations

import textwrap

from dsrun.engine.graph import Node, walk
from dsrun.plan.operations import is_dataset, kind_of, public_name
from dsrun.plan.planner import Plan

_PLACES = {
    "every worker": "all workers run it alike, and then each keeps its own share",
    "divided": "each worker runs it on its share",
    "one worker": "one worker runs it for the whole epoch",
    "removed": "not needed: the data is the same without it",
    "trainer": "it runs in this process",
}


def describe(plan: Plan) -> str:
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
        return kind_of(node.op).value + short

    rows = [("operation", "runs on", "why")]
    rows += [(public_name(n.op), place(n), reason(n)) for n in walk(plan.original) if is_dataset(n)]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{width}}  {where:12}  {why}" for name, where, why in rows]
    used = {where for _, where, _ in rows}
    lines += ["", *(f"{where}: {text}" for where, text in _PLACES.items() if where in used)]
    for warning in plan.warnings:
        lines += ["", textwrap.fill(f"Warning: {warning}", 100)]
    return "\n".join(lines)
