"""What a plan means for a saved state: whether it has one, and what that must agree with.

Saved states hold the digests that are made here, so those must never change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.common import determinism, function_state
from dsrun.frameworks.tensorflow.plan.common.operations import GENERATOR, Functions, is_a
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import START
from dsrun.frameworks.tensorflow.runner.common import checksums


def why_not_resumable(plan: Plan) -> str:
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
            why = determinism.why_steps_may_differ(members, functions)
            if why and not work.segment.is_unknown:
                return f"{why}. With tf.random.set_seed and ordered=True they repeat"
    return ""


def assumption(plan: Plan) -> str:
    """What dsrun must take on trust where it reads an ordered stream up to some element again."""
    members = [member for work in plan.works for member in work.segment.members]
    if _has_generator(members, Functions(plan.library)):
        return "its generator gives the same elements each time"
    if any(node.name in plan.local and not is_a(node, "Cache") for node in walk(plan.work)):
        return "the state of its steps in the trainer is as it was when that epoch began"
    return ""


def _has_generator(nodes: Sequence[Node], functions: Functions) -> bool:
    """Whether any of the nodes runs a from_generator."""
    return any(GENERATOR in functions.ops(node) for node in nodes)


def files_digest(plan: Plan) -> str:
    """A digest of the checksums of a sample of the pipeline's files."""
    return _digest([checksums.of_file(path) for path in plan.paths])


def times_digest(plan: Plan) -> str:
    """A digest of the times at which those files were last changed."""
    return _digest([checksums.changed_at_ns(path) for path in plan.paths])


def order_digest(plan: Plan) -> str:
    """A digest of the settings that decide what a saved position means, such as shuffle buffers."""
    is_whole = plan.skeleton or plan.one_worker
    roots = [plan.original] if is_whole else plan.heads
    return _digest(function_state.order_settings(roots, plan.library))


def _digest(numbers: Sequence[int]) -> str:
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]
