"""What the planner is told (`Setting`), what it decides (`Plan`), and checks on the result.

A *stream* is a pipeline as the service delivers it, and its *reader* is the code that receives it.
*Ranks* are the processes of a distributed training run, and may share one stream. There are two
kinds of plan:

- An *ordered* stream keeps the order of a local run. Workers run its *segments*, which are runs of
  costly steps, and the trainer runs the rest, which is its *skeleton* (see plan.ordered).
- In an *unordered* stream each worker runs the whole graph, and filters called *gates* pick its
  share (see plan.unordered). Elements may carry *labels*, which hold the ids of their examples, so
  that a fault loses none.

Either may have a *tail*: a cache of random elements and all that follows it, which the trainer runs
on what the workers deliver. A *pack* is several small elements in one message.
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

    ordered: bool | None = None  # What the user passed as `ordered`.
    # This rank's number and the number of ranks that share the stream. None if it reads alone.
    place: Placement | None = None
    lockstep: bool = False  # All of those ranks must get the same number of elements.
    # Partners are other processes of the launch that may give the same rank, as they do in tensor
    # parallelism, and then expect the same elements.
    has_partners: bool = False
    # The partners share this stream, so they must get the same elements even without seeds.
    binds_partners: bool = False
    # How many workers the service was started with. Unlike Setting.workers, all ranks agree on it.
    workers: int = 2


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the planner needs to know of the service and of the stream's readers."""

    workers: int  # How many workers to plan for.
    divided: bool = True  # False where every worker runs the whole pipeline.
    optimize: bool = True  # False turns off speed-ups such as packs. The data stays the same.
    # The service's key, which signs pickled Python code. The default suits a plan that never runs.
    key: bytes = dataclasses.field(default_factory=secrets.token_bytes, repr=False)
    packs: bool = False  # The reader can take small elements in packs.
    reader: OrderCapableReader | None = None  # None if the reader can't keep an order.
    shared: bool = False  # Several ranks read one stream.
    wants_labels: bool = False  # The reader records which examples it has had.
    # The plan is only shown, or replaces an earlier one. So it must not count as one more sending
    # of the pipeline, which would change its random draws.
    is_dry_run: bool = False
    folder: bytes = dataclasses.field(default_factory=os.getcwdb)  # Where relative paths start.
    serving: int = 0  # How many workers are up, which may be fewer than `workers`. 0 if not given.


@dataclasses.dataclass
class Plan:
    """Which part of a pipeline runs where, and what the user is to be told about that."""

    setting: Setting
    original: Node  # The user's pipeline.
    library: Library  # Its graph functions, by name.
    sent: Node  # All of `original` that comes before the tail.
    work: Node  # `sent` as rewritten. In an unordered plan, it is what each worker runs.
    fingerprint: str  # A digest that is equal in all processes that build this pipeline.
    shards: list[int]  # The index of each shard() in the pipeline.
    seeds: list[seeds.Seeds] = dataclasses.field(default_factory=list)  # One for each shuffle.
    # For each of those, the handle of the shuffle's seed generator in the trainer, or b"".
    generators: list[bytes] = dataclasses.field(default_factory=list)
    # Why each step that must stay in the trainer does so, by the step's name.
    local: dict[str, str] = dataclasses.field(default_factory=dict)
    # The trainer's variables and tables, by the names of their copies in the graph.
    originals: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Steps with state are looked for, and stay in the trainer, if the stream is ordered.
    follows_state: bool = False
    # The with_options nodes, which were taken out and are applied at the end of the workers' graph.
    options: list[Node] = dataclasses.field(default_factory=list)
    paths: list[bytes] = dataclasses.field(default_factory=list)  # A sample of its files.
    heads: list[Node] = dataclasses.field(default_factory=list)  # What comes before each gate.
    # The names of the caches and shard hints that were taken out, since they change no data.
    removed: set[str] = dataclasses.field(default_factory=set)
    # The removed caches that workers should keep, by the name of the node before each.
    caches: dict[str, WorkerCache] = dataclasses.field(default_factory=dict)
    # The names of the removed caches that workers do keep.
    kept: set[str] = dataclasses.field(default_factory=set)
    # The names of the batch operations whose batches hold other examples than they do locally.
    mixed: set[str] = dataclasses.field(default_factory=set)
    # For each operation that is not TensorFlow's own, the module that workers import to get it.
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    order: Order = dataclasses.field(default=Order(False, "its reader can't keep an order"))
    # Only an ordered plan has these two. Its workers run `works`, one for each segment, not `work`.
    skeleton: Skeleton | None = None
    works: list[SegmentWork] = dataclasses.field(default_factory=list)
    one_worker: bool = False  # Nothing could be divided.
    # What the workers of an unordered stream must know of its labels, gates and caches.
    tracing: Tracing = dataclasses.field(default_factory=Tracing)
    # A text that says where the gates are. A saved position holds it, since ids count positions at
    # the gates, and mean other examples if those move.
    gates: str = ""
    inexact: str = "each worker runs all of it"  # Why a fault loses elements. Empty if none does.
    packing: str = ""  # How small elements are put together for their trip. See net.arrays.
    runs_python: bool = False  # `work` calls Python code.
    # The pipeline's Python functions. TensorFlow forgets them unless they are held, and the tail
    # may call them.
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
        """The trainer's graph: the original pipeline, with `delivered` in the place of `sent`.

        Its caches get storage of their own, its assert_cardinality steps are dropped, and its
        functions use the trainer's own variables and tables.
        """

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
    """Refuses a plan with a tail, for a reader that runs nothing in the trainer.

    `reader` is what the message calls that reader.
    """
    if plan.has_tail:
        raise PipelineError(
            "This pipeline has a cache after a random operation or Python code, which would have "
            f"to run in the trainer, and {reader} can't do that. Move the cache before that "
            "operation, or remove it."
        )


def check_no_python(plan: Plan) -> None:
    """Refuses a plan whose workers would run Python code.

    This is for dsrun.dds, whose graphs must also run on a plain tf.data service.
    """
    if plan.runs_python:
        raise PipelineError(
            "dsrun.dds can't send tf.py_function, tf.numpy_function or from_generator, because its "
            "graphs must run on any tf.data service. Use dsrun.send_to_data_service, or apply the "
            "Python step to the dataset that dsrun.dds returns."
        )


def check_endless(plan: Plan, cardinality: int) -> None:
    """Refuses a finite dataset for the cross-trainer cache, which needs an endless one.

    That is the mode in which several trainers, such as the trials of a hyperparameter search, read
    the same elements. A dataset whose length TensorFlow doesn't know passes only if some part of it
    may go on for ever.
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
    """Whether what the workers compute goes on for ever, as far as can be told.

    `cardinality` is what TensorFlow gives for the pipeline. Where that is unknown or a guess, a
    pipeline counts as endless if it has an endless part, and nothing like take or zip to stop it.
    """
    if cardinality >= 0 or not estimates.may_not_end(plan.sent):
        return False
    is_sure = cardinality == tf.data.INFINITE_CARDINALITY and plan.is_sure_of(cardinality)
    return is_sure or not any(is_a(node, *STOP_EARLY) for node in walk(plan.sent))
