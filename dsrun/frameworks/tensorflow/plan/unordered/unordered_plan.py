"""Plans an unordered stream, in which each worker runs the whole graph on its own share.

It also chooses how small elements are packed into larger messages.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature, walk
from dsrun.frameworks.tensorflow.graph.transfer import (
    PACK_BYTES,
    are_stackable,
    element_bytes,
    may_be_flattened,
    may_be_packed,
)
from dsrun.frameworks.tensorflow.plan.common import function_state, paths, python_functions, seeds
from dsrun.frameworks.tensorflow.plan.common.caches import WorkerCache
from dsrun.frameworks.tensorflow.plan.common.estimates import count
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    Kind,
    argument,
    drop_remainder_index,
    is_a,
    is_dataset,
    kind_of,
    public_name,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.plan.unordered.gate_placement import (
    CannotDivide,
    GatePlacer,
    collapses,
    needs_all_inputs,
    on_one_worker,
)
from dsrun.frameworks.tensorflow.plan.unordered.labelling import Labelled, Unlabelled, Untraceable
from dsrun.net.arrays import FLAT, PACK_ELEMENTS, PLANNED, TIMED
from dsrun.net.messages.data import Tracing

_STALE = (
    "Its stream is not ordered, so each worker starts each epoch with the value that it has now. "
    "An ordered stream follows changes."
)
_KEEP_ELEMENTS = {Kind.SHUFFLE, Kind.REPEAT, Kind.HINT, Kind.CACHE}
KEEP_COUNTS = _KEEP_ELEMENTS | {Kind.MAP, Kind.BATCH}
_ELEMENT_BY_ELEMENT = {Kind.SOURCE, Kind.MAP, Kind.ELEMENTWISE, Kind.BATCH, Kind.HINT}
_IGNORE_ORDER = KEEP_COUNTS | {Kind.ELEMENTWISE, Kind.EXPAND}

NAME = "dsrun_pack"

_IN_MEMORY = ("Range", "TensorSlice", "Tensor", "List")
_NEVER_WAIT = {
    Kind.MAP, Kind.SHUFFLE, Kind.REPEAT, Kind.POSITIONAL, Kind.ZIP, Kind.CONCATENATE, Kind.HINT
}  # fmt: skip
_PACKS_EACH = 8  # With fewer in an epoch, some workers and ranks would get none.
_LEAST_ELEMENTS = 32


@dataclasses.dataclass
class Division:
    """What each worker runs. `obstacle` says what keeps some or all of that from being divided."""

    work: Node
    packing: str
    heads: list[Node] = dataclasses.field(default_factory=list)
    mixed: set[str] = dataclasses.field(default_factory=set)
    obstacle: str = ""
    repeated: str = ""  # What every worker repeats for the obstacle. Empty where one runs all.
    tracing: Tracing = dataclasses.field(default_factory=Tracing)
    gates: str = ""
    untraceable: Untraceable | None = None
    kept: set[str] = dataclasses.field(default_factory=set)

    def has_local_batches(self, whole: Node) -> bool:
        """Whether it is exact, and gives the local elements of `whole`, only in another order."""
        in_heads = {node.name for node in walk(*self.heads)}
        divided = [n for n in walk(whole) if is_dataset(n) and n.name not in in_heads]
        keeps = all(kind_of(node.op) in _ELEMENT_BY_ELEMENT for node in divided)
        return keeps and not (self.obstacle or self.mixed or self.untraceable)

    @property
    def is_on_one_worker(self) -> bool:
        return bool(self.obstacle and not self.repeated)

    def apply(self, plan: Plan, functions: Functions) -> None:
        undivided, advice = plan.work, _advice(plan, functions)
        plan.work, plan.packing, plan.heads = self.work, self.packing, self.heads
        plan.mixed, plan.one_worker = self.mixed, self.is_on_one_worker
        plan.tracing, plan.gates, plan.kept = self.tracing, self.gates, self.kept
        if self.tracing.width or self.untraceable:
            plan.inexact = str(self.untraceable or "")
        if plan.one_worker:
            slow = "This pipeline runs whole on one worker, which is slow"
            plan.warnings.append(f"{slow}: {self.obstacle}. {advice}")
        elif self.obstacle:
            slow = f"Every worker repeats {self.repeated}, so more workers won't speed that up"
            plan.warnings.append(f"{slow}: {self.obstacle}. {advice}")
        if plan.runs_python:
            plan.work, _, found = python_functions.attach(
                plan.work, undivided, functions, plan.setting.key, plan.setting.folder
            )
            plan.warnings += [
                f"This pipeline's Python code adds to {counter}. {_STALE}"
                for counter in found.counters[:1]
            ]
        if function_state.has_variables(undivided, functions):
            plan.warnings.append(f"This pipeline reads a tf.Variable or a mutable table. {_STALE}")


def _advice(plan: Plan, functions: Functions) -> str:
    if plan.setting.shared:  # This needs no change inside a library that builds the pipeline.
        return (
            "Build it for each rank's own share of the data, and send it with reuse_dataset=False."
        )
    if any(map(functions.is_generator, walk(plan.work))):
        return "To use all workers, make a generator for each shard inside interleave."
    return "Move that operation nearer to the source, or apply it to what the service returns."


def divide(
    plan: Plan, functions: Functions, tail: list[Node], workers: int, is_loose: bool
) -> Division:
    setting, whole = (
        dataclasses.replace(plan.setting, workers=workers),
        _packed(plan, functions, workers),
    )
    if not setting.divided:
        return whole

    def split(steps: Unlabelled, wanted: Mapping[str, WorkerCache]) -> Division:
        splitter = GatePlacer(functions, setting, is_loose, steps, wanted)
        return _divided(whole, splitter, functions, tail)

    def with_labels(wanted: Mapping[str, WorkerCache]) -> tuple[Division, Labelled]:
        """A gate must not move for the sake of a cache that is not kept after all."""
        steps = Labelled(functions)
        if plain.is_on_one_worker:
            return _whole(whole, plain, steps, functions), steps
        try:
            traced = split(steps, wanted)
        except Untraceable:
            if not wanted:
                raise
            return with_labels({})
        kept = {k: v for k, v in wanted.items() if v.node in traced.kept and not traced.obstacle}
        return (traced, steps) if kept == wanted else with_labels(kept)

    plain = split(Unlabelled(), {})
    if not setting.traces:
        return plain
    try:
        traced, steps = with_labels({} if plain.obstacle else plan.caches)
    except Untraceable as reason:
        return dataclasses.replace(plain, untraceable=reason)
    has_one_label = whole.packing == PLANNED and not steps.is_batch(whole.work)
    traced.tracing.rows_place = steps.width if has_one_label else 0
    traced.tracing.width = steps.width + has_one_label
    traced.tracing.folder = os.getcwd()
    heads = [whole.work] if plain.is_on_one_worker else traced.heads
    files = [name for head in heads for name in paths.read_by(head, functions)]
    traced.tracing.head_files = list(map(os.fsdecode, files))
    pack = argument(whole.work, 1) if whole.packing == PLANNED else 0
    traced.gates += f" {pack} {traced.tracing.rows_place}{' cached' * len(traced.kept)}"
    return traced


def _whole(whole: Division, plain: Division, steps: Labelled, functions: Functions) -> Division:
    """With labels on one worker, where the pipeline is as one file."""
    nodes = walk(whole.work)
    if any(is_a(n, "IgnoreErrors") or "IgnoreErrorsDataset" in functions.ops(n) for n in nodes):
        raise Untraceable("it ignores errors, and runs on one worker", is_structural=False)
    return dataclasses.replace(plain, work=on_one_worker(whole.work, steps), tracing=Tracing())


def _divided(
    whole: Division, splitter: GatePlacer, functions: Functions, tail: list[Node]
) -> Division:
    try:
        if any(map(functions.is_generator, walk(whole.work))):
            raise CannotDivide("from_generator can't be divided")
        _check_order_free(tail, functions)
        _check_known(whole.work, functions)
        reshapes = any(kind_of(n.op) not in _KEEP_ELEMENTS for n in tail)
        work = splitter.split(whole.work, same_elements=reshapes)
        if racing := seeds.racing_node(splitter.heads, whole.work):
            raise CannotDivide(
                f"{public_name(racing.op)} reads ahead in a shuffle that is repeated"
            )
    except CannotDivide as reason:
        return Division(on_one_worker(whole.work), whole.packing, obstacle=str(reason))
    mixed = {node.name for node in splitter.mixed} - {NAME}
    divided = Division(work, whole.packing, splitter.heads, mixed)
    divided.tracing = Tracing(sought=splitter.sought, repeats=splitter.repeats)
    divided.tracing.caches, divided.kept = list(splitter.caches.values()), set(splitter.caches)
    places = {node: place for place, node in enumerate(filter(is_dataset, walk(whole.work)))}
    divided.gates = str([places[node] for node in splitter.gated])
    if not splitter.blockers:
        return divided
    in_heads = {node.name for node in walk(*splitter.heads)}
    costly = [node for node in walk(whole.work) if not functions.are_light(node)]
    held = [node for node in costly if node.name in in_heads]
    name = public_name(splitter.blockers[0].op)
    obstacle = f"{name} needs its whole input"
    if held and len(held) == len(costly):
        return Division(on_one_worker(whole.work), whole.packing, obstacle=obstacle)
    what = f"the {public_name(held[-1].op)}" if held else "all the reading"
    return dataclasses.replace(divided, obstacle=obstacle, repeated=f"{what} before {name}")


def _packed(plan: Plan, functions: Functions, workers: int) -> Division:
    """Python code may wait for the trainer between two elements, and costs more than a message."""
    setting = plan.setting
    if not (setting.packs and setting.optimize) or plan.runs_python:
        return Division(plan.work, "")
    if not may_be_packed(plan.sent.specs):
        return Division(plan.work, FLAT if may_be_flattened(plan.sent.specs) else "")
    batched = None if plan.has_tail else plan_packing(plan.work, functions, workers)
    return Division(batched, PLANNED) if batched else Division(plan.work, TIMED)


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
            raise CannotDivide(f"{public_name(node.op)} needs the cache to keep the local order")
        batched |= kind is Kind.BATCH


def _check_known(root: Node, functions: Functions) -> None:
    for node in walk(root):
        is_unknown = (is_dataset(node) or node is root) and kind_of(node.op) is Kind.UNKNOWN
        is_unknown |= "output_shapes" in node.attrs and not is_dataset(node)
        if op := node.op if is_unknown else functions.unknown_op(node):
            raise CannotDivide(f"{public_name(op)} {Kind.UNKNOWN.value}")


def plan_packing(work: Node, functions: Functions, workers: int) -> Node | None:
    """`work` in batches that the trainer takes apart, where filling one can't take long.

    The planner then treats them as it does a user's batches: one lookup fetches all of their rows.
    """
    for node in filter(is_dataset, walk(work)):
        is_quick = is_a(node, *_IN_MEMORY) or kind_of(node.op) in _NEVER_WAIT
        if not (is_quick and functions.are_light(node)):
            return None
    if not are_stackable(work.specs):
        return None
    fair = (count(work) or 0) / (_PACKS_EACH * workers)
    size = int(min(PACK_ELEMENTS, PACK_BYTES / element_bytes(work.specs), fair))
    if size < _LEAST_ELEMENTS:
        return None
    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in work.specs]
    batch = make("BatchDatasetV2", work, const(size), const(False, tf.bool), **signature(specs))
    return Node(batch.op, batch.inputs, batch.attrs, name=NAME)
