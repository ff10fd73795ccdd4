"""Plans an unordered stream, in which each worker runs the whole graph on its own share.

The planner puts a *gate* into the pipeline: a filter that lets through only the positions which the
coordinator has given to this worker. For example:

    list_files(...).interleave(TFRecordDataset).map(parse).batch(32)

becomes, with many files,

    list_files(...) | gate | .interleave(TFRecordDataset) | join | .map(parse).batch(32)

Every worker lists the files alike, which is the gate's *head*. Each then reads and parses only its
own files. The *join* collects the workers' last few records, so that only one batch is short. The
trainer takes batches as the workers finish them: the examples are the local ones, and their order
is not.

`divide` is the entry point. gate_placement decides where gates go, worker_stages builds them, and
labelling adds the *labels* that make a stream *exact*: each example then arrives once, whatever
fails. A label holds the ids of an element's examples, and an id is a row of integers, its *digits*.

This module also chooses how elements are *packed*, several to a message. With PLANNED packing the
graph batches them. With TIMED packing the worker stacks those that come within a moment, and FLAT
is the same for elements whose shapes vary. A *tail* is a cache of random elements and the steps
after it, which stay in the trainer.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from dsrun.frameworks.tensorflow.graph import stages, transfer
from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.common import function_state, paths, python_functions, seeds
from dsrun.frameworks.tensorflow.plan.common.caches import WorkerCache
from dsrun.frameworks.tensorflow.plan.common.estimates import count
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    Kind,
    argument,
    drops_remainder,
    is_a,
    is_dataset,
    kind_of,
    public_name,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.plan.unordered import gate_placement
from dsrun.frameworks.tensorflow.plan.unordered.labelling import (
    CannotLabelError,
    Labelled,
    Unlabelled,
)
from dsrun.net.arrays import FLAT, PACK_ELEMENTS, PLANNED, TIMED
from dsrun.net.messages.data import Tracing

_STALE_COPIES = (
    "Its stream is not ordered, so each worker starts each epoch with the value that it has now. "
    "An ordered stream follows changes."
)
# These kinds pass elements on unchanged, and don't pick among them.
_KEEP_ELEMENTS = {Kind.SHUFFLE, Kind.REPEAT, Kind.HINT, Kind.CACHE}
# These give each example equally often whether they run on the whole stream or on shares of it.
KEEP_COUNTS = _KEEP_ELEMENTS | {Kind.MAP, Kind.BATCH}
# These may be behind a gate in a plan whose batches are to be the local ones.
_ELEMENT_BY_ELEMENT = {Kind.SOURCE, Kind.MAP, Kind.ELEMENTWISE, Kind.BATCH, Kind.HINT}
# These give the same examples in whatever order their input comes.
_IGNORE_ORDER = KEEP_COUNTS | {Kind.ELEMENTWISE, Kind.EXPAND}

_PACK_NODE = "dsrun_pack"  # The name of the batch operation that makes PLANNED packs.

# A pipeline of only these sources and kinds never waits for its next element.
_IN_MEMORY = ("Range", "TensorSlice", "Tensor", "List")
_NEVER_WAIT = {
    Kind.MAP, Kind.SHUFFLE, Kind.REPEAT, Kind.POSITIONAL, Kind.ZIP, Kind.CONCATENATE, Kind.HINT
}  # fmt: skip
# The least number of packs for each worker in an epoch. With fewer, some workers or trainers might
# get none.
_PACKS_EACH = 8
_LEAST_ELEMENTS = 32  # Where a PLANNED pack would be smaller, packing is TIMED instead.


@dataclasses.dataclass
class Division:
    """One way to divide a pipeline among workers, which `apply` writes into a plan."""

    work: Node  # The graph that each worker runs.
    packing: str  # PLANNED, TIMED, FLAT, or empty if elements travel singly.
    heads: list[Node] = dataclasses.field(default_factory=list)  # What comes before each gate.
    # The names of the batch operations whose batches hold other examples than they do locally.
    mixed: set[str] = dataclasses.field(default_factory=set)
    obstacle: str = ""  # What keeps some or all of the work from being divided.
    # In words, the work that every worker repeats because of the obstacle. It is empty if there is
    # no obstacle, or if one worker runs the whole pipeline instead.
    repeated: str = ""
    # What workers must know of the labels, gates and caches. Its width is the digits in an id.
    tracing: Tracing = dataclasses.field(default_factory=Tracing)
    gates: str = ""  # Where the gates are, as a text that a saved position records.
    why_unlabelled: str = ""  # Set where labels were wanted, and can't be had.
    kept: set[str] = dataclasses.field(default_factory=set)  # The caches that workers keep.

    def has_local_batches(self, whole: Node) -> bool:
        """Whether it gives the very elements of the pipeline `whole`, only in another order.

        It must also divide all the work, and must not lack labels that were wanted.
        """
        in_heads = {node.name for node in walk(*self.heads)}
        divided = [n for n in walk(whole) if is_dataset(n) and n.name not in in_heads]
        keeps = all(kind_of(node.op) in _ELEMENT_BY_ELEMENT for node in divided)
        return keeps and not (self.obstacle or self.mixed or self.why_unlabelled)

    @property
    def is_on_one_worker(self) -> bool:
        return bool(self.obstacle and not self.repeated)

    def apply(self, plan: Plan, functions: Functions) -> None:
        """Makes this the plan's work, attaches its Python code, and adds the warnings."""
        undivided, advice = plan.work, _advice(plan, functions)
        plan.work, plan.packing, plan.heads = self.work, self.packing, self.heads
        plan.mixed, plan.one_worker = self.mixed, self.is_on_one_worker
        plan.tracing, plan.gates, plan.kept = self.tracing, self.gates, self.kept
        # Where labels were never wanted, the plan keeps its default reason for being inexact.
        if self.tracing.width or self.why_unlabelled:
            plan.inexact = self.why_unlabelled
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
            if found.counters:
                adds = f"This pipeline's Python code adds to {found.counters[0]}"
                plan.warnings.append(f"{adds}. {_STALE_COPIES}")
        if function_state.has_variables(undivided, functions):
            reads = "This pipeline reads a tf.Variable or a mutable table"
            plan.warnings.append(f"{reads}. {_STALE_COPIES}")


