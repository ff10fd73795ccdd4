"""Cuts a pipeline into a skeleton and its segments."""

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
from dsrun.frameworks.tensorflow.graph.stages import arrivals
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan.common import (
    estimates,
    function_state,
    paths,
    positions,
    seeds,
    serialization,
)
from dsrun.frameworks.tensorflow.plan.common.estimates import are_small, only_reads_files
from dsrun.frameworks.tensorflow.plan.common.operations import (
    GENERATOR,
    STOP_EARLY,
    Functions,
    Kind,
    argument,
    is_a,
    is_dataset,
    kind_of,
    public_name,
    sources_of,
    stem,
)
from dsrun.frameworks.tensorflow.plan.common.positions import Aligned
from dsrun.frameworks.tensorflow.plan.ordered.local_steps import StepPlacement
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import LANES, START, Segment, Skeleton

# With one of these, what a function makes of one element may be too long to hold.
_LONG = frozenset({*paths.READERS, GENERATOR, "RangeDataset", "RepeatDataset", "RandomDataset",
                   "RandomDatasetV2"}) - {"ReadFile"}  # fmt: skip
_SMALL_BYTES = 256
_IN_MEMORY = ("Range", "TensorSlice", "Tensor", "SparseTensorSlice", "List", "Random")
_PASSED_BY_MAPS = (Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.HINT)


@dataclasses.dataclass(frozen=True)
class _Chain:
    """A graph of the trainer's, and the steps after it that have no place yet."""

    aligned: Aligned
    members: tuple[Node, ...] = ()
    is_costly: bool = False
    is_one_to_one: bool = True

    @property
    def specs(self) -> Specs:
        return (self.aligned.maps or [self.aligned.head])[-1].specs


class _NoCut(Exception):
    """No segment can end here. Without a text, that is because the elements may hold datasets."""


def _is_bulky(single: Node) -> bool:
    return element_bytes(single.specs) > _SMALL_BYTES or any(
        map(serialization.large, single.inputs)
    )


