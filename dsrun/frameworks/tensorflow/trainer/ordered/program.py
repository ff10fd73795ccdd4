"""An ordered plan as the runners' payload, and as the trainer's graphs for each epoch.

`Copies` tells when the workers' copies of the trainer's variables and Python objects are stale.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence

import msgspec
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import eager, parallelism, stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    GraphDef,
    Node,
    const,
    emit,
    make,
    rewrite,
    signature,
    walk,
)
from dsrun.frameworks.tensorflow.graph.parallelism import make_sequential
from dsrun.frameworks.tensorflow.graph.transfer import (
    PACK_BYTES,
    SegmentCodec,
    element_bytes,
    may_be_packed,
)
from dsrun.frameworks.tensorflow.plan.common import (
    function_state,
    paths,
    positions,
    python_functions,
    seeds,
    serialization,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    STOP_EARLY,
    Functions,
    is_a,
    is_dataset,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.plan.common.python_functions import Step
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import (
    START,
    Segment,
    SegmentWork,
    Skeleton,
)
from dsrun.frameworks.tensorflow.runner.common import graph_resources
from dsrun.frameworks.tensorflow.runner.common.python_state import Variable, Watch
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import IteratorCount
from dsrun.net.arrays import PACK_ELEMENTS
from dsrun.net.messages.segments import Segments, SegmentSpec
from dsrun.net.payload import TaskPayload
from dsrun.process import templates

MAY_GIVE, CHECK_END = "dsrun_may_give", "dsrun_check_end"
EPOCH_NODE = "dsrun_ordered_epoch"
_EPOCH = const(0, name=EPOCH_NODE)
_MOST_PACKED, _MOST = 16384, 256
_FED_PACK = 64
_NEVER_FAIL = ("Range", "Shuffle", "Repeat", "Take", "Skip", "Shard", "Zip", "Batch")

# Within an epoch, looking and sending take at most a twentieth of the time.
_LEAST_PAUSE_S, _PAUSE_FACTOR = 0.05, 20


@dataclasses.dataclass(frozen=True)
class Stage:
    """What the trainer needs to feed one segment, and to read it."""

    number: int
    segment: Segment
    inputs: GraphDef  # In packs. An error among them costs its whole pack.
    is_last: bool  # The skeleton reads it, and no other segment's inputs do.
    salts: slice  # Of the run's seeds.
    is_keyed: bool
    most: int  # Inputs or elements in a split.
    may_move: bool  # Its lanes give the same when they are read again, and no runner caches them.
    steps: Sequence[Step]  # Those whose Python its runners watch for state.
    is_read_once: bool  # It is one lane, which an epoch opens once.
    first: int = 0  # The position of its first input, on which its random draws depend.


@dataclasses.dataclass(frozen=True)
class Graphs:
    """What the trainer runs in an epoch."""

    root: GraphDef
    stages: list[Stage]


class OrderedProgram:
    """`seeds` are this rank's. Ranks that share the stream all use those of rank 0."""

    def __init__(self, plan: Plan, dataset: tf.data.Dataset, compression: str | None) -> None:
        skeleton = plan.skeleton
        assert skeleton
        self.plan, self.copies = plan, Copies(plan, dataset)
        self._held: list[object] = []
        self.seeds: list[tuple[int, int, int, int]] = list(plan.seeds)
        is_lossy = any(segment.lossy for segment in skeleton.segments)
        self._root = _checked(skeleton.root) if is_lossy or self.copies else skeleton.root
        self._inputs: list[Node] = []
        # Making an iterator advances the shuffles before it, even if it is then never read.
        counted = skeleton.segments if seeds.redraws(plan.work) else []
        self._counters = {
            segment.feed.name: IteratorCount.once(const(0, name=count_name(segment)))
            for segment in counted
        }
        in_root = set(walk(skeleton.root))
        may_be_cut, repeated = _read_in_part(skeleton), seeds.repeated_nodes(plan.work)
        self.graphs = Graphs(self._for_trainer(self._root), [])
        for number, work in enumerate(plan.works):
            segment, start = work.segment, len(self.seeds)
            self.seeds += [(salt, 0, -1, 0) for salt in work.salts]
            datasets = filter(is_dataset, walk(segment.inputs))
            may_fail = not all(is_a(node, *_NEVER_FAIL) for node in datasets)
            is_lone = may_fail and (segment.lossy or segment in may_be_cut)
            size = 1 if is_lone else _pack_size(segment, plan.works)
            inputs = eager.as_it_is(
                stages.batched(segment.input_transfer.sending(segment.inputs), size)
            )
            self._inputs.append(inputs)
            self.graphs.stages.append(
                Stage(
                    number,
                    segment,
                    self._for_trainer(inputs),
                    segment.feed in in_root,
                    slice(start, len(self.seeds)),
                    work.is_keyed,
                    1 if work.may_wait else _MOST_PACKED if segment.transfer.packing else _MOST,
                    may_move=not (work.may_vary or work.runs_python or segment.cache),
                    steps=work.python.steps if work.python else (),
                    is_read_once=bool(segment.undivided)
                    and segment.members[-1].name not in repeated,
                )
            )
        self.payload = self._payload(compression)

    @property
    def has_state_here(self) -> bool:
        """Whether running its skeleton a second time would advance the trainer's state twice."""
        local = (node for node in walk(self.plan.work) if node.name in self.plan.local)
        return not all(is_a(node, "Cache") for node in local)

    def is_cut_like(self, other: OrderedProgram) -> bool:
        """Whether its runners can serve the other's skeleton."""
        ours, theirs = (
            [[member.name for member in stage.segment.members] for stage in each.graphs.stages]
            for each in (self, other)
        )
        return ours == theirs

    def graphs_after(self, taken: Sequence[Sequence[int]], first: int, *, silent: bool) -> Graphs:
        """For the rest of an epoch. See `skip_taken`. A `silent` one runs for its effects."""
        stages = [
            dataclasses.replace(stage, inputs=self._for_trainer(inputs, taken), first=first)
            if any(node.name == START for node in walk(inputs))
            else stage
            for stage, inputs in zip(self.graphs.stages, self._inputs)
        ]
        root = _without_elements(self._root) if silent else self._root
        return Graphs(self._for_trainer(root, taken), stages)

    def _for_trainer(self, root: Node, taken: Sequence[Sequence[int]] = ()) -> GraphDef:
        def change(node: Node) -> Node:
            if is_a(node, "Cache"):
                return node.on(_with_end_checked(node.inputs[0]))
            if is_a(node, "FlatMap") and node.inputs[-1].name in self._counters:
                return node.on(self._counters[node.inputs[-1].name])
            if node.op in ("BatchDatasetV2", "PaddedBatchDatasetV2"):
                return node.with_attrs(parallel_copy=True)  # As TensorFlow's rewrite does locally.
            if node.name != START:
                return node
            return positions.skip_taken(node.inputs[0], taken) if taken else node.inputs[0]

        root, large = serialization.extract_constants(
            function_state.with_originals(rewrite(root, change), self.plan.originals)
        )
        self._held += [
            graph_resources.hold_constant(n, c.value, c.content) for n, c in large.items()
        ]
        graph = emit(root, self.plan.library)
        paths.anchor(graph, self.plan.setting.folder)
        function_state.fix_order(graph)
        if not parallelism.IS_LOOK_AHEAD_SAFE:
            parallelism.stop_looking_ahead(graph)
        return graph

    def _payload(self, compression: str | None) -> TaskPayload:
        sent = Segments([], {}, self.plan.modules, compression)
        contents: dict[str, bytes] = {}
        for work in self.plan.works:
            node, large = serialization.extract_constants(work.node)
            sent.constants |= {name: constant.value for name, constant in large.items()}
            contents |= {name: constant.content for name, constant in large.items()}
            sent.specs.append(self._spec(work, node))
        codec = SegmentCodec(sent.specs, compresses=compression == "snappy")
        data = msgspec.msgpack.encode(sent)
        return TaskPayload(templates.TENSORFLOW, data, codec, list(contents.values()))

    def _spec(self, work: SegmentWork, node: Node) -> SegmentSpec:
        segment = work.segment
        has_seeds = any(map(seeds.is_seeded_op, segment.members))
        for options in self.plan.options:
            node = options.on(node, node.specs)
        graph = emit(eager.as_it_is(node), {**self.plan.library, **work.library})
        paths.anchor(graph, self.plan.setting.folder)
        function_state.unseed_random_ops(graph)
        function_state.fix_order(graph)
        if work.is_keyed:
            make_sequential(graph)  # Or one element would draw from another's key.
        return SegmentSpec(
            graph.SerializeToString(),
            [dtype.as_datatype_enum for dtype in segment.input_transfer.carriers],
            [dtype.as_datatype_enum for dtype in segment.transfer.carriers],
            bool(segment.transfer.packing),
            segment.has_lanes,
            segment.lossy
            or work.runs_python
            or work.may_wait
            or (segment.has_lanes and work.may_vary),
            segment.has_lanes and (work.may_vary or work.runs_python),
            has_seeds or work.runs_python,
            work.width,
            segment.cache,
        )


