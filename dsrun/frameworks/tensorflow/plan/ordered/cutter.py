"""Cuts a pipeline into the skeleton that the trainer runs, and the segments that workers run.

A *segment* is a run of costly steps that look at one element at a time. The *skeleton* is all the
rest: what is cheap, or depends on the order. It sends each segment its inputs, and gets the results
back in the same order. ordered_plan has an example.

The pipeline is walked from its sources. Maps are not placed at once, but collect in a `_Chain`, and
operations that go by position (take, shuffle, repeat, batch) are moved before them. So
`map(f).shuffle(n).map(g)` shuffles the small inputs in the trainer, and has one segment for f and
g. A chain is *finished* when an operation needs its real elements: it becomes a segment if any of
its steps is costly, and otherwise stays in the skeleton.

A *lane* is the series of elements that a flat_map or interleave makes of one input, such as the
records of a file. One worker reads it bit by bit. What can't be divided at all is a single lane.

Throughout, `lossy` says that errors are ignored further on, so that any step may drop an element.

A *feed* is the object in the trainer through which the skeleton reads a segment or a lane, and is
known by a number. `segment.feed` is the constant in the skeleton that will hold that number. A
*transfer* says how results travel, and `stages.arrivals` is the dataset of what a feed gives.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Function,
    Node,
    Specs,
    const,
    make,
    signature,
    walk,
)
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan.common import (
    estimates,
    function_state,
    paths,
    positions,
    seeds,
    serialization,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    GENERATOR,
    STOP_EARLY,
    Functions,
    Kind,
    argument,
    first_tuning_input,
    has_function,
    is_a,
    is_dataset,
    kind_of,
    public_name,
    sources_of,
)
from dsrun.frameworks.tensorflow.plan.common.positions import Aligned
from dsrun.frameworks.tensorflow.plan.ordered.local_steps import StepPlacement
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import LANES, START, Segment, Skeleton

# With one of these, what a function makes of one element may be too long to hold.
_MAY_BE_LONG = {*paths.READERS, GENERATOR, "RangeDataset", "RepeatDataset", "RandomDataset",
                "RandomDatasetV2"} - {"ReadFile"}  # fmt: skip
_SMALL_BYTES = 256
_IN_MEMORY = ("Range", "TensorSlice", "Tensor", "SparseTensorSlice", "List", "Random")
_PASSED_BY_MAPS = (Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.HINT)


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A dataset that the trainer makes, and the steps after it that have not been placed yet."""

    aligned: Aligned  # Its head is that dataset, and its maps are those steps.
    members: tuple[Node, ...] = ()  # The user's operations that the steps hold.
    is_costly: bool = False  # The steps are worth a trip to the workers.
    is_one_to_one: bool = True  # They turn each element into exactly one.

    @classmethod
    def of(cls, dataset: Node) -> _Chain:
        """A chain without steps."""
        return cls(Aligned(dataset))

    @property
    def head(self) -> Node:
        return self.aligned.head

    @property
    def specs(self) -> Specs:
        """Of the elements after the last step."""
        return (self.aligned.maps or [self.head])[-1].specs

    def with_head(self, head: Node) -> _Chain:
        return dataclasses.replace(self, aligned=dataclasses.replace(self.aligned, head=head))


class _CannotCutError(Exception):
    """No segment can end here. Without a text, the reason is that elements may be datasets."""


def _is_bulky(single: Node) -> bool:
    """Whether the value of a from_tensors is too large to send again for each use."""
    is_large = element_bytes(single.specs) > _SMALL_BYTES
    return is_large or any(map(serialization.large, single.inputs))


def _with_captured(node: Node) -> list[Node]:
    """The datasets that the node's function captures, and then the node itself."""
    return [*filter(is_dataset, walk(*node.inputs[1:])), node]


