"""An ordered stream's parts, and the graph that workers run for each segment.

A *segment* is a run of costly steps, which workers run. The *skeleton*, which the trainer runs, has
all that is cheap or depends on order. It gives each segment its inputs, and gets the results back
in the order of those. So the stream is the local one on any number of workers.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import pickle
import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dsrun import randomness
from dsrun.bounded import BoundedDict
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Library,
    Node,
    Specs,
    const,
    make,
    signature,
    types_of,
)
from dsrun.frameworks.tensorflow.graph.transfer import Transfer, may_be_packed
from dsrun.frameworks.tensorflow.plan.common import (
    function_state,
    paths,
    python_functions,
    stateless_random,
)
from dsrun.frameworks.tensorflow.plan.common.operations import (
    GENERATOR,
    PYTHON_CALLS,
    Functions,
    Kind,
    argument,
    draws_random_numbers,
    is_a,
    is_dataset,
    kind_of,
    public_name,
)
from dsrun.frameworks.tensorflow.plan.common.python_functions import SentFunctions
from dsrun.frameworks.tensorflow.runner.ordered import segments
from dsrun.net.arrays import PLANNED

START = "dsrun_start"  # The node at which a resumed epoch leaves out what was consumed.
LANES = Transfer((stages.INDEX,))  # What a segment with lanes gives: the number of each one's feed.

_Counts = BoundedDict[Any, int]
_sends_by_seeding: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()
_sends_unseeded: _Counts = BoundedDict(10_000)


@dataclasses.dataclass(eq=False)
class Segment:
    """Steps that workers apply to each element of `inputs`, which the trainer makes."""

    inputs: Node
    steps: Sequence[Node]  # Their first inputs are replaced when they are applied.
    members: Sequence[Node]  # The user's operations that the steps hold.
    lossy: bool  # Its errors are ignored further on.
    feed: Node  # The constant by which the skeleton names it.
    has_lanes: bool = False  # What comes of each input is read bit by bit, from one runner.
    is_chained: bool = False  # Its lanes are read one after the other, so one may have many inputs.
    undivided: str = ""  # Why all of it is one lane.
    is_one_of_many: bool = False  # Other shares of the data have segments like it.
    takes_batches: bool = False  # Its steps only look rows up, so they can do many at once.
    is_own: bool = False  # Of ranks that share the stream, each has other inputs for it.
    cache: str = ""  # The name of the cache for whose sake workers keep its results.

    @functools.cached_property
    def transfer(self) -> Transfer:
        specs = self.steps[-1].specs
        return Transfer(tuple(specs), None, PLANNED if may_be_packed(specs) else "")

    @functools.cached_property
    def input_transfer(self) -> Transfer:
        return Transfer(tuple(self.inputs.specs), None, PLANNED)

    @property
    def is_unknown(self) -> bool:
        return any(kind_of(node.op) is Kind.UNKNOWN for node in self.members if is_dataset(node))

    @property
    def name(self) -> str:
        return public_name((self.members or self.steps)[-1].op)


@dataclasses.dataclass
class Skeleton:
    """The trainer's graph, and the segments that it or their inputs read."""

    root: Node
    segments: list[Segment]


@dataclasses.dataclass
class SegmentWork:
    """`library` has the functions that differ from the pipeline's own."""

    segment: Segment
    node: Node
    library: Library
    is_keyed: bool
    runs_python: bool
    may_vary: bool
    may_wait: bool  # Its next element may come only once the trainer has had the last one.
    width: int
    # The first makes the keys, and each of the others seeds one of Python's generators.
    salts: list[int]
    warnings: list[str]
    python: SentFunctions | None


@dataclasses.dataclass(frozen=True)
class Needs:
    """When a segment must draw the same numbers each time, and what else decides them."""

    if_seeded: bool
    always: bool  # Another process runs the same segment, and must get the same elements.
    states: list[list[int]]  # Of the pipeline's tf.random.Generator objects and Keras seeds.
    sends: int  # From `count_sends`.
    follows_state: bool


