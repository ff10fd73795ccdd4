"""What a plan means for a saved state: whether it has one, and what that must agree with."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature, walk
from dsrun.frameworks.tensorflow.plan import function_state, repeatability, seeking
from dsrun.frameworks.tensorflow.plan.functions import GENERATOR, Functions
from dsrun.frameworks.tensorflow.plan.operations import is_a
from dsrun.frameworks.tensorflow.plan.plan import Plan
from dsrun.frameworks.tensorflow.plan.skeleton import START
from dsrun.frameworks.tensorflow.runner import stamps


def why_not(plan: Plan) -> str:
    """Why no state can say where an epoch stands. Empty if one can."""
    if plan.has_tail:
        return "its cache runs in the trainer, and is not saved"
    if not plan.skeleton:
        return plan.inexact
    functions = Functions(plan.library)
    for work in plan.works:
        members = list(work.segment.members)
        is_after = any(node.name == START for node in walk(work.segment.inputs))
        if not (is_after or work.is_keyed or _has_generator(members, functions)):
            why = repeatability.of_steps(members, functions)
            if why and not work.segment.is_unknown:
                return f"{why}. With tf.random.set_seed and ordered=True they repeat"
    return ""


def doubt(plan: Plan) -> str:
    """What dsrun must take on trust where it reads an ordered stream up to some element again."""
    members = [member for work in plan.works for member in work.segment.members]
    if _has_generator(members, Functions(plan.library)):
        return "its generator gives the same elements each time"
    if any(node.name in plan.local and not is_a(node, "Cache") for node in walk(plan.work)):
        return "the state of its steps in the trainer is as it was when that epoch began"
    return ""


def _has_generator(nodes: Sequence[Node], functions: Functions) -> bool:
    return any(GENERATOR in functions.ops(node) for node in nodes)


def files_digest(plan: Plan) -> str:
    return _digest([stamps.of_file(path) for path in plan.paths])


def times_digest(plan: Plan) -> str:
    return _digest([stamps.changed_at_ns(path) for path in plan.paths])


def order_digest(plan: Plan) -> str:
    is_whole = plan.skeleton or plan.one_worker
    roots = [plan.original] if is_whole else plan.heads
    return _digest(function_state.order_settings(roots, plan.library))


def _digest(numbers: Sequence[int]) -> str:
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]


def without(dataset: Node, taken: Sequence[Sequence[int]]) -> Node:
    """Each list says how many elements each of some ranks took in turn, of what was left."""
    start = 0
    for counts in taken:
        start += min(counts) * len(counts)
        if left := [row >= count for row in range(min(counts), max(counts)) for count in counts]:
            dataset, start = _only(seeking.seek(dataset, const(start)), left), 0
    return seeking.seek(dataset, const(start))


def _only(dataset: Node, flags: Sequence[bool]) -> Node:
    """Without those of its first elements whose flag is off."""
    declared = signature([stages.FLAG])
    always = stages.single([const(True, tf.bool)], [stages.FLAG])
    always = make("RepeatDataset", always, const(-1), **declared)
    first = stages.sliced([const(flags, tf.bool)], [stages.FLAG])
    return stages.labelled_by(make("ConcatenateDataset", first, always, **declared), dataset)
