"""From a dataset to the graph that workers run and the tail that the trainer runs."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import sys
from collections.abc import Iterator

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, rewrite, walk
from dsrun.frameworks.tensorflow.graph.transfer import PLANNED, TIMED, may_be_packed
from dsrun.frameworks.tensorflow.plan import (
    caches,
    counts,
    function_state,
    intake,
    packing,
    paths,
    python,
    seeds,
)
from dsrun.frameworks.tensorflow.plan.fingerprint import fingerprint, shard_indices
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    argument,
    drop_remainder_index,
    is_a,
    is_dataset,
    kind_of,
    public_name,
)
from dsrun.frameworks.tensorflow.plan.split import (
    CannotSplit,
    HasGenerator,
    Splitter,
    collapses,
    needs_all_inputs,
    on_one_worker,
)

_KEEP_ELEMENTS = {Kind.SHUFFLE, Kind.REPEAT, Kind.HINT, Kind.CACHE}
_KEEP_COUNTS = _KEEP_ELEMENTS | {Kind.MAP, Kind.BATCH}
_IGNORE_ORDER = _KEEP_COUNTS | {Kind.ELEMENTWISE, Kind.EXPAND}


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the planner needs to know of the service and of the stream's readers."""

    workers: int
    divided: bool = True  # False where every worker runs the whole pipeline.
    shared: bool = False  # Several ranks read one stream.
    optimize: bool = True
    # The service's, which signs Python code. The default suits a plan that is never run.
    key: bytes = dataclasses.field(default_factory=secrets.token_bytes, repr=False)
    packs: bool = False  # The reader can take small elements in packs.


@dataclasses.dataclass
class Plan:
    """Which part of a pipeline runs where, and what the user is to be told about that."""

    setting: Setting
    original: Node
    library: Library
    sent: Node  # The part of `original` that the workers compute.
    work: Node  # What each worker runs for it.
    fingerprint: str
    shards: list[int]
    seeds: list[seeds.Seeds] = dataclasses.field(default_factory=list)
    options: list[Node] = dataclasses.field(default_factory=list)
    paths: list[bytes] = dataclasses.field(default_factory=list)
    heads: list[Node] = dataclasses.field(default_factory=list)
    removed: set[str] = dataclasses.field(default_factory=set)
    uneven: set[str] = dataclasses.field(default_factory=set)
    one_worker: bool = False
    packing: str = ""
    runs_python: bool = False  # On the workers, so a second run may give other elements.
    callables: python.Callables = dataclasses.field(default_factory=dict)  # Held for the tail.
    warnings: list[str] = dataclasses.field(default_factory=list)

    def is_sure_of(self, cardinality: int) -> bool:
        """Whether the cardinality that TensorFlow gives for the pipeline is more than a guess."""
        with _room_to_recurse(len(walk(self.original))):
            return not any(counts.is_guessed(node, cardinality) for node in walk(self.original))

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

        return rewrite(self.original, change)


def make_plan(dataset: tf.data.Dataset, setting: Setting) -> Plan:
    root, library = intake.read(dataset)
    functions = Functions(library)
    callables = python.callables(root, functions)
    mark = fingerprint(root, library, callables)
    plan = Plan(setting, root, library, root, root, mark, shard_indices(root), callables=callables)
    cache = caches.first_random(root, functions) if setting.divided else None
    tail = caches.readers_of(root, cache) if cache else []
    if cache:
        _check_tail(cache, tail, setting)
        plan.sent = cache.inputs[0]

    work, reads_variables = function_state.reseed_generators(plan.sent, functions)
    if reads_variables:
        plan.warnings.append(
            "This pipeline reads a tf.Variable. The workers get the value that it has now, and "
            "won't see later changes. Send the dataset again after changing it."
        )
    resolved = caches.resolve(_without_hints(work, plan), functions, setting.divided)
    plan.removed |= resolved.removed
    plan.work, plan.seeds = seeds.make_settable(resolved.root, resolved.frozen, setting.divided)
    plan.paths = paths.sample(plan.work, functions)
    undivided, plan.runs_python = plan.work, bool(python.callables(plan.work, functions))
    # Python code may wait for the trainer between two elements, and costs more than a message.
    if setting.packs and setting.optimize and not plan.runs_python:
        _pack(plan, functions)
    if setting.divided:
        with _room_to_recurse(len(walk(plan.work))):
            _divide(plan, functions, tail)
    if plan.runs_python:
        plan.work, warnings = python.attach(plan.work, undivided, functions, setting.key)
        plan.warnings += warnings
    return plan