def prepare(
    segment: Segment, library: Library, needs: Needs, key: bytes, folder: bytes
) -> SegmentWork:
    functions = Functions(library)
    members = Node("NoOp", tuple(map(_without_datasets, segment.members)))
    reached = list({id(f): f for n in members.inputs for f in functions.reached(n)}.values())
    ops = {op for member in members.inputs for op in functions.ops(member)}
    seeds, runs_python = stateless_random.seeds_in(reached), bool(ops & PYTHON_CALLS)
    generators = function_state.generators_in(members, functions)
    is_seeded = bool(generators) or any(map(any, seeds))
    is_keyed = (
        (needs.always and bool(seeds or generators or runs_python))
        or (needs.if_seeded and (is_seeded or (runs_python and _keys_python(segment, functions))))
        or (
            segment.has_lanes and stateless_random.has_unseeded_order(reached)
        )  # Or no replay would match.
    )
    node, changed, warnings = _rows(segment), {}, []
    if is_keyed:
        twins = stateless_random.StatelessOps(reached)
        changed = dict(twins.library)
        reseed = _reseed if runs_python and not segment.has_lanes else None
        if not segment.has_lanes:
            node = twins.in_step(node, _first_key, generators, reseed)
        if lacking := sorted(
            op
            for op in ops
            if draws_random_numbers(op) and not stateless_random.has_stateless_form(op)
        ):
            warnings.append(
                f"{lacking[0]} has no stateless twin, so its draws won't repeat from run to run or "
                "from rank to rank. Draw with tf.random.uniform or tf.random.stateless_* instead."
            )
    for step in () if segment.takes_batches else segment.steps:
        opens_files = segment.has_lanes and step is segment.steps[-1] and paths.READERS.keys() & ops
        node = step.on(_noting_files(node, folder) if opens_files else node)
    if is_keyed and segment.has_lanes:
        node = twins.in_step(node, _first_key, generators, None)
    node = _in_rounds(segment.transfer.sending(node), bool(segment.transfer.packing))
    salts, sent = [_salt(seeds, needs)], None
    if runs_python:
        copies = Functions({**library, **changed})
        steps = (
            python_functions.steps_among(segment.members, functions) if needs.follows_state else []
        )
        node, sent, found = python_functions.attach(
            node, members, copies, key, folder, tolerant=segment.lossy, watched=steps
        )
        states = randomness.save_all(found.generators) if is_keyed else []
        salts += [randomness.derive(_digestible(state), needs.sends) for state in states]
    may_vary = any(map(functions.may_vary, members.inputs))
    may_wait = segment.has_lanes and (GENERATOR in ops or segment.is_unknown)
    width = 1 if is_keyed else _width(segment)
    return SegmentWork(
        segment,
        node,
        changed,
        is_keyed,
        runs_python,
        may_vary,
        may_wait,
        width,
        salts,
        warnings,
        sent,
    )


def count_sends(fingerprint: str) -> int:
    """How often this pipeline has been sent since TensorFlow was last seeded.

    Local epochs move the program's generators on. Workers move only copies, so a pipeline that is
    sent again for each epoch would otherwise draw the same numbers each time.
    """
    seeding = private.global_seeding()
    counts = _sends_unseeded
    if seeding is not None:
        counts = _sends_by_seeding.setdefault(seeding, BoundedDict(10_000))
    counts[fingerprint] = count = counts.get(fingerprint, 0) + 1
    return count


def _without_datasets(member: Node) -> Node:
    return dataclasses.replace(member, inputs=tuple(n for n in member.inputs if not is_dataset(n)))


def _keys_python(segment: Segment, functions: Functions) -> bool:
    """Nothing tells whether Python's generators were seeded, and keys allow no parallel stage."""
    if private.is_op_determinism_enabled():
        return True
    if any(is_a(member, "ParallelMap") for member in segment.members):
        return False
    calls = collections.Counter(
        bool(functions.ops(m) & PYTHON_CALLS) for m in segment.members if not functions.are_light(m)
    )
    return private.global_seeding() is not None or not calls[False]


