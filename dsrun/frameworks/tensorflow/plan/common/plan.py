"""What the planner is told (`Setting`), what it decides (`Plan`), and what readers need of a plan.

An *ordered* stream keeps the local order: the trainer runs its *skeleton*, and workers its
*segments* (see plan.ordered). In an *unordered* one each worker runs the whole graph, and *gates*
pick its share (see plan.unordered). A plan's *tail* is the end of the pipeline that the trainer
runs on what the workers deliver: a cache of random elements, and all after it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from dsrun.config.placement import Placement
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, rewrite, walk
from dsrun.frameworks.tensorflow.plan.common import (
    caches,
    estimates,
    function_state,
    python_functions,
    seeds,
)
from dsrun.frameworks.tensorflow.plan.common.caches import WorkerCache
from dsrun.frameworks.tensorflow.plan.common.determinism import Order
from dsrun.frameworks.tensorflow.plan.common.operations import (
    GENERATOR,
    STOP_EARLY,
    Functions,
    is_a,
)
from dsrun.net.messages.data import Tracing

if TYPE_CHECKING:
    from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import SegmentWork, Skeleton


@dataclasses.dataclass(frozen=True)
class OrderCapableReader:
    """Describes a reader that can run a skeleton, and so can keep the local order."""

    ordered: bool | None = None  # The argument `ordered`.
    place: Placement | None = None  # Among the ranks that share the stream, if there are several.
    lockstep: bool = False  # All of those ranks must get the same number of elements.
    has_partners: bool = False  # Other processes of its launch may give the same rank.
    binds_partners: bool = False  # They share the stream, so they must agree even without seeds.
    workers: int = 2  # As the service was started, which all ranks agree on.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the planner needs to know of the service and of the stream's readers."""

    workers: int
    divided: bool = True  # False where every worker runs the whole pipeline.
    optimize: bool = True
    # The service's, which signs Python code. The default suits a plan that is never run.
    key: bytes = dataclasses.field(default_factory=secrets.token_bytes, repr=False)
    packs: bool = False  # The reader can take small elements in packs.
    reader: OrderCapableReader | None = None
    shared: bool = False  # Several ranks read one stream.
    wants_labels: bool = (
        False  # The reader records which examples it has had, so labels are wanted.
    )
    is_dry_run: bool = False  # It is only shown or replaces another, so it must leave no trace.
    folder: bytes = dataclasses.field(default_factory=os.getcwdb)  # Of relative paths.
    serving: int = 0  # How many workers are up, where that is fewer than the plan is for.


