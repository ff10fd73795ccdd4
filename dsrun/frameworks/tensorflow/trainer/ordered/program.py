"""Turns the plan of an ordered stream into what is run: the trainer's graphs, and the workers'.

An *ordered* stream gives a pipeline's elements in their local order. A *segment* is a run of costly
steps, which *runners* (processes on the workers) apply to inputs from the trainer, a *split* of
some inputs at a time. Each runner is first sent a *payload* with the graphs of all segments. A
*lane* is what comes of one input, such as a file, where that is read bit by bit.

The *skeleton* is the rest of the pipeline. The trainer runs it as one graph for the result, and one
for each segment's inputs. In `names.shuffle(n).map(load).batch(8)`, the segment is the map, its
inputs are the shuffled names, and the result's graph batches what comes back. A graph reads a
segment's results through the segment's *feed*, a constant that is set for each run. A *pack* is
several inputs or elements that are stacked.

A segment is *lossy* if its errors are ignored further on. It is *keyed* if its random numbers are
derived from each element's position, and from seeds of its own, its *salts*.

`WorkerCopies` tells when the workers' copies of the trainer's variables and Python objects are
stale.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence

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

# The callbacks through which a graph asks its Run (see stream.py), and the constant that names it.
MAY_GIVE, CHECK_END = "dsrun_may_give", "dsrun_check_end"
EPOCH_NODE = "dsrun_ordered_epoch"
_EPOCH = const(0, name=EPOCH_NODE)
# The most units in a split, where the results travel in packs and where they travel singly.
_SPLIT_LIMIT_PACKED, _SPLIT_LIMIT = 16384, 256
_FED_PACK = 64  # The most inputs in a pack, if they are strings or come from another segment.
_NEVER_FAIL = ("Range", "Shuffle", "Repeat", "Take", "Skip", "Shard", "Zip", "Batch")

# Within an epoch, checking the workers' copies and renewing them take at most a twentieth of the
# time.
_LEAST_PAUSE_S, _PAUSE_FACTOR = 0.05, 20


@dataclasses.dataclass(frozen=True)
class SegmentSetup:
    """What the trainer needs to send one segment its inputs, and to read its results."""

    number: int
    segment: Segment
    inputs: GraphDef  # Gives the inputs in packs. An error among them costs its whole pack.
    is_last: bool  # Its results go into the graph of the result, not into another segment's inputs.
    salts: slice  # Where its salts are among the program's `seeds`.
    is_keyed: bool  # Its random draws are seeded by each element's position.
    split_limit: int  # The most inputs or elements in a split.
    # A lane may move to another runner, since it gives the same when it is read again, and no
    # runner caches it.
    may_move: bool
    steps: Sequence[Step]  # Its steps with Python code, which runners watch for changes of state.
    is_read_once: bool  # It is one lane, which an epoch opens once.
    first_position: int = 0  # Of its first input, on which its random draws depend.


@dataclasses.dataclass(frozen=True)
class Graphs:
    """What the trainer runs in an epoch."""

    root: GraphDef
    setups: list[SegmentSetup]


class OrderedProgram:
    """An ordered plan as the `graphs` that the trainer runs, and the `payload` of its runners.

    `seeds` has this rank's seeds for each shuffle, and then the segments' salts. Ranks that share
    the stream all use those of rank 0.
    """

    def __init__(self, plan: Plan, dataset: tf.data.Dataset, compression: str | None) -> None:
        skeleton = plan.skeleton
        assert skeleton
        self.plan, self.copies = plan, WorkerCopies(plan, dataset)
        self.seeds: list[tuple[int, int, int, int]] = list(plan.seeds)
        self._held: list[object] = []  # The large constants that the trainer's graphs fetch.
        self._inputs: list[Node] = []
        self._root = skeleton.root
        if self.copies or any(segment.lossy for segment in skeleton.segments):
            # This take_while lets the run count the elements, and end the graph early. An error
            # could not end it, since ignore_errors() would hide that.
            self._root = _asking_the_run(self._root, MAY_GIVE, stages.taken_while)
        # Locally, making an iterator advances the shuffles before it, even if it is then never
        # read. So where a shuffle is started again within an epoch, the iterators over each
        # segment's results are counted, and as many are made over its inputs.
        counted = skeleton.segments if seeds.redraws(plan.work) else []
        self._counters = {
            segment.feed.name: IteratorCount.once(const(0, name=count_name(segment)))
            for segment in counted
        }
        self.graphs = Graphs(self._for_trainer(self._root), list(self._set_up_segments(skeleton)))
        self.payload = self._payload(compression)

    def _set_up_segments(self, skeleton: Skeleton) -> Iterator[SegmentSetup]:
        """Build the graph of each segment's inputs, and add the segment's salts to the seeds."""
        in_root, may_be_cut = set(walk(skeleton.root)), _read_in_part(skeleton)
        repeated = seeds.repeated_nodes(self.plan.work)
        for number, work in enumerate(self.plan.works):
            segment, start = work.segment, len(self.seeds)
            # A salt takes the form of a shuffle's seeds, so that ranks agree on it and states save
            # it.
            self.seeds += [(salt, 0, -1, 0) for salt in work.salts]
            datasets = filter(is_dataset, walk(segment.inputs))
            may_fail = not all(is_a(node, *_NEVER_FAIL) for node in datasets)
            # An error would cost the other inputs of its pack. So they are read singly if the
            # pipeline ignores errors, or may stop before it reaches the failing input.
            is_lone = may_fail and (segment.lossy or segment in may_be_cut)
            size = 1 if is_lone else _pack_size(segment, self.plan.works)
            rows = segment.input_transfer.sending(segment.inputs)
            self._inputs.append(inputs := eager.as_it_is(stages.batched(rows, size)))
            split_limit = _SPLIT_LIMIT_PACKED if segment.transfer.packing else _SPLIT_LIMIT
            yield SegmentSetup(
                number,
                segment,
                inputs=self._for_trainer(inputs),
                is_last=segment.feed in in_root,
                salts=slice(start, len(self.seeds)),
                is_keyed=work.is_keyed,
                # A generator may give its next element only once the trainer has had the last.
                split_limit=1 if work.may_wait else split_limit,
                may_move=not (work.may_vary or work.runs_python or segment.cache),
                steps=work.python.steps if work.python else (),
                is_read_once=bool(segment.undivided) and segment.members[-1].name not in repeated,
            )

    @property
    def has_state_in_trainer(self) -> bool:
        """Whether the skeleton has a step with state, which a second run of it would advance again.

        Those are the steps that the plan keeps in the trainer (`plan.local`), other than caches.
        """
        local = (node for node in walk(self.plan.work) if node.name in self.plan.local)
        return not all(is_a(node, "Cache") for node in local)

    def is_cut_like(self, other: OrderedProgram) -> bool:
        """Whether both programs have the same segments, so that either's runners can serve both."""
        ours, theirs = (
            [[member.name for member in setup.segment.members] for setup in each.graphs.setups]
            for each in (self, other)
        )
        return ours == theirs

    def graphs_after(self, taken: Sequence[Sequence[int]], first: int, *, silent: bool) -> Graphs:
        """The graphs for the rest of an epoch, which leave out what the ranks have `taken`.

        `taken` has a list for each earlier run of the epoch, with each rank's count of elements.
        Those are skipped at the node START, which the planner has put either among a segment's
        inputs or in the graph of the result. `first` is the position of the first input that is
        left. A `silent` graph gives no elements, and runs only for its effects on the trainer's
        state.
        """
        setups = [
            dataclasses.replace(
                setup, inputs=self._for_trainer(inputs, taken), first_position=first
            )
            if any(node.name == START for node in walk(inputs))
            else setup
            for setup, inputs in zip(self.graphs.setups, self._inputs)
        ]
        root = self._root
        if silent:
            root = stages.filtered(root, lambda *_: [const(False, tf.bool)])
        return Graphs(self._for_trainer(root, taken), setups)

    def _for_trainer(self, root: Node, taken: Sequence[Sequence[int]] = ()) -> GraphDef:
        """A part of the skeleton as a graph that runs here, with the trainer's own variables.

        It leaves out what has been `taken`, as in `graphs_after`.
        """

        def change(node: Node) -> Node:
            if is_a(node, "Cache"):
                return node.on(_with_end_checked(node.inputs[0]))
            # This flat_map opens a segment's feed. Its input becomes one that counts its iterators.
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
        """What each runner is sent once: all segments' graphs, and their large constants."""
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
        """One segment as its runners get it. `node` is its graph without large constants."""
        segment = work.segment
        has_seeds = any(map(seeds.is_seeded_op, segment.members))
        for options in self.plan.options:
            node = options.on(node, node.specs)
        graph = emit(eager.as_it_is(node), {**self.plan.library, **work.library})
        paths.anchor(graph, self.plan.setting.folder)
        function_state.unseed_random_ops(graph)
        function_state.fix_order(graph)
        if work.is_keyed:
            parallelism.make_sequential(graph)  # Or one element would draw from another's key.
        may_vary = segment.has_lanes and (work.may_vary or work.runs_python)
        return SegmentSpec(
            graph=graph.SerializeToString(),
            input_types=[dtype.as_datatype_enum for dtype in segment.input_transfer.carriers],
            types=[dtype.as_datatype_enum for dtype in segment.transfer.carriers],
            is_packed=bool(segment.transfer.packing),
            has_lanes=segment.has_lanes,
            # After an error in a pack, the runner makes the split again without packs. These
            # segments use none to begin with: errors are expected in them, or they must not be run
            # twice, or they may wait for the trainer.
            goes_singly=segment.lossy or work.runs_python or work.may_wait or may_vary,
            may_vary=may_vary,
            is_per_epoch=has_seeds or work.runs_python,
            width=work.width,
            cache=segment.cache,
        )