def count_name(segment: Segment) -> str:
    """Of the node that holds the seed of a segment's IteratorCount."""
    return f"{segment.feed.name}_count"


def _pack_size(segment: Segment, works: Sequence[SegmentWork]) -> int:
    """How many inputs to read at once. Python code may wait for the trainer between two of them."""
    nodes, specs = set(walk(segment.inputs)), segment.inputs.specs
    is_fed = any(work.segment.feed in nodes for work in works)
    if not may_be_packed(specs) or (is_fed and any(work.runs_python for work in works)):
        return 1
    most = _FED_PACK if is_fed or any(spec.dtype == tf.string for spec in specs) else PACK_ELEMENTS
    return min(most, PACK_BYTES // max(element_bytes(specs), 1))


def _asking(source: Node, token: str, stage: Callable[..., Node]) -> Node:
    def ask(*arguments: Node) -> list[Node]:
        return [stages.callback(token, [(arguments[-1], tf.int64)], [tf.bool])]

    return stage(source, ask, [(_EPOCH, tf.int64)])


def _checked(root: Node) -> Node:
    """Lets the epoch count the elements, and stop them. ignore_errors would hide its errors."""
    return _asking(root, MAY_GIVE, stages.taken_while)


def _without_elements(root: Node) -> Node:
    return stages.filtered(root, lambda *_: [const(False, tf.bool)])


def _with_end_checked(source: Node) -> Node:
    """A segment also ends when its epoch does, which a cache must not take for the data's end."""
    specs = source.specs
    blank = stages.mapped(
        stages.counting(1), specs, lambda _: [stages.zero(s.dtype) for s in specs]
    )
    nothing = _asking(blank, CHECK_END, stages.filtered)
    return make("ConcatenateDataset", source, nothing, **signature(specs))


def _read_in_part(skeleton: Skeleton) -> set[Segment]:
    """The segments whose reader may stop before their end."""
    found: set[Segment] = set()
    readers: list[tuple[Node, Segment | None]] = [(skeleton.root, None)]
    readers += [(segment.inputs, segment) for segment in reversed(skeleton.segments)]
    for root, fed in readers:
        stops = [root] if fed in found else [n for n in walk(root) if is_a(n, *STOP_EARLY)]
        before = set(walk(*stops))
        found |= {segment for segment in skeleton.segments if segment.feed in before}
    return found


class Copies:
    """Those that one plan holds. Make it right after the plan."""

    def __init__(self, plan: Plan, dataset: tf.data.Dataset) -> None:
        functions = Functions(plan.library)
        members = [member for work in plan.works for member in work.segment.members]
        names = {copy.name for m in members for copy in function_state.variables_of(m, functions)}
        self._variables = dataset if names else None
        if names and names <= plan.originals.keys():
            self._variables = function_state.holder_of([plan.originals[name] for name in names])
        self._values = self._digest()
        self._sent = [work.python for work in plan.works if work.python]
        steps = [step for sent in self._sent for step in sent.steps]
        self._watches = [(step, Watch([plan.callables[t] for t in step.tokens])) for step in steps]
        self._due = 0.0
        # A pickle also changes with settings, which is no reason to give up the workers' caches.
        has_caches = any(work.segment.cache for work in plan.works)
        self._pickles = None if has_caches else list(map(python_functions.digest, self._sent))

    def __bool__(self) -> bool:
        return self._variables is not None or bool(self._sent)

    def are_outdated(self) -> bool:
        """For an epoch's start. It pickles the code again, so it sees every change."""
        if self._pickles is None:
            return bool(self._changed_steps()) or self._digest() != self._values
        return self._digest() != self._values or self._pickles != [
            *map(python_functions.digest, self._sent)
        ]

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def seem_outdated(self) -> bool:
        """A quicker look. A running generator can't be updated, so it is marked for the trainer."""
        changed = self._changed_steps()
        for step, variables in changed:
            if step.is_source:
                python_functions.note_state(step, {variable.name for variable in variables})
        return bool(changed) or self._digest() != self._values

    def pause(self, busy_s: float) -> None:
        self._due = time.monotonic() + max(_LEAST_PAUSE_S, _PAUSE_FACTOR * busy_s)

    def _changed_steps(self) -> list[tuple[python_functions.Step, set[Variable]]]:
        try:
            return [(step, names) for step, watch in self._watches if (names := watch.changed())]
        except RuntimeError:  # The program is changing a container at this moment.
            return []

    def _digest(self) -> bytes:
        return b"" if self._variables is None else function_state.resource_digest(self._variables)