class Cutter:
    """Decides for each operation of one pipeline whether the trainer or a segment runs it."""

    def __init__(
        self,
        functions: Functions,
        placement: StepPlacement,
        *,
        optimize: bool,
        has_nested: bool,
        is_seeded: bool,
        cuts: Collection[str],
    ) -> None:
        """Stores the options for cutting one pipeline.

        `optimize` allows shortcuts, such as sending row numbers in place of rows. `has_nested` says
        that some elements hold datasets. A segment ends after each node that `cuts` names.

        `is_seeded` says that the program has set a seed, and so expects the very orders of a local
        run. A shuffle draws new seeds for each pass that it starts, so the plan must then start no
        pass that a local run would not (see `_check_read_ahead`).
        """
        self._cut_after, self._is_seeded = cuts, is_seeded
        self._functions, self._placement = functions, placement
        self._optimize = optimize
        self._has_nested = has_nested
        self._segments: dict[Node, Segment] = {}  # By their feeds.
        self._trainer_has_work = False  # A costly or stateful step has been left in the trainer.
        self._sends_cheap_steps = False

    def cut(self, root: Node, share: Callable[[Node], Node] | None) -> Skeleton:
        """Cuts the pipeline. `share` picks this rank's elements of a dataset by their position."""
        self._root, self._repeated = root, seeds.repeated_nodes(root)
        skeleton = self._cut(share)
        # The user has asked for the service, and it should show work.
        if not (skeleton.segments or self._trainer_has_work):
            self._sends_cheap_steps = True
            skeleton = self._cut(share)
        return skeleton

    def _cut(self, share: Callable[[Node], Node] | None) -> Skeleton:
        """Plans the pipeline, and finishes its last chain.

        The START node and the rank's share go before that chain's steps if they can, so that
        nothing is computed for the elements which those two leave out.

        START is a skip of no elements, at which a resumed epoch leaves out what was consumed.
        """
        chain = self._plan(self._root, lossy=False)
        if self._sends_cheap_steps and not chain.is_costly:
            chain = self._with_forced_segment(chain)
        # The pipeline's own elements are never datasets, but those of the chain's head may be, as
        # in `window(4).map(f)`. They can't be sent to a segment, so for costly steps one worker
        # must run the whole pipeline.
        if self._holds_datasets(chain.head.specs) and chain.is_costly:
            chain = self._on_one_worker(self._root, lossy=False, why="its elements are datasets")
        # START and the share go after the steps if those may drop or add elements, and after cheap
        # steps that read datasets.
        if not chain.is_one_to_one or self._holds_datasets(chain.head.specs):
            chain = _Chain.of(self._finish(chain, lossy=False, is_last=True))
        head = dataclasses.replace(stages.skipping(chain.head, const(0)), name=START)
        chain = chain.with_head(share(head) if share else head)
        root = self._finish(chain, lossy=False, is_last=True, is_own=bool(share))
        return Skeleton(root, self._segments_before(root))

    def _with_forced_segment(self, chain: _Chain) -> _Chain:
        """Marks a cheap chain as costly, with a map that does nothing if it has no steps."""
        if self._segments_before(chain.head) or self._holds_datasets(chain.head.specs):
            return chain
        same = stages.mapped(chain.head, chain.head.specs, lambda *parts: parts)
        aligned = dataclasses.replace(chain.aligned, maps=chain.aligned.maps or (same,))
        return dataclasses.replace(chain, aligned=aligned, is_costly=True)

    def _plan(self, node: Node, lossy: bool) -> _Chain:
        """Plans the pipeline up to and including `node`."""
        try:
            together = _with_captured(node) if has_function(node) else [node]
            if any(map(self._placement.must_stay, together)):
                return self._plan_stateful(node, lossy)
            if why := self._why_undividable(node):
                return self._on_one_worker(node, lossy, why)
            chain = self._plan_by_kind(node, lossy)
            ends_segment = node.name in self._cut_after and chain.is_costly
            if ends_segment and not self._holds_datasets(chain.specs):
                return _Chain.of(self._finish(chain, lossy))
            return chain
        except _CannotCutError as reason:
            why = str(reason) or f"the elements before its {public_name(node.op)} are datasets"
            return self._on_one_worker(node, lossy, why)

    def _plan_by_kind(self, node: Node, lossy: bool) -> _Chain:
        """Picks the rule for an operation that is neither stateful nor bound to one worker.

        from_tensor_slices becomes a range of row numbers and a map that looks each row up. A bulky
        from_tensors becomes a map that holds the value, so that the value travels only once.

        Two kinds of step can't join a chain, and go to `_prefer_trainer`. One `captures` a dataset
        with a shuffle that changes in each pass, as in `flat_map(lambda _: shuffled)`. Each call
        takes that shuffle's next seeds, so one process must make all calls in order. The other is a
        map that is not one-to-one: it ends the dataset if its function raises OutOfRangeError.
        """
        kind = kind_of(node.op)
        if is_a(node, "TensorSlice") and self._optimize and not sources_of(node):
            return _Chain(positions.by_row_number(node), (node,))
        if is_a(node, "Tensor") and self._optimize and _is_bulky(node):
            return _Chain(positions.as_constant(node), (node,))
        if kind is Kind.ZIP:
            return self._plan_zip(node, lossy)
        if kind in (Kind.MAP, Kind.ELEMENTWISE, Kind.EXPAND):
            captures = any(map(seeds.changes_each_time, walk(*sources_of(node)[1:])))
            if not captures and (kind is not Kind.MAP or positions.is_one_to_one(node)):
                return self._plan_step(node, lossy)
        elif kind is Kind.BATCH or kind in _PASSED_BY_MAPS:
            return self._plan_positional(node, lossy)
        return self._prefer_trainer(node, lossy)

    def _plan_step(self, node: Node, lossy: bool) -> _Chain:
        """Plans a map, filter or expansion, which joins the chain before it if it can.

        The first rule that fits decides. A step that would start a segment stays in the trainer if
        that is faster, and so does a step on datasets that the trainer makes. A costly expansion
        that may be long gets lanes. Cheap steps stay in the trainer, except maps, and filters or
        the like after costly steps. All others join the chain.
        """
        below, kind = self._plan(node.inputs[0], lossy), kind_of(node.op)
        starts_segment = not below.is_costly and len(sources_of(node)) == 1
        if starts_segment and self._is_faster_in_trainer(node, below):
            return self._keep_in_trainer(node, lossy, below)
        is_costly = self._is_costly(node) or (self._sends_cheap_steps and kind is not Kind.EXPAND)
        if self._holds_datasets(below.head.specs) and not below.is_costly:
            return self._prefer_trainer(node, lossy, below)
        # The chain's costly steps make datasets, as `map(TFRecordDataset)` does. Those can't
        # travel, so the step that reads them must run in the same segment, however cheap it is.
        is_nested = below.is_costly and self._holds_datasets(below.specs)
        if kind is Kind.EXPAND and (is_costly or is_nested) and self._needs_lanes(node):
            return self._in_lanes(node, below, lossy)
        joins_below = kind is Kind.MAP or (kind is Kind.ELEMENTWISE and below.is_costly)
        if not (is_costly or is_nested or joins_below):
            return self._prefer_trainer(node, lossy, below)
        steps = (*below.aligned.maps, self._in_parallel(node) if is_costly else node)
        chain = _Chain(
            dataclasses.replace(below.aligned, maps=steps, only_lookups=False),
            members=(*below.members, *_with_captured(node)),
            is_costly=below.is_costly or is_costly,
            is_one_to_one=below.is_one_to_one and kind is Kind.MAP and not lossy,
        )
        # A parse_example_dataset ends its segment. It reads its input ahead in a thread, so later
        # steps in the same segment would draw the random numbers that belong to other elements.
        return _Chain.of(self._finish(chain, lossy)) if is_a(node, "ParseExample") else chain

    def _plan_positional(self, node: Node, lossy: bool) -> _Chain:
        """Plans a batch, take, shuffle, repeat or the like, before the chain's maps if it can.

        Needless prefetches and repeat(1) are dropped. Only one-to-one maps can be passed. Without
        such maps the node goes to `_prefer_trainer`, whose result has another name than the node if
        the node had to go to one worker.
        """
        below = self._plan(node.inputs[0], lossy)
        if is_a(node, "Prefetch") and (below.is_costly or not self._trainer_has_work):
            return below  # Segments read ahead by themselves.
        if is_a(node, "Repeat") and argument(node, 1) == 1:
            return below  # As TensorFlow removes it. It would start a spare pass of a shuffle.
        if is_a(node, "Repeat"):
            self._check_repeatable(below.head)
            if self._is_seeded and not estimates.never_ends(node.inputs[0]):
                self._check_read_ahead(below.head)
        if not (below.is_one_to_one and below.aligned.maps):
            chain = self._prefer_trainer(node, lossy, below)
            if chain.head.name != node.name:  # It has gone to a worker after all.
                return chain
            return _Chain.of(self._fuse_shuffle_and_repeat(chain.head, node))
        if kind_of(node.op) is Kind.BATCH:
            return self._plan_batch(node, below, lossy)
        moved = node.on(below.head, below.head.specs)
        return below.with_head(self._fuse_shuffle_and_repeat(moved, node))

    def _plan_batch(self, node: Node, below: _Chain, lossy: bool) -> _Chain:
        """Batches the inputs of a chain of maps, so that a worker makes whole batches.

        `only_lookups` says that the maps do nothing but look rows up by their numbers. `regrouped`
        says that a map builds each whole batch in one call, which is slower, so cheap maps are
        then batched as usual in the trainer.
        """
        aligned = below.aligned
        is_stackable = all(spec.shape.is_fully_defined() for spec in aligned.head.specs)
        # In three cases the batch stays after the maps. If errors are ignored (`lossy`),
        # a batch that fails, as on unequal shapes, is dropped. The operations after it must see
        # that, so it can't join the maps, which they would be moved before. Inputs without a fixed
        # shape can't be stacked. And cheap maps gain nothing, unless they are only lookups.
        if lossy or not is_stackable or not (below.is_costly or aligned.only_lookups):
            return self._prefer_trainer(node, lossy, below)
        batches = positions.batched(node, aligned)
        if batches.regrouped and not below.is_costly:
            return self._prefer_trainer(node, lossy, below)
        members = (*below.members, node) if batches.regrouped else below.members
        return dataclasses.replace(below, aligned=batches, members=members)

    def _plan_zip(self, node: Node, lossy: bool) -> _Chain:
        """Zips the heads of the branches, so that the maps of all of them form one chain."""
        branches = [self._plan(source, lossy) for source in sources_of(node)]
        for index, branch in enumerate(branches):
            if not branch.is_one_to_one or self._holds_datasets(branch.head.specs):
                branches[index] = _Chain.of(self._finish(branch, lossy))
        return _Chain(
            positions.zipped(node, [branch.aligned for branch in branches]),
            members=tuple(member for branch in branches for member in branch.members),
            is_costly=any(branch.is_costly for branch in branches),
        )

    def _plan_stateful(self, node: Node, lossy: bool) -> _Chain:
        """Plans a step that must stay in the trainer, since it has state or is a cache.

        A resumed epoch must run it even for the elements that it skips. `positions.seek` moves that
        skip towards the source, but not past a take_while. So a step with state is followed by a
        take_while that takes everything. A cache needs none, since `seek` stops there anyway.
        """
        placed = self._keep_in_trainer(node, lossy).head
        if is_a(placed, "Cache"):  # A needless take_while would cost 15 us for each element.
            return _Chain.of(placed)
        return _Chain.of(stages.taken_while(placed, lambda *_: [const(True, tf.bool)]))

    def _keep_in_trainer(self, node: Node, lossy: bool, first: _Chain | None = None) -> _Chain:
        """Puts a step into the skeleton although it is real work."""
        self._trainer_has_work = True
        return self._on_finished_inputs(node, lossy, first)

    def _prefer_trainer(self, node: Node, lossy: bool, first: _Chain | None = None) -> _Chain:
        """Puts the node into the skeleton, or on one worker if the trainer must not run it.

        `first` is the chain of its first input, if that has been planned already.
        """
        if self._needs_a_worker(node):
            op = self._functions.unrepeatable_op(node) or "a reader of files"
            why = f"{public_name(node.op)} needs its whole input, and runs {public_name(op)}"
            return self._on_one_worker(node, lossy, why)
        return self._on_finished_inputs(node, lossy, first)

    def _on_finished_inputs(self, node: Node, lossy: bool, first: _Chain | None) -> _Chain:
        """Finishes each dataset that the node reads, and adds the node to the skeleton.

        Segments under a list of several datasets are marked `is_one_of_many`, as in
        `from_tensor_slices([a, b]).interleave(lambda share: share)`. Even if one worker must run
        such a segment, the other datasets keep the other workers busy. So the user is not warned
        that it is a bottleneck.
        """
        lossy = lossy or self._functions.ignores_errors(node)

        def finished(other: Node, chain: _Chain | None = None) -> Node:
            if other.op == "Pack":  # A list of datasets, such as one for each share of the data.
                shares = dataclasses.replace(other, inputs=tuple(map(finished, other.inputs)))
                for segment in self._segments_before(shares):
                    segment.is_one_of_many = len(other.inputs) > 1
                return shares
            if not is_dataset(other):
                return other
            return self._finish(chain or self._plan(other, lossy), lossy)

        inputs = [finished(other, first if i == 0 else None) for i, other in enumerate(node.inputs)]
        captured = inputs[1:] if has_function(node) else []
        for source in inputs if is_a(node, "ShuffleAndRepeat") else captured:
            self._check_repeatable(source)
        return _Chain.of(dataclasses.replace(node, inputs=tuple(inputs)))

    def _in_lanes(self, node: Node, below: _Chain, lossy: bool) -> _Chain:
        """Plans an expansion whose lanes the workers read, and the trainer interleaves.

        A flat_map's segment `is_chained`: its lanes are read one after the other, so one lane may
        hold many inputs.

        A parallel interleave becomes a plain one, which gives the same order without threads. That
        is relied on only where no element fails: if errors are ignored, the trainer keeps the very
        operation that a local run has.
        """
        if not below.is_one_to_one:
            below = _Chain.of(self._finish(below, lossy))
        if self._holds_datasets(node.specs) and node is not self._root:
            raise _CannotCutError
        captured = first_tuning_input(node)
        keys = ("f", "Targuments", "output_types", "output_shapes")
        attrs = {key: node.attrs[key] for key in keys}
        lane = Node("FlatMapDataset", node.inputs[:captured], attrs, node.controls)
        steps, members = [*below.aligned.maps, lane], [*below.members, *_with_captured(node)]
        segment = self._new_segment(below.head, steps, members, lossy)
        segment.is_chained = is_a(node, "FlatMap")
        if self._functions.is_generator(node):
            segment.undivided = "from_generator can't be divided"
        tuning = node.inputs[captured:]
        if is_a(node, "ParallelInterleave") and not lossy:  # The order is the same without threads.
            cycle_and_block_length = tuning[:2]
            node, tuning = Node("InterleaveDataset", attrs=attrs), cycle_and_block_length
        return self._read_lanes(segment, node, tuning)

    def _on_one_worker(self, node: Node, lossy: bool, why: str) -> _Chain:
        """Makes the node and all before it a single lane. `why` is the reason that users see.

        If any of that must stay in the trainer, the node stays there too.

        If no segment can end before the node either, the trainer runs the node and all before it.
        """
        if self._holds_datasets(node.specs) and node is not self._root:
            raise _CannotCutError
        if any(map(self._placement.must_stay, walk(node))):
            self._trainer_has_work = True
            with contextlib.suppress(_CannotCutError):
                return self._plan_stateful(node, lossy)
            return _Chain.of(stages.once_for_each(stages.counting(1), node))
        once = stages.counting(1)
        members = [other for other in walk(node) if is_dataset(other)]
        segment = self._new_segment(once, [stages.once_for_each(once, node)], members, lossy)
        segment.undivided = why
        return self._read_lanes(segment, make("FlatMapDataset"), ())

    def _read_lanes(self, segment: Segment, expansion: Node, tuning: Sequence[Node]) -> _Chain:
        """The skeleton's flat_map or interleave over the lanes of a segment.

        `tuning` holds the inputs of `expansion` after its function's, such as the cycle length.

        Each lane has a feed of its own. The segment's feed gives only the numbers of those feeds,
        and LANES is the transfer for such single integers. The expansion's function turns each
        number into the dataset of that lane's elements.
        """
        segment.has_lanes = True
        read = Function(
            [tf.int64], [tf.variant], lambda lane: [stages.arrivals(lane, segment.transfer)]
        )
        inputs = (stages.arrivals(segment.feed, LANES), *tuning)
        joined = Node(expansion.op, inputs, expansion.attrs)
        declared = signature(segment.transfer.specs)
        return _Chain.of(joined.with_attrs(f=read, Targuments=[], **declared))

    def _finish(
        self, chain: _Chain, lossy: bool, *, is_last: bool = False, is_own: bool = False
    ) -> Node:
        """Places the chain's steps, and returns the skeleton's node that gives their results.

        Costly steps become a segment, and _CannotCutError is raised if its inputs or its results
        may be datasets. `is_last` says that the chain ends the pipeline. Its results are then known
        not to be datasets, but its inputs still may be. `is_own` says that each rank has other
        inputs.

        A segment `takes_batches` if its steps only look up small rows, and so can do many at once.
        """
        aligned = chain.aligned
        if not chain.is_costly:
            return aligned.applied_to(aligned.head)
        travelling = chain.head.specs if is_last else [*chain.head.specs, *chain.specs]
        if self._holds_datasets(travelling):
            raise _CannotCutError
        segment = self._new_segment(aligned.head, aligned.maps, chain.members, lossy)
        segment.is_own = is_own
        is_plain = self._optimize and are_stackable([*aligned.head.specs, *chain.specs])
        segment.takes_batches = (
            aligned.only_lookups and is_plain and estimates.are_small(chain.specs)
        )
        return stages.arrivals(segment.feed, segment.transfer)

    def _new_segment(
        self, inputs: Node, steps: Sequence[Node], members: Sequence[Node], lossy: bool
    ) -> Segment:
        """Records a segment, under the constant by which the skeleton will name it."""
        feed = const(0, name=f"dsrun_feed_{len(self._segments)}")
        self._segments[feed] = Segment(inputs, steps, members, lossy, feed)
        return self._segments[feed]

    def _segments_before(self, node: Node) -> list[Segment]:
        """The segments that a graph of the trainer's depends on, inputs first."""
        found = [self._segments[other] for other in walk(node) if other in self._segments]
        return [each for last in found for each in (*self._segments_before(last.inputs), last)]

    def _nodes_before(self, node: Node) -> list[Node]:
        """The nodes of a graph of the trainer's, and of those that feed its segments."""
        return walk(node, *(segment.inputs for segment in self._segments_before(node)))

    def _why_undividable(self, node: Node) -> str:
        """Why a single worker has to run this operation. Empty if there is no such reason.

        The reasons are an operation that dsrun does not know, a source that is not in memory, and a
        cache. Most caches don't get here, since they have been taken out or must stay in the
        trainer. Those that do are read from a complete file, or hold what can't be computed a
        second time.
        """
        kind, name = kind_of(node.op), public_name(node.op)
        if op := node.op if kind is Kind.UNKNOWN else self._functions.unknown_op(node):
            return f"{public_name(op)} {Kind.UNKNOWN.value}"
        if kind is Kind.CACHE or (kind is Kind.SOURCE and not is_a(node, *_IN_MEMORY)):
            return f"{name} is one reader"
        return ""

    def _is_faster_in_trainer(self, node: Node, below: _Chain) -> bool:
        """Whether a costly step still costs the trainer less than its trip to a worker would.

        Two kinds of step do. The first `is_cheap`: its operations count as costly, but take less
        than a trip, as in `map(lambda x: x / 255)`. It stays if its input `has_arrived`, which
        means that the trainer has the real elements anyway, from a segment or from its own work. It
        also stays if it uses a variable or a mutable table.

        The second only reads uncompressed records from files on the trainer's host, which takes
        less than receiving those records would.
        """
        if not self._optimize or self._sends_cheap_steps or not self._is_costly(node):
            return False
        has_arrived = self._trainer_has_work or self._segments_before(below.head)
        if (has_arrived or function_state.mutable_inputs(node)) and self._placement.is_cheap(node):
            return True
        return estimates.only_reads_files(node, self._functions)

    def _is_costly(self, node: Node) -> bool:
        """Whether the step, or a dataset that it captures, is work for a worker."""
        functions, captured = self._functions, _with_captured(node)[:-1]
        return is_a(node, "ParseExample") or any(
            not functions.are_light(other)
            or self._needs_a_worker(other)
            or self._why_undividable(other)
            for other in [node, *captured]
        )

    def _needs_a_worker(self, node: Node) -> bool:
        """Whether the node's functions read files, or may give other results in a second run.

        The latter are functions that draw random numbers or call Python, for example. Both kinds
        belong in a segment: the trainer's host may lack the files, and only in a segment are random
        draws seeded by the element's position. A step that changes state is another matter. Its
        state is in the trainer, and `_plan` keeps it there without asking this.
        """
        functions = self._functions
        return bool(functions.unrepeatable_op(node)) or paths.reads_files(node, functions)

    def _needs_lanes(self, node: Node) -> bool:
        """Whether an expansion is interleaved, or may make too much of an input to send at once."""
        if is_a(node, "Unbatch"):
            return False
        is_long = bool(_MAY_BE_LONG & self._functions.ops(node)) or len(sources_of(node)) > 1
        return is_long or not is_a(node, "FlatMap")

    def _in_parallel(self, step: Node) -> Node:
        """Turns a stateless map into a parallel one.

        TensorFlow's optimizer, which does this locally, does not see a segment.
        """
        if not is_a(step, "Map") or self._functions.are_stateful(step):
            return step
        attrs = {key: value for key, value in step.attrs.items() if key != "force_synchronous"}
        inputs = (*step.inputs, const(tf.data.AUTOTUNE))
        return dataclasses.replace(step, op="ParallelMapDatasetV2", inputs=inputs, attrs=attrs)

    def _fuse_shuffle_and_repeat(self, placed: Node, original: Node) -> Node:
        """Fuses a repeat with the shuffle before it, as TensorFlow does locally.

        That matters only if the pair is itself repeated, where it decides the seeds of later
        passes. Any other node is returned as it is.
        """
        shuffle = placed.inputs[0]
        is_pair = is_a(original, "Repeat") and is_a(original.inputs[0], "Shuffle")
        if not (is_pair and shuffle.op == "ShuffleDatasetV3" and original.name in self._repeated):
            return placed
        # Unlike the fused pair, a plain repeat starts a spare pass after its last, for which the
        # shuffle draws seeds. That needs a count of at least 2: repeat(0) starts no pass, repeat(1)
        # is dropped, and an endless repeat, whose count is -1, has no last pass.
        if argument(placed, 1) < 2 or not seeds.changes_each_time(shuffle):
            return placed
        inputs = (*shuffle.inputs[:-1], placed.inputs[1], shuffle.inputs[-1])
        return dataclasses.replace(shuffle, op="ShuffleAndRepeatDatasetV2", inputs=inputs)

    def _check_repeatable(self, source: Node) -> None:
        """Refuses to repeat `source` if one of its segments holds a shuffle that should change.

        A lane starts afresh in each pass, so that shuffle would give the same order each time.
        """
        for segment in self._segments_before(source):
            if any(map(seeds.changes_each_time, segment.members)):
                raise _CannotCutError(f"{segment.undivided}, and a shuffle before it is repeated")

    def _check_read_ahead(self, source: Node) -> None:
        """Refuses a repeat of `source` where a segment that is cut off may start shuffles early.

        A segment reads ahead, so those would take the draws that belong to the next pass.

        An example is `shuffle(n, seed).repeat().map(f).take(k).repeat()`. Reading ahead for f may
        start a pass of the shuffle that a local run, stopped by the take, would not have started.
        """
        stops = (node for node in self._nodes_before(source) if is_a(node, *STOP_EARLY))
        for segment in (segment for stop in stops for segment in self._segments_before(stop)):
            for node in walk(segment.inputs):
                starts_later = is_a(node, "Repeat", "ShuffleAndRepeat", "Concatenate")
                if starts_later and any(map(seeds.changes_each_time, self._nodes_before(node))):
                    why = "each pass leaves some of a seeded, repeated shuffle unread"
                    raise _CannotCutError(why)

    def _holds_datasets(self, specs: Specs) -> bool:
        """Whether such elements may be datasets, which can't travel.

        A graph does not tell those from ragged and sparse tensors.
        """
        return self._has_nested and any(spec.dtype == tf.variant for spec in specs)
