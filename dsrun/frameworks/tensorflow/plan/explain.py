"""Puts a plan into words, for `dsrun.explain` and for the advice on a slow pipeline.

A plan (see common.plan) is of one of two kinds. An *ordered* one keeps the order of a local run. It
has a *skeleton*, which the trainer runs, and *segments*, which are runs of the user's operations
(their *members*) that workers apply. A segment has *lanes* if it expands each input, such as a
file, into a series of elements. It is *keyed* if its random draws depend only on each element's
position. An *unordered* plan has no skeleton. Every worker runs its *heads*, the cheap start of the
pipeline, in full, and runs the rest on its own share of the data.
"""

from __future__ import annotations

import textwrap

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.common.operations import (
    PYTHON_CALLS,
    Functions,
    is_dataset,
    kind_of,
    step_name,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.net.arrays import FLAT

# The legend of the table's column "runs on".
_PLACES = {
    "every worker": "all workers run it alike, and then each keeps its own share",
    "divided": "each worker runs it on its share",
    "one worker": "one worker runs it for the whole epoch",
    "kept": "each worker keeps its share for later passes, as far as --cache-size allows",
    "removed": "not needed: the data is the same without it",
    "trainer": "it runs in this process",
}
_PYTHON_IS_COPIED = (
    "Python code: the workers get a copy of it, and of the data that it refers to, as they are "
)
# The two endings of that sentence: for a stream that follows changes to Python's data, and for one
# that does not.
_FOLLOWED = (
    "when each epoch begins. A step that turns out to change that data moves to the trainer."
)
_FROZEN = "when the dataset is sent. Each epoch starts from that copy, with new random seeds."


def describe(plan: Plan) -> str:
    """A table of where each operation runs and why, and paragraphs on what follows from that."""
    paragraphs = [_order(plan), _exactness(plan)]
    if plan.packing not in ("", FLAT):
        paragraphs.append("The elements are small, so they travel in packs.")
    if any(work.runs_python for work in plan.works) if plan.skeleton else plan.runs_python:
        is_followed = plan.follows_state and plan.skeleton
        paragraphs.append(_PYTHON_IS_COPIED + (_FOLLOWED if is_followed else _FROZEN))
    paragraphs += [f"Warning: {warning}" for warning in plan.warnings]
    return "\n\n".join([_table(plan), *(textwrap.fill(text, 100) for text in paragraphs)])


def _table(plan: Plan) -> str:
    """A row for each operation, and a legend of the places that the rows name."""
    functions = Functions(plan.library)
    sent = set(walk(plan.sent))
    repeated = {node.name for node in walk(*plan.heads)}
    segments = plan.skeleton.segments if plan.skeleton else []
    held_by = {member.name: segment for segment in segments for member in segment.members}

    def place(node: Node) -> str:
        """Where the operation runs, as a key of _PLACES."""
        if node not in sent:
            return "trainer"
        if node.name in plan.removed:
            return "kept" if node.name in plan.kept else "removed"
        if plan.skeleton and node.name not in held_by:
            return "trainer"
        if held_by[node.name].undivided if plan.skeleton else plan.one_worker:
            return "one worker"
        return "every worker" if node.name in repeated else "divided"

    def reason(node: Node) -> str:
        """The text of the column "why": why it stays in the trainer, or else what it does."""
        if why := plan.local.get(node.name):
            return why
        if functions.is_generator(node):
            return "a source in Python, which can't be divided"
        mixed = ", but other ones than locally" if node.name in plan.mixed else ""
        python = "; calls Python" if functions.ops(node) & PYTHON_CALLS else ""
        return kind_of(node.op).value + mixed + python

    nodes = [node for node in walk(plan.original) if is_dataset(node)]
    # TensorFlow builds from_generator as a flat_map over one dummy element, which gets no row.
    dummies = {node.inputs[0] for node in nodes if functions.is_generator(node)}
    rows = [("operation", "runs on", "why")]
    rows += [(step_name(n, functions), place(n), reason(n)) for n in nodes if n not in dummies]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{width}}  {where:12}  {why}" for name, where, why in rows]
    used = {where for _, where, _ in rows}
    lines += ["", *(f"{where}: {text}" for where, text in _PLACES.items() if where in used)]
    return "\n".join(lines)


def limits(plan: Plan) -> tuple[str, str]:
    """Two texts on what more workers can do for the pipeline, of which at most one is not empty.

    The first says why they can't help at all. The second says which steps they can't take over.
    """
    stays = " ".join(
        f"A step stays in the trainer: {why}." for why in sorted({*plan.local.values()})
    )
    segments = plan.skeleton.segments if plan.skeleton else []
    if plan.skeleton and not segments:
        return stays or "It has no step that workers could take over.", ""
    if all(segment.undivided for segment in segments) if plan.skeleton else plan.one_worker:
        return f"Its source can't be divided, and no map follows that. {stays}".strip(), ""
    return "", stays


def _exactness(plan: Plan) -> str:
    """The paragraph on what a fault loses, and on whether an epoch can be resumed."""
    if plan.inexact:
        return (
            f"The stream is not exact, because {plan.inexact}. It loses what a failed worker held, "
            "with a warning, and has a state only between epochs."
        )
    text = "The stream is exact: each example arrives once, whatever fails."
    if why := resuming.why_not_resumable(plan):
        return f"{text} It can't be resumed in mid-epoch, because {why}."
    if doubt := resuming.assumption(plan):
        return f"{text} It can be resumed in mid-epoch. Both hold only if {doubt}."
    return f"{text} It can be resumed in mid-epoch."


def _order(plan: Plan) -> str:
    """The paragraph on whether the stream is ordered, why, and at what cost."""
    if not plan.skeleton:
        return (
            f"The stream is not ordered, because {plan.order.why}. Elements come as the workers "
            "finish them."
        )
    trips = len(plan.skeleton.segments)
    costs = [
        "a late worker holds up the others once a bounded buffer is full",
        "the operations marked trainer take this process's time",
    ]
    if trips > 1:
        costs.append(f"the data goes to the workers and back {trips} times")
    if any(segment.has_lanes and not segment.undivided for segment in plan.skeleton.segments):
        costs.append("files whose turn has yet to come are read only as far as that buffer allows")
    if any(work.is_keyed for work in plan.works):
        costs.append("a worker makes one element at a time, so that random draws repeat")
    return f"The stream is ordered, because {plan.order.why}. The cost: {'; '.join(costs)}."