def _pack(plan: Plan, functions: Functions) -> None:
    if may_be_packed(plan.sent.specs):
        with _room_to_recurse(len(walk(plan.work))):
            has_tail = plan.sent is not plan.original
            batched = (
                None if has_tail else packing.planned(plan.work, functions, plan.setting.workers)
            )
        plan.work, plan.packing = (batched, PLANNED) if batched else (plan.work, TIMED)


def _check_tail(cache: Node, tail: list[Node], setting: Setting) -> None:
    obstacles = [public_name(node.op) for node in tail if kind_of(node.op) not in _KEEP_COUNTS]
    if "ignore_errors" in obstacles:
        raise PipelineError(
            "This cache follows a random operation or Python code, so it has to run in the "
            "trainer, where ignore_errors can't skip a worker's errors. Move the cache before that "
            "operation, or ignore_errors before the cache."
        )
    if setting.shared and (obstacles or caches.file_of(cache)):
        trouble = f"the {obstacles[0]} after it would see" if obstacles else "its file would hold"
        raise PipelineError(
            "This cache follows a random operation or Python code, so it has to run in the "
            f"trainer, where {trouble} only one rank's share. Move the cache before that operation."
        )


def _without_hints(root: Node, plan: Plan) -> Node:
    """Options are applied again at the very end; shard(SHARD_HINT) is what the gate does."""

    def change(node: Node) -> Node:
        if is_a(node, "Options"):
            plan.options.append(node)
        elif is_a(node, "Shard") and argument(node, 1) == tf.data.experimental.SHARD_HINT:
            plan.removed.add(node.name)
        else:
            return node
        return node.inputs[0]

    return rewrite(root, change)


def _divide(plan: Plan, functions: Functions, tail: list[Node]) -> None:
    splitter = Splitter(functions, plan.setting.workers, plan.setting.optimize)
    try:
        if any(map(functions.is_generator, walk(plan.work))):
            raise HasGenerator("from_generator can't be divided")
        _check_order_free(tail, functions)
        _check_known(plan.work, functions)
        reshapes = any(kind_of(n.op) not in _KEEP_ELEMENTS for n in tail)
        work = splitter.split(plan.work, same_elements=reshapes)
        if racing := seeds.racing_node(splitter.heads, plan.work):
            raise CannotSplit(f"{public_name(racing.op)} reads ahead in a shuffle that is repeated")
        repeated = {node.name for node in walk(*splitter.heads)}
        costly = [node for node in walk(plan.work) if not functions.are_light(node)]
        held = [node for node in costly if node.name in repeated]
        if splitter.blockers:
            name = public_name(splitter.blockers[0].op)
            if held and len(held) == len(costly):
                raise CannotSplit(f"{name} needs its whole input, and no costly work follows it")
            what = f"the {public_name(held[-1].op)}" if held else "all the reading"
            plan.warnings.append(
                f"Every worker repeats {what} before {name}, because {name} needs its whole input. "
                "More workers won't speed that part up. See dsrun.explain(dataset)."
            )
    except CannotSplit as reason:
        plan.work, plan.one_worker = on_one_worker(plan.work), True
        plan.warnings.append(
            f"This pipeline runs whole on one worker, which is slow: {reason}. {reason.fix}"
        )
    else:
        plan.work, plan.heads = work, splitter.heads
        plan.uneven = {node.name for node in splitter.uneven} - {packing.NAME}


def _check_order_free(tail: list[Node], functions: Functions) -> None:
    """The trainer's cache holds the elements in the order in which they arrived."""
    batched = False
    for node in tail:
        kind = kind_of(node.op)
        reads_batches = collapses(node) if kind is Kind.MAP else kind not in _KEEP_ELEMENTS
        if (
            kind not in _IGNORE_ORDER
            or (batched and reads_batches)
            or (kind is Kind.BATCH and drop_remainder_index(node))
            or (kind is Kind.EXPAND and needs_all_inputs(node, functions))
        ):
            raise CannotSplit(f"{public_name(node.op)} needs the cache to keep the local order")
        batched |= kind is Kind.BATCH


def _check_known(root: Node, functions: Functions) -> None:
    for node in walk(root):
        is_unknown = (is_dataset(node) or node is root) and kind_of(node.op) is Kind.UNKNOWN
        is_unknown |= "output_shapes" in node.attrs and not is_dataset(node)
        if op := node.op if is_unknown else functions.unknown_op(node):
            raise CannotSplit(f"{public_name(op)} {Kind.UNKNOWN.value}")


@contextlib.contextmanager
def _room_to_recurse(nodes: int) -> Iterator[None]:
    """A loop of concatenate() calls makes a graph deeper than Python's default limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 3 * nodes)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