def divide(
    plan: Plan, functions: Functions, tail: list[Node], workers: int, *, may_lose_others: bool
) -> Division:
    """Divides the plan's work among so many workers, with labels if it can. It changes no plan.

    It first divides without labels, and falls back on that if they can't be added. `tail` has the
    operations after the cache in the trainer, if there is one.

    With `batch().ignore_errors()`, an error also costs the examples that were batched with the bad
    one. `may_lose_others` allows those to be other examples than in a local run.
    """
    setting = dataclasses.replace(plan.setting, workers=workers)
    whole = _undivided(plan, functions, workers)
    if not setting.divided:
        return whole

    def with_gates(builder: Unlabelled, caches: Mapping[str, WorkerCache]) -> Division:
        placer = gate_placement.GatePlacer(
            functions, setting, builder, caches, may_lose_others=may_lose_others
        )
        return _with_gates(whole, placer, functions, tail)

    def with_labels(caches: Mapping[str, WorkerCache]) -> tuple[Division, Labelled]:
        """Divides the work with labels, and has workers keep as many of `caches` as they can.

        If some can't be kept it starts again without those, since they may have moved a gate.
        """
        builder = Labelled(functions)
        if plain.is_on_one_worker:
            return _labelled_on_one_worker(whole, plain, builder, functions), builder
        try:
            found = with_gates(builder, caches)
        except CannotLabelError:
            if not caches:
                raise
            return with_labels({})
        kept = {k: v for k, v in caches.items() if v.node in found.kept and not found.obstacle}
        return (found, builder) if kept == caches else with_labels(kept)

    plain = with_gates(Unlabelled(), {})
    if not setting.wants_labels:
        return plain
    try:
        labelled, builder = with_labels({} if plain.obstacle else plan.caches)
    except CannotLabelError as reason:
        return dataclasses.replace(plain, why_unlabelled=str(reason))
    tracing = labelled.tracing
    tracing.width, tracing.folder = builder.width, os.getcwd()
    if whole.packing == PLANNED and not builder.is_batch(whole.work):
        # A pack is made before the gate and has one label, so one more digit numbers its rows.
        tracing.rows_place, tracing.width = builder.width, builder.width + 1
    # Ids mean other examples if a file that a head reads changes, so workers check those files.
    heads = [whole.work] if plain.is_on_one_worker else labelled.heads
    tracing.head_files = [os.fsdecode(n) for head in heads for n in paths.read_by(head, functions)]
    pack_size = argument(whole.work, 1) if whole.packing == PLANNED else 0
    # Saved states hold this text, so its form must not change.
    labelled.gates += f" {pack_size} {tracing.rows_place}" + " cached" * len(labelled.kept)
    return labelled