def count_name(segment: Segment) -> str:
    """The name of the node that holds the seed of a segment's IteratorCount."""
    return f"{segment.feed.name}_count"


def _pack_size(segment: Segment, works: Sequence[SegmentWork]) -> int:
    """How many of a segment's inputs the trainer reads at once, as one pack.

    Large inputs are read singly. So are those that come from another segment if any segment runs
    Python code, since that may wait for the trainer between two elements.
    """
    nodes, specs = set(walk(segment.inputs)), segment.inputs.specs
    is_fed = any(work.segment.feed in nodes for work in works)
    if not may_be_packed(specs) or (is_fed and any(work.runs_python for work in works)):
        return 1
    most = _FED_PACK if is_fed or any(spec.dtype == tf.string for spec in specs) else PACK_ELEMENTS
    return min(most, PACK_BYTES // max(element_bytes(specs), 1))


def _asking_the_run(source: Node, token: str, add_stage: Callable[..., Node]) -> Node:
    """Add a filter or a take_while whose predicate is the running epoch's callback `token`."""

    def ask(*arguments: Node) -> list[Node]:
        return [stages.callback(token, [(arguments[-1], tf.int64)], [tf.bool])]

    return add_stage(source, ask, [(_EPOCH, tf.int64)])


def _with_end_checked(source: Node) -> Node:
    """Append a check that fails where a cache's input has ended only because its epoch has.

    The cache would otherwise take that for the end of the data. The check is the filter of a
    dataset with one dummy element, which it never lets through.
    """
    specs = source.specs
    blank = stages.mapped(
        stages.counting(1), specs, lambda _: [stages.zero(s.dtype) for s in specs]
    )
    nothing = _asking_the_run(blank, CHECK_END, stages.filtered)
    return make("ConcatenateDataset", source, nothing, **signature(specs))


def _read_in_part(skeleton: Skeleton) -> set[Segment]:
    """The segments whose results may not be read to their end.

    Those are the ones before an operation such as take(), and the ones that feed such a segment.
    """
    found: set[Segment] = set()
    # Each of the trainer's graphs, with the segment that it feeds, from the result backwards.
    readers: list[tuple[Node, Segment | None]] = [(skeleton.root, None)]
    readers += [(segment.inputs, segment) for segment in reversed(skeleton.segments)]
    for root, fed in readers:
        stops = [root] if fed in found else [n for n in walk(root) if is_a(n, *STOP_EARLY)]
        before = set(walk(*stops))
        found |= {segment for segment in skeleton.segments if segment.feed in before}
    return found


class WorkerCopies:
    """Tells when the variables and Python objects that a plan has copied for workers are stale.

    Make it right after the plan. It is false if the plan has no such copies.
    """

    def __init__(self, plan: Plan, dataset: tf.data.Dataset) -> None:
        functions = Functions(plan.library)
        members = [member for work in plan.works for member in work.segment.members]
        names = {copy.name for m in members for copy in function_state.variables_of(m, functions)}
        # A dataset from whose graph the variables' values can be digested. If all of the originals
        # are known, a small one that holds only those takes the place of the whole pipeline.
        self._variables = dataset if names else None
        if names and names <= plan.originals.keys():
            self._variables = function_state.holder_of([plan.originals[name] for name in names])
        self._values = self._digest()
        self._sent = [work.python for work in plan.works if work.python]
        steps = [step for sent in self._sent for step in sent.steps]
        self._watches = [(step, Watch([plan.callables[t] for t in step.tokens])) for step in steps]
        self._due = 0.0
        # Comparing pickles finds more changes than the watches do, also those of process-wide
        # settings. Those are no reason to give up the workers' caches, so with caches only the
        # watches are used.
        has_caches = any(work.segment.cache for work in plan.works)
        self._pickles = None if has_caches else list(map(python_functions.digest, self._sent))

    def __bool__(self) -> bool:
        return self._variables is not None or bool(self._sent)

    def are_outdated(self) -> bool:
        """Whether anything has changed. This is the thorough check, for the start of an epoch.

        Unless workers keep caches, it pickles the Python code again and compares the digests.
        """
        if self._pickles is None:
            return bool(self._changed_steps()) or self._digest() != self._values
        if self._digest() != self._values:
            return True
        return self._pickles != list(map(python_functions.digest, self._sent))

    @property
    def is_due(self) -> bool:
        """Whether it is time to call `seem_outdated` again within an epoch."""
        return time.monotonic() >= self._due

    def seem_outdated(self) -> bool:
        """Whether a quick check, which pickles nothing, finds a change.

        A from_generator that is running on a worker can't be given the new values. So if it refers
        to something that has changed, it is marked to run in the trainer in the next plan.
        """
        changed = self._changed_steps()
        for step, variables in changed:
            if step.is_source:
                python_functions.note_state(step, {variable.name for variable in variables})
        return bool(changed) or self._digest() != self._values

    def pause(self, busy_s: float) -> None:
        """Put the next check off, in proportion to the `busy_s` that this one took."""
        self._due = time.monotonic() + max(_LEAST_PAUSE_S, _PAUSE_FACTOR * busy_s)

    def _changed_steps(self) -> list[tuple[python_functions.Step, set[Variable]]]:
        try:
            return [(step, names) for step, watch in self._watches if (names := watch.changed())]
        except RuntimeError:  # The program is changing a container at this moment.
            return []

    def _digest(self) -> bytes:
        return b"" if self._variables is None else function_state.resource_digest(self._variables)