class Cutter:
    """Walks a pipeline from its sources, and puts off each step's place for as long as it can."""

    def __init__(
        self,
        functions: Functions,
        places: StepPlacement,
        *,
        optimize: bool,
        has_nested: bool,
        is_seeded: bool,
        cuts: Collection[str],
    ) -> None:
        """`has_nested` says that some of the pipeline's elements hold datasets.

        If it `is_seeded`, the program can tell which draw a shuffle takes. A segment ends after
        each node that `cuts` names.
        """
        self._cuts, self._is_seeded = cuts, is_seeded
        self._functions, self._places = functions, places
        self._optimize = optimize
        self._has_nested = has_nested
        self._segments: dict[Node, Segment] = {}  # By their feeds.
        self._sends_all = self._works_here = False

    def cut(self, root: Node, share: Callable[[Node], Node] | None) -> Skeleton:
        """`share` picks this rank's elements of a dataset by their position."""
        self._root, self._repeated = root, seeds.repeated_nodes(root)
        skeleton = self._cut(share)
        # The user has asked for the service, and it should show work.
        if not (skeleton.segments or self._works_here):
            self._sends_all = True
            skeleton = self._cut(share)
        return skeleton

    def _cut(self, share: Callable[[Node], Node] | None) -> Skeleton:
        chain = self._chain(self._root, lossy=False)
        if self._sends_all and not chain.is_costly:
            chain = self._sent_anyway(chain)
        if self._holds_datasets(chain.aligned.head.specs) and chain.is_costly:
            chain = self._on_one_worker(self._root, False, "its elements are datasets")
        if not chain.is_one_to_one or self._holds_datasets(chain.aligned.head.specs):
            chain = _Chain(Aligned(self._placed(chain, False, is_last=True)))
        head = dataclasses.replace(stages.skipping(chain.aligned.head, const(0)), name=START)
        aligned = dataclasses.replace(chain.aligned, head=share(head) if share else head)
        chain = dataclasses.replace(chain, aligned=aligned)
        root = self._placed(chain, False, is_last=True, is_own=bool(share))
        return Skeleton(root, self._read_by(root))

    def _sent_anyway(self, chain: _Chain) -> _Chain:
        if self._read_by(chain.aligned.head) or self._holds_datasets(chain.aligned.head.specs):
            return chain
        same = stages.mapped(chain.aligned.head, chain.aligned.head.specs, lambda *parts: parts)
        aligned = dataclasses.replace(chain.aligned, maps=chain.aligned.maps or (same,))
        return dataclasses.replace(chain, aligned=aligned, is_costly=True)

    def _read_by(self, node: Node) -> list[Segment]:
        """The segments that a graph of the trainer's depends on, inputs first."""
        found = [self._segments[other] for other in walk(node) if other in self._segments]
        return [each for segment in found for each in (*self._read_by(segment.inputs), segment)]

    def _chain(self, node: Node, lossy: bool) -> _Chain:
        try:
            is_step = "Targuments" in node.attrs
            if any(map(self._places.must_stay, self._with_captured(node) if is_step else [node])):
                return self._with_state(node, lossy)
            if why := self._undividable(node):
                return self._on_one_worker(node, lossy, why)
            chain = self._follow(node, lossy)
            if (
                node.name in self._cuts
                and chain.is_costly
                and not self._holds_datasets(chain.specs)
            ):
                return _Chain(Aligned(self._placed(chain, lossy)))
            return chain
        except _NoCut as reason:
            why = str(reason) or f"the elements before its {public_name(node.op)} are datasets"
            return self._on_one_worker(node, lossy, why)

    def _with_state(self, node: Node, lossy: bool) -> _Chain:
        """A resumed epoch must run it for the elements that it skips, so it hides from `seek`."""
        placed = self._here(node, lossy).aligned.head
        if is_a(placed, "Cache"):  # Which `seek` does not pass. A function costs 15 us a row.
            return _Chain(Aligned(placed))
        return _Chain(Aligned(stages.taken_while(placed, lambda *_: [const(True, tf.bool)])))

    def _here(self, node: Node, lossy: bool, first: _Chain | None = None) -> _Chain:
        self._works_here = True
        return self._on_its_inputs(node, lossy, first)

    def _undividable(self, node: Node) -> str:
        kind, name = kind_of(node.op), public_name(node.op)
        if op := node.op if kind is Kind.UNKNOWN else self._functions.unknown_op(node):
            return f"{public_name(op)} {Kind.UNKNOWN.value}"
        if kind is Kind.CACHE or (kind is Kind.SOURCE and not is_a(node, *_IN_MEMORY)):
            return f"{name} is one reader"
        return ""

    def _follow(self, node: Node, lossy: bool) -> _Chain:
        kind = kind_of(node.op)
        if is_a(node, "TensorSlice") and self._optimize and not sources_of(node):
            return _Chain(positions.by_row_number(node), (node,))
        if is_a(node, "Tensor") and self._optimize and _is_bulky(node):
            return _Chain(positions.as_constant(node), (node,))
        if kind is Kind.ZIP:
            return self._zip(node, lossy)
        if kind in (Kind.MAP, Kind.ELEMENTWISE, Kind.EXPAND):
            captures = any(map(seeds.changes_each_time, walk(*sources_of(node)[1:])))
            if not captures and (kind is not Kind.MAP or positions.is_one_to_one(node)):
                return self._step(node, lossy)
        elif kind is Kind.BATCH or kind in _PASSED_BY_MAPS:
            return self._positional(node, lossy)
        return self._in_trainer(node, lossy)

    def _step(self, node: Node, lossy: bool) -> _Chain:
        """An operation that looks at one element at a time."""
        below, kind = self._chain(node.inputs[0], lossy), kind_of(node.op)
        if not below.is_costly and len(sources_of(node)) == 1 and self._gains_here(node, below):
            return self._here(node, lossy, below)
        is_costly = self._is_costly(node) or (self._sends_all and kind is not Kind.EXPAND)
        if self._holds_datasets(below.aligned.head.specs) and not below.is_costly:
            return self._in_trainer(node, lossy, below)
        is_nested = below.is_costly and self._holds_datasets(below.specs)
        if kind is Kind.EXPAND and (is_costly or is_nested) and self._needs_lanes(node):
            return self._in_lanes(node, below, lossy)
        joins_below = kind is Kind.MAP or (kind is Kind.ELEMENTWISE and below.is_costly)
        if not (is_costly or is_nested or joins_below):
            return self._in_trainer(node, lossy, below)
        steps = (*below.aligned.maps, self._in_parallel(node) if is_costly else node)
        chain = _Chain(
            dataclasses.replace(below.aligned, maps=steps, only_lookups=False),
            (*below.members, *self._with_captured(node)),
            below.is_costly or is_costly,
            below.is_one_to_one and kind is Kind.MAP and not lossy,
        )
        # It reads ahead in a thread, which would mix up the random numbers of the steps after it.
        return _Chain(Aligned(self._placed(chain, lossy))) if is_a(node, "ParseExample") else chain

    def _gains_here(self, node: Node, below: _Chain) -> bool:
        if not self._optimize or self._sends_all or not self._is_costly(node):
            return False
        has_arrived = self._works_here or self._read_by(below.aligned.head)
        is_cheap = (has_arrived or function_state.mutable_inputs(node)) and self._places.is_cheap(
            node
        )
        return bool(is_cheap) or only_reads_files(node, self._functions)

    def _with_captured(self, node: Node) -> list[Node]:
        return [*filter(is_dataset, walk(*node.inputs[1:])), node]

    def _is_costly(self, node: Node) -> bool:
        functions, captured = self._functions, self._with_captured(node)[:-1]
        return is_a(node, "ParseExample") or any(
            not functions.are_light(other)
            or self._needs_a_worker(other)
            or self._undividable(other)
            for other in [node, *captured]
        )

    def _needs_a_worker(self, node: Node) -> bool:
        functions = self._functions
        return bool(functions.unrepeatable_op(node) or paths.READERS.keys() & functions.ops(node))

    def _needs_lanes(self, node: Node) -> bool:
        if is_a(node, "Unbatch"):
            return False
        is_long = bool(_LONG & self._functions.ops(node)) or len(sources_of(node)) > 1
        return is_long or not is_a(node, "FlatMap")

    def _in_parallel(self, step: Node) -> Node:
        """TensorFlow's optimizer, which would do this, does not see a segment."""
        if not is_a(step, "Map") or self._functions.are_stateful(step):
            return step
        attrs = {key: value for key, value in step.attrs.items() if key != "force_synchronous"}
        inputs = (*step.inputs, const(tf.data.AUTOTUNE))
        return dataclasses.replace(step, op="ParallelMapDatasetV2", inputs=inputs, attrs=attrs)

    def _positional(self, node: Node, lossy: bool) -> _Chain:
        """An operation that maps can move past."""
        below = self._chain(node.inputs[0], lossy)
        if is_a(node, "Prefetch") and (below.is_costly or not self._works_here):
            return below  # Segments read ahead by themselves.
        if is_a(node, "Repeat") and argument(node, 1) == 1:
            return below  # As TensorFlow removes it. It would start a spare pass of a shuffle.
        if is_a(node, "Repeat"):
            self._check_repeatable(below.aligned.head)
            if self._is_seeded and not estimates.never_ends(node.inputs[0]):
                self._check_read_ahead(below.aligned.head)
        is_batch, aligned = kind_of(node.op) is Kind.BATCH, below.aligned
        if not (below.is_one_to_one and aligned.maps):
            head = (chain := self._in_trainer(node, lossy, below)).aligned.head
            return _Chain(Aligned(self._fused(head, node))) if head.name == node.name else chain
        if not is_batch:
            head = self._fused(node.on(aligned.head, aligned.head.specs), node)
            return dataclasses.replace(below, aligned=dataclasses.replace(aligned, head=head))
        is_stackable = all(spec.shape.is_fully_defined() for spec in aligned.head.specs)
        # A batch's own errors, such as unequal shapes, must come before the operations after it.
        if lossy or not is_stackable or not (below.is_costly or aligned.only_lookups):
            return self._in_trainer(node, lossy, below)
        batches = positions.batched(node, aligned)
        if batches.regrouped and not below.is_costly:
            return self._in_trainer(node, lossy, below)
        members = (*below.members, node) if batches.regrouped else below.members
        return dataclasses.replace(below, aligned=batches, members=members)

    def _fused(self, placed: Node, original: Node) -> Node:
        """A repeat and its shuffle as one, as TensorFlow runs them, where later passes can tell."""
        shuffle = placed.inputs[0]
        is_pair = is_a(original, "Repeat") and is_a(original.inputs[0], "Shuffle")
        if not (is_pair and shuffle.op == "ShuffleDatasetV3" and original.name in self._repeated):
            return placed
        if argument(placed, 1) < 2 or not seeds.changes_each_time(shuffle):
            return placed
        inputs = (*shuffle.inputs[:-1], placed.inputs[1], shuffle.inputs[-1])
        return dataclasses.replace(shuffle, op="ShuffleAndRepeatDatasetV2", inputs=inputs)

    def _check_repeatable(self, source: Node) -> None:
        """A lane starts afresh in each pass, so a shuffle inside it would never change."""
        for segment in self._read_by(source):
            if any(map(seeds.changes_each_time, segment.members)):
                raise _NoCut(f"{segment.undivided}, and a shuffle before it is repeated")

    def _check_read_ahead(self, source: Node) -> None:
        """Refuses a repeat of `source` where a segment that is cut off may start shuffles early.

        A segment reads ahead, so those would take the draws that belong to the next pass.
        """
        stops = (node for node in self._with_inputs(source) if is_a(node, *STOP_EARLY))
        for segment in (segment for stop in stops for segment in self._read_by(stop)):
            for node in walk(segment.inputs):
                starts_later = is_a(node, "Repeat", "ShuffleAndRepeat", "Concatenate")
                if starts_later and any(map(seeds.changes_each_time, self._with_inputs(node))):
                    raise _NoCut("each pass leaves some of a seeded, repeated shuffle unread")

    def _with_inputs(self, node: Node) -> list[Node]:
        """The nodes of a graph of the trainer's, and of those that feed its segments."""
        return walk(node, *(segment.inputs for segment in self._read_by(node)))

    def _zip(self, node: Node, lossy: bool) -> _Chain:
        branches = [self._chain(source, lossy) for source in sources_of(node)]
        branches = [
            branch
            if branch.is_one_to_one and not self._holds_datasets(branch.aligned.head.specs)
            else _Chain(Aligned(self._placed(branch, lossy)))
            for branch in branches
        ]
        return _Chain(
            positions.zipped(node, [branch.aligned for branch in branches]),
            tuple(member for branch in branches for member in branch.members),
            any(branch.is_costly for branch in branches),
        )

    def _in_trainer(self, node: Node, lossy: bool, first: _Chain | None = None) -> _Chain:
        """`first` is what has become of its first input, if that has been planned."""
        if self._needs_a_worker(node):
            op = self._functions.unrepeatable_op(node) or "a reader of files"
            why = f"{public_name(node.op)} needs its whole input, and runs {public_name(op)}"
            return self._on_one_worker(node, lossy, why)
        return self._on_its_inputs(node, lossy, first)

    def _on_its_inputs(self, node: Node, lossy: bool, first: _Chain | None) -> _Chain:
        ignores = is_a(node, "IgnoreErrors") or "IgnoreErrorsDataset" in self._functions.ops(node)

        def placed(other: Node, chain: _Chain | None = None) -> Node:
            if other.op == "Pack":
                shares = dataclasses.replace(other, inputs=tuple(map(placed, other.inputs)))
                for segment in self._read_by(shares):
                    segment.is_one_of_many = len(other.inputs) > 1
                return shares
            if not is_dataset(other):
                return other
            below = lossy or ignores
            return self._placed(chain or self._chain(other, below), below)

        inputs = [placed(other, None if i else first) for i, other in enumerate(node.inputs)]
        repeated = inputs[1:] if "Targuments" in node.attrs else []
        for source in inputs if is_a(node, "ShuffleAndRepeat") else repeated:
            self._check_repeatable(source)
        return _Chain(Aligned(dataclasses.replace(node, inputs=tuple(inputs))))

    def _placed(
        self, chain: _Chain, lossy: bool, *, is_last: bool = False, is_own: bool = False
    ) -> Node:
        """The chain's elements in the trainer's graph."""
        aligned = chain.aligned
        if not chain.is_costly:
            return aligned.applied_to(aligned.head)
        if self._holds_datasets(
            aligned.head.specs if is_last else [*aligned.head.specs, *chain.specs]
        ):
            raise _NoCut
        segment = self._segment(aligned.head, aligned.maps, chain.members, lossy)
        segment.is_own = is_own
        is_plain = self._optimize and are_stackable([*aligned.head.specs, *chain.specs])
        segment.takes_batches = aligned.only_lookups and is_plain and are_small(chain.specs)
        return arrivals(segment.feed, segment.transfer)

    def _segment(
        self, inputs: Node, steps: Sequence[Node], members: Sequence[Node], lossy: bool
    ) -> Segment:
        feed = const(0, name=f"dsrun_feed_{len(self._segments)}")
        self._segments[feed] = Segment(inputs, steps, members, lossy, feed)
        return self._segments[feed]

    def _in_lanes(self, node: Node, below: _Chain, lossy: bool) -> _Chain:
        """Workers read what each input turns into, and the trainer interleaves that."""
        if not below.is_one_to_one:
            below = _Chain(Aligned(self._placed(below, lossy)))
        if self._holds_datasets(node.specs) and node is not self._root:
            raise _NoCut
        captured = 1 + len(node.attrs["Targuments"].list.type)
        keys = ("f", "Targuments", "output_types", "output_shapes")
        attrs = {key: node.attrs[key] for key in keys}
        lane = Node("FlatMapDataset", node.inputs[:captured], attrs, node.controls)
        steps, members = [*below.aligned.maps, lane], [*below.members, *self._with_captured(node)]
        segment = self._segment(below.aligned.head, steps, members, lossy)
        segment.is_chained = is_a(node, "FlatMap")
        if self._functions.is_generator(node):
            segment.undivided = "from_generator can't be divided"
        tuning = node.inputs[captured:]
        if is_a(node, "ParallelInterleave") and not lossy:  # The order is the same without threads.
            node, tuning = Node("InterleaveDataset", attrs=attrs), tuning[:2]
        return self._reading(segment, node, tuning)

    def _reading(self, segment: Segment, expansion: Node, tuning: Sequence[Node]) -> _Chain:
        segment.has_lanes = True
        read = Function([tf.int64], [tf.variant], lambda lane: [arrivals(lane, segment.transfer)])
        inputs = (arrivals(segment.feed, LANES), *tuning)
        joined = Node(expansion.op, inputs, expansion.attrs)
        declared = signature(segment.transfer.specs)
        return _Chain(Aligned(joined.with_attrs(f=read, Targuments=[], **declared)))

    def _on_one_worker(self, node: Node, lossy: bool, why: str) -> _Chain:
        """The node and all before it, as one lane."""
        if self._holds_datasets(node.specs) and node is not self._root:
            raise _NoCut
        if any(map(self._places.must_stay, walk(node))):
            self._works_here = True
            with contextlib.suppress(_NoCut):
                return self._with_state(node, lossy)
            return _Chain(Aligned(stages.once_for_each(stages.counting(1), node)))
        once = stages.counting(1)
        members = [other for other in walk(node) if stem(other.op)]
        segment = self._segment(once, [stages.once_for_each(once, node)], members, lossy)
        segment.undivided = why
        return self._reading(segment, make("FlatMapDataset"), ())

    def _holds_datasets(self, specs: Specs) -> bool:
        """A graph does not tell them from ragged and sparse tensors."""
        return self._has_nested and any(spec.dtype == tf.variant for spec in specs)