def _undivided(plan: Plan, functions: Functions, workers: int) -> Division:
    """The plan's work without gates, and how its elements are packed.

    A pipeline with Python code is never packed. That code may wait for the trainer between two
    elements, and it costs more than a message anyway.
    """
    setting = plan.setting
    if not (setting.packs and setting.optimize) or plan.runs_python:
        return Division(plan.work, "")
    if not transfer.may_be_packed(plan.sent.specs):
        return Division(plan.work, FLAT if transfer.may_be_flattened(plan.sent.specs) else "")
    batched = None if plan.has_tail else _in_packs(plan.work, functions, workers)
    return Division(batched, PLANNED) if batched else Division(plan.work, TIMED)


def _in_packs(work: Node, functions: Functions, workers: int) -> Node | None:
    """`work` in batches that the trainer takes apart again, or None if that does not suit it.

    It suits small elements of a fixed shape that come quickly from memory, in a known and large
    enough number. The planner then treats the packs as it does a user's batches, so one call
    fetches all the rows of a pack.
    """
    for node in filter(is_dataset, walk(work)):
        is_quick = is_a(node, *_IN_MEMORY) or kind_of(node.op) in _NEVER_WAIT
        if not (is_quick and functions.are_light(node)):
            return None
    if not transfer.are_stackable(work.specs):
        return None
    fair = (count(work) or 0) / (_PACKS_EACH * workers)
    size = int(min(PACK_ELEMENTS, transfer.PACK_BYTES / transfer.element_bytes(work.specs), fair))
    if size < _LEAST_ELEMENTS:
        return None
    return dataclasses.replace(stages.batched(work, size), name=_PACK_NODE)


