"""Tells whether a planned stream can be resumed in mid-epoch, and what must then be unchanged.

A *state* is the saved position of a stream. An *ordered* plan, which is one with a `skeleton`,
saves a count of elements. To resume, it runs the pipeline again and skips that many at the node
named START. Its *segments* are the runs of steps that workers apply. An unordered plan saves the
ids of the examples, which are counted at the end of its *heads*, the part that every worker runs in
full. A plan's *tail* is a cache of random elements, and what follows it in the trainer.

Saved states hold the digests that are made here, so the way they are computed must never change.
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
    """Why no state can say where an epoch stands. Empty if one can.

    In an ordered plan, each segment before START must give the same elements when it runs again.
    One whose random draws are fixed by position (`is_keyed`) does. A generator or an operation that
    dsrun does not know is trusted to.
    """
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
    """What dsrun must take on trust when it reads an ordered stream up to some element again.

    The text completes "only if ...", and is empty if there is nothing.
    """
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
    """A digest of the times at which the files of that sample were last changed."""
    return _digest([checksums.changed_at_ns(path) for path in plan.paths])


def order_digest(plan: Plan) -> str:
    """A digest of the settings that decide what a saved position means, such as shuffle buffers."""
    # Positions count the whole pipeline's elements, unless workers divide it after its heads.
    is_whole = plan.skeleton or plan.one_worker
    roots = [plan.original] if is_whole else plan.heads
    return _digest(function_state.order_settings(roots, plan.library))


def _digest(numbers: Sequence[int]) -> str:
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]