@dataclasses.dataclass
class Plan:
    """Which part of a pipeline runs where, and what the user is to be told about that."""

    setting: Setting
    original: Node
    library: Library
    sent: Node  # The part of `original` that the workers compute.
    work: Node  # What each worker runs for it.
    fingerprint: str
    shards: list[int]  # The index of each shard() in the pipeline.
    seeds: list[seeds.Seeds] = dataclasses.field(default_factory=list)
    generators: list[bytes] = dataclasses.field(default_factory=list)  # One for each of the seeds.
    # Why each step that must stay in the trainer does so, by the step's name.
    local: dict[str, str] = dataclasses.field(default_factory=dict)
    # The trainer's variables and tables, by the names of their copies in the graph.
    originals: dict[str, Any] = dataclasses.field(default_factory=dict)
    follows_state: bool = False  # The stream is ordered, if the pipeline has any state.
    options: list[Node] = dataclasses.field(default_factory=list)  # Taken out, to be applied last.
    paths: list[bytes] = dataclasses.field(default_factory=list)  # A sample of its files.
    heads: list[Node] = dataclasses.field(default_factory=list)  # What comes before each gate.
    removed: set[str] = dataclasses.field(default_factory=set)  # Nodes that change no data.
    # The removed caches that workers should keep, by the name of the node before each.
    caches: dict[str, WorkerCache] = dataclasses.field(default_factory=dict)
    kept: set[str] = dataclasses.field(default_factory=set)  # Those that they do, by their own.
    # The batches that hold other examples than they do locally.
    mixed: set[str] = dataclasses.field(default_factory=set)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # See op_modules.
    order: Order = dataclasses.field(default=Order(False, "its reader can't keep an order"))
    skeleton: Skeleton | None = None  # Of an ordered stream, which has `works` and no `work`.
    works: list[SegmentWork] = dataclasses.field(default_factory=list)
    one_worker: bool = False  # Nothing could be divided.
    tracing: Tracing = dataclasses.field(default_factory=Tracing)
    gates: str = ""  # Where they are, which decides what an id means.
    inexact: str = "each worker runs all of it"  # Why a fault loses elements. Empty if none does.
    packing: str = ""  # How small elements are put together for their trip. See net.arrays.
    runs_python: bool = False  # On the workers, so a second run may give other elements.
    # The pipeline's Python functions, which must stay alive for the tail.
    callables: python_functions.Callables = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def has_tail(self) -> bool:
        return self.sent is not self.original

    def is_sure_of(self, cardinality: int) -> bool:
        """Whether the cardinality that TensorFlow gives for the pipeline is more than a guess."""
        with room_to_recurse(len(walk(self.original))):
            return not any(estimates.is_guessed(node, cardinality) for node in walk(self.original))

    def with_tail(self, delivered: Node) -> Node:
        """The trainer's graph, on top of the elements that the workers deliver."""

        stores: dict[bytes, Node] = {}  # A graph has a copy of a cache for each use of it.

        def change(node: Node) -> Node:
            if node.name == self.sent.name:
                return delivered
            if is_a(node, "AssertCardinality"):
                return node.inputs[0]
            if is_a(node, "Cache"):
                return stores.setdefault(caches.identity(node), caches.detached(node))
            return node

        return function_state.with_originals(rewrite(self.original, change), self.originals)


@contextlib.contextmanager
def room_to_recurse(nodes: int) -> Iterator[None]:
    """Raises the recursion limit for a graph of so many nodes.

    A loop of concatenate() calls makes a graph deeper than Python's default limit.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 3 * nodes)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def check_no_tail(plan: Plan, reader: str) -> None:
    """Refuses a plan with a tail, for a `reader` that runs nothing in the trainer."""
    if plan.has_tail:
        raise PipelineError(
            "This pipeline has a cache after a random operation or Python code, which would have "
            f"to run in the trainer, and {reader} can't do that. Move the cache before that "
            "operation, or remove it."
        )


def check_no_python(plan: Plan) -> None:
    """Refuses a plan whose workers would run Python code, for dsrun.dds."""
    if plan.runs_python:
        raise PipelineError(
            "dsrun.dds can't send tf.py_function, tf.numpy_function or from_generator, because its "
            "graphs must run on any tf.data service. Use dsrun.send_to_data_service, or apply the "
            "Python step to the dataset that dsrun.dds returns."
        )


def check_endless(plan: Plan, cardinality: int) -> None:
    """Refuses a finite dataset, for the cross-trainer cache.

    A length that TensorFlow doesn't know is still finite where nothing repeats for ever.
    """
    functions = Functions(plan.library)

    def may_give_for_ever(node: Node) -> bool:
        is_open_source = is_a(node, "DataService") or GENERATOR in functions.ops(node)
        return is_open_source or functions.repeat_for_ever(node)

    may_be_endless = cardinality == tf.data.UNKNOWN_CARDINALITY and (
        estimates.may_not_end(plan.original) or any(map(may_give_for_ever, walk(plan.original)))
    )
    if cardinality != tf.data.INFINITE_CARDINALITY and not may_be_endless:
        raise PipelineError(
            "The cross-trainer cache needs an infinite dataset, and this one is finite. "
            "End the pipeline with repeat()."
        )


def is_endless(plan: Plan, cardinality: int) -> bool:
    """Whether what the workers compute goes on for ever, as far as can be told."""
    if cardinality >= 0 or not estimates.may_not_end(plan.sent):
        return False
    is_sure = cardinality == tf.data.INFINITE_CARDINALITY and plan.is_sure_of(cardinality)
    return is_sure or not any(is_a(node, *STOP_EARLY) for node in walk(plan.sent))