def _with_gates(
    whole: Division, placer: gate_placement.GatePlacer, functions: Functions, tail: list[Node]
) -> Division:
    """Has the placer divide `whole`. Where that fails or gains nothing, one worker runs it all."""
    try:
        if any(map(functions.is_generator, walk(whole.work))):
            raise gate_placement.CannotDivideError("from_generator can't be divided")
        _check_tail_ignores_order(tail, functions)
        _check_known(whole.work, functions)
        # A tail that does more than reorder or repeat its elements needs the local ones.
        reshapes = any(kind_of(n.op) not in _KEEP_ELEMENTS for n in tail)
        work = placer.place_gates(whole.work, same_elements=reshapes)
        if racing := seeds.racing_node(placer.heads, whole.work):
            raise gate_placement.CannotDivideError(
                f"{public_name(racing.op)} reads ahead in a shuffle that is repeated"
            )
    except gate_placement.CannotDivideError as reason:
        return Division(
            gate_placement.on_one_worker(whole.work), whole.packing, obstacle=str(reason)
        )
    mixed = {node.name for node in placer.mixed} - {_PACK_NODE}
    divided = Division(work, whole.packing, placer.heads, mixed)
    divided.tracing = Tracing(sought=placer.sought, repeats=placer.repeats)
    divided.tracing.caches, divided.kept = list(placer.caches.values()), set(placer.caches)
    places = {node: place for place, node in enumerate(filter(is_dataset, walk(whole.work)))}
    divided.gates = str([places[node] for node in placer.gated])
    # A blocker is an operation, such as take, that has kept costly work in a head.
    if not placer.blockers:
        return divided
    in_heads = {node.name for node in walk(*placer.heads)}
    costly = [node for node in walk(whole.work) if not functions.are_light(node)]
    held = [node for node in costly if node.name in in_heads]
    name = public_name(placer.blockers[0].op)
    obstacle = f"{name} needs its whole input"
    # If all costly steps are in heads, more workers would only repeat each other's work.
    if held and len(held) == len(costly):
        return Division(gate_placement.on_one_worker(whole.work), whole.packing, obstacle=obstacle)
    what = f"the {public_name(held[-1].op)}" if held else "all the reading"
    return dataclasses.replace(divided, obstacle=obstacle, repeated=f"{what} before {name}")


def _labelled_on_one_worker(
    whole: Division, plain: Division, builder: Labelled, functions: Functions
) -> Division:
    """Labels a pipeline that one worker runs, as if it were the records of a single file."""
    if any(map(functions.ignores_errors, walk(whole.work))):
        raise CannotLabelError("it ignores errors, and runs on one worker")
    return dataclasses.replace(
        plain, work=gate_placement.on_one_worker(whole.work, builder), tracing=Tracing()
    )


def _check_tail_ignores_order(tail: list[Node], functions: Functions) -> None:
    """Raises CannotDivideError for a tail whose examples depend on the order of its input.

    The tail starts with a cache, which holds the elements in the order in which they arrived. So
    `cache().take(5)` would keep other examples than locally, and so would
    `cache().batch(8).filter(f)`, whose filter sees other batches.
    """
    batched = False
    for node in tail:
        kind = kind_of(node.op)
        reads_batches = (
            gate_placement.removes_batch_axis(node)
            if kind is Kind.MAP
            else kind not in _KEEP_ELEMENTS
        )
        if (
            kind not in _IGNORE_ORDER
            or (batched and reads_batches)
            or (kind is Kind.BATCH and drops_remainder(node))
            or (kind is Kind.EXPAND and gate_placement.needs_all_inputs(node, functions))
        ):
            raise gate_placement.CannotDivideError(
                f"{public_name(node.op)} needs the cache to keep the local order"
            )
        batched |= kind is Kind.BATCH


def _check_known(root: Node, functions: Functions) -> None:
    """Raises CannotDivideError if the pipeline has an operation that dsrun does not know."""
    for node in walk(root):
        is_unknown = (is_dataset(node) or node is root) and kind_of(node.op) is Kind.UNKNOWN
        # An operation that declares elements makes a dataset too, even if its name does not say so.
        is_unknown |= "output_shapes" in node.attrs and not is_dataset(node)
        if op := node.op if is_unknown else functions.unknown_op(node):
            raise gate_placement.CannotDivideError(f"{public_name(op)} {Kind.UNKNOWN.value}")


def _advice(plan: Plan, functions: Functions) -> str:
    """What the user can do about a pipeline that is not fully divided."""
    # Users can follow this advice even where a library builds the pipeline for them.
    if plan.setting.shared:
        return (
            "Build it for each rank's own share of the data, and send it with reuse_dataset=False."
        )
    if any(map(functions.is_generator, walk(plan.work))):
        return "To use all workers, make a generator for each shard inside interleave."
    return "Move that operation nearer to the source, or apply it to what the service returns."