def _rows(segment: Segment) -> Node:
    """Its inputs, or if it `takes_batches`, its results."""
    transfer = segment.input_transfer
    if segment.takes_batches:
        return _looked_up(segment)

    def fetch(_: Node) -> Node:
        columns = stages.callback(segments.INPUTS, [], transfer.carriers)
        return stages.sliced([columns[i] for i in range(len(transfer.rows))], transfer.rows)

    return transfer.restored(stages.flat_mapped(stages.counting(1), transfer.rows, fetch))


def _looked_up(segment: Segment) -> Node:
    def stacked(specs: Specs) -> Specs:
        return [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in specs]

    def fetch(_: Node) -> list[Node]:
        columns = stages.callback(segments.INPUTS, [], types_of(specs))
        return [columns[index] for index in range(len(specs))]

    specs = segment.inputs.specs
    node = stages.mapped(stages.counting(1), stacked(specs), fetch)
    for step in segment.steps:
        node = step.on(node, stacked(step.specs))
    return make("UnbatchDataset", node, **signature(segment.steps[-1].specs))


def _noting_files(inputs: Node, folder: bytes) -> Node:
    """So that a lane which is read again after a fault can tell that its file has changed."""
    specs = inputs.specs

    def note(*parts: Node) -> list[Node]:
        names = [part for part, spec in zip(parts, specs) if spec.dtype == tf.string]
        given = [(name, tf.string) for name in [const(folder, tf.string), *names]]
        noted = stages.callback(segments.NOTE_FILES, given, [])
        return [stages.after(noted, parts[0], specs[0].dtype), *parts[1:]]

    return stages.mapped(inputs, specs, note) if tf.string in types_of(specs) else inputs


def _in_rounds(dataset: Node, is_packed: bool) -> Node:
    """The dataset again and again. A flag comes first in each element, and is off between rounds.

    A new iterator would take 10 to 50 ms to set up its functions, for each request.
    """
    specs = [stages.FLAG, *(tf.TensorSpec(None, spec.dtype) for spec in dataset.specs)]

    def one_round(_: Node, elements: Node) -> Node:
        given = signature(specs[1:])
        if is_packed:
            size = stages.callback(segments.PACK_SIZE, [], [tf.int64])
            elements = make("BatchDatasetV2", elements, size, const(False, tf.bool), **given)
        else:
            elements = make("TakeDataset", elements, const(-1), **given)
        flagged = stages.mapped(elements, specs, lambda *parts: [const(True, tf.bool), *parts])
        end = stages.single([stages.zero(spec.dtype) for spec in specs], specs)
        return make("ConcatenateDataset", flagged, end, **signature(specs))

    rounds = stages.counting(stages.ENDLESS)
    return stages.flat_mapped(rounds, specs, one_round, [(dataset, tf.variant)])


def _first_key() -> Node:
    return stages.callback(segments.FIRST_KEY, [], [tf.int64])


def _reseed(key: Node) -> Node:
    return stages.callback(segments.RESEED, [(key, tf.int64)], [])


def _salt(seeds: Sequence[tuple[int, int]], needs: Needs) -> int:
    if not all(map(any, seeds)) and private.global_seeding() is None:
        return secrets.randbits(62)
    return randomness.derive(sorted(seeds), needs.states, needs.sends if needs.states else 0)


def _digestible(state: Any) -> bytes:
    """A torch tensor's pickle holds its address."""
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)


def _width(segment: Segment) -> int:
    if segment.has_lanes or any(kind_of(n.op) is Kind.BATCH for n in segment.members):
        return 1
    calls = [argument(step, -1) for step in segment.steps if is_a(step, "ParallelMap")]
    return -1 if -1 in calls and max(calls) <= 1 else max(calls, default=1)
