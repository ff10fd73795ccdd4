"""The parts of an ordered stream, and the graph that workers run for each segment.

An *ordered* stream gives a pipeline's elements in the order of a local run. A *segment* is a run of
costly steps, which workers run. The *skeleton*, which the trainer runs, has all that is cheap or
depends on order. It sends a segment some inputs in each *request*, and gets the results back in the
order of those. A *runner* is the process on a worker that answers requests. The graphs built here
call its Python callbacks, which are in runner.ordered.segments.

A *lane* is the series of elements that a flat_map or interleave makes of one input, such as the
records of a file. A *feed* is the object in the trainer through which the skeleton reads a segment
or a lane. A segment is *keyed* if its random numbers depend only on each element's *key*. That
follows from the element's position, and from a *salt* that stands for the program's seeds (see
common.stateless_random).
"""

from __future__ import annotations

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
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, const, make, signature, types_of
from dsrun.frameworks.tensorflow.graph.transfer import Transfer, may_be_packed
from dsrun.frameworks.tensorflow.plan.common import (
    determinism,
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
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.plan.common.python_functions import SentFunctions
from dsrun.frameworks.tensorflow.runner.ordered import segments
from dsrun.net.arrays import PLANNED

START = "dsrun_start"  # The node at which a resumed epoch leaves out what was consumed.
# A segment with lanes first gives the skeleton one integer for each lane: the number of its feed.
LANES = Transfer((stages.INDEX,))

_Counts = BoundedDict[Any, int]
# The counts of `count_sends`, by pipeline: for each call of tf.random.set_seed, and without one.
_sends_by_seeding: weakref.WeakKeyDictionary[Any, _Counts] = weakref.WeakKeyDictionary()
_sends_unseeded: _Counts = BoundedDict(10_000)


@dataclasses.dataclass(eq=False)
class Segment:
    """Steps that workers apply to each element of `inputs`, which the trainer makes."""

    inputs: Node
    steps: Sequence[Node]  # Their first inputs are replaced when they are applied.
    members: Sequence[Node]  # The user's operations that the steps hold.
    lossy: bool  # Its errors are ignored further on.
    feed: Node  # The constant in the skeleton that is set to the number of its feed.
    has_lanes: bool = False  # What comes of each input is read bit by bit, from one runner.
    is_chained: bool = False  # Its lanes are read one after the other, so one may have many inputs.
    undivided: str = ""  # If it is a single lane, which one worker must run, the reason for that.
    # It belongs to one of a list of datasets, such as one for each share of the data.
    is_one_of_many: bool = False
    takes_batches: bool = False  # Its steps only look rows up, so they can do many at once.
    # Ranks (trainer processes) share the stream, and each sends this segment only its own share.
    is_own: bool = False
    cache: str = ""  # The name of the cache for whose sake workers keep its results.

    @functools.cached_property
    def transfer(self) -> Transfer:
        """How its results travel to the trainer."""
        specs = self.steps[-1].specs
        return Transfer(tuple(specs), None, PLANNED if may_be_packed(specs) else "")

    @functools.cached_property
    def input_transfer(self) -> Transfer:
        """How its inputs travel to the workers."""
        return Transfer(tuple(self.inputs.specs), None, PLANNED)

    @property
    def is_bottleneck(self) -> bool:
        """Whether one worker runs it, while no segment like it keeps the others busy."""
        return bool(self.undivided) and not self.is_one_of_many

    @property
    def is_unknown(self) -> bool:
        """Whether it holds an operation that dsrun does not know."""
        return any(kind_of(node.op) is Kind.UNKNOWN for node in self.members if is_dataset(node))

    @property
    def name(self) -> str:
        """What users call its last operation."""
        return public_name((self.members or self.steps)[-1].op)


@dataclasses.dataclass
class Skeleton:
    """The trainer's graph, and the segments that it or their inputs read."""

    root: Node
    segments: list[Segment]


@dataclasses.dataclass
class SegmentWork:
    """The graph that workers run for one segment, and what its readers must know about it."""

    segment: Segment
    node: Node
    library: Library  # The functions that differ from the pipeline's own.
    is_keyed: bool
    runs_python: bool
    may_vary: bool  # A second run may give other elements.
    may_wait: bool  # It may block until the trainer has had its last element, as a generator may.
    width: int  # How many elements it works on at once, or AUTOTUNE.
    # The first salt makes the keys. Each further one is for a random generator in the Python code.
    salts: list[int]
    warnings: list[str]
    python: SentFunctions | None  # The Python functions that the graph carries, if any.


@dataclasses.dataclass(frozen=True)
class Draws:
    """When a segment must draw the same random numbers each time, and what else decides them."""

    if_seeded: bool  # It must if the program has set seeds.
    always: bool  # It must even without seeds, since another process needs the same elements.
    states: list[list[int]]  # Of the pipeline's tf.random.Generator objects and Keras seeds.
    sends: int  # How often the pipeline has been sent. See `count_sends`.


def prepare(segment: Segment, plan: Plan, draws: Draws) -> SegmentWork:
    """Builds the graph in which a runner fetches a segment's inputs, and applies its steps."""
    functions, folder = Functions(plan.library), plan.setting.folder
    # One root over the members alone, so that a walk from it meets no other step of the pipeline.
    members = Node("NoOp", tuple(map(_without_datasets, segment.members)))
    reached = list({id(f): f for n in members.inputs for f in functions.reached(n)}.values())
    ops = {op for member in members.inputs for op in functions.ops(member)}
    seeds, runs_python = stateless_random.seeds_in(reached), bool(ops & PYTHON_CALLS)
    generators = function_state.generators_in(members, functions)
    is_seeded = bool(generators) or any(map(any, seeds))
    # Keys allow no parallel work, so a segment is keyed only where its draws have to repeat.
    is_keyed = (
        (draws.always and bool(seeds or generators or runs_python))
        or (draws.if_seeded and is_seeded)
        or (draws.if_seeded and runs_python and _should_key_python(segment, functions))
        # Without keys, a lane with an unseeded shuffle would have another order when it is read
        # again after a fault.
        or (segment.has_lanes and any(map(determinism.unseeded_orders, reached)))
    )
    twins = stateless_random.StatelessOps(reached if is_keyed else [])

    node = _looked_up_rows(segment) if segment.takes_batches else _fetched_inputs(segment)
    if is_keyed and not segment.has_lanes:  # A key for each input.
        node = twins.with_keys(node, _first_key, generators, _reseed if runs_python else None)
    for step in () if segment.takes_batches else segment.steps:
        opens_files = segment.has_lanes and step is segment.steps[-1] and paths.READERS.keys() & ops
        node = step.on(_noting_files(node, folder) if opens_files else node)
    if is_keyed and segment.has_lanes:  # A key for each element of a lane.
        node = twins.with_keys(node, _first_key, generators, None)
    node = _in_rounds(segment.transfer.sending(node), is_packed=bool(segment.transfer.packing))

    salts, sent = [_salt(seeds, draws)], None
    if runs_python:
        copies = Functions({**plan.library, **twins.library})
        steps = python_functions.steps_among(
            segment.members if plan.follows_state else [], functions
        )
        node, sent, found = python_functions.attach(
            node, members, copies, plan.setting.key, folder, tolerant=segment.lossy, watched=steps
        )
        states = randomness.save_all(found.generators) if is_keyed else []
        salts += [randomness.derive(_state_bytes(state), draws.sends) for state in states]
    return SegmentWork(
        segment,
        node,
        library=twins.library,
        is_keyed=is_keyed,
        runs_python=runs_python,
        may_vary=any(map(functions.may_vary, members.inputs)),
        may_wait=segment.has_lanes and (GENERATOR in ops or segment.is_unknown),
        width=1 if is_keyed else _parallel_calls(segment),
        salts=salts,
        warnings=_unkeyed_draw_warnings(ops) if is_keyed else [],
        python=sent,
    )


def _unkeyed_draw_warnings(ops: set[str]) -> list[str]:
    """A warning if one of these operations draws random numbers that no key can decide."""
    lacking = [op for op in ops if draws_random_numbers(op) and op not in stateless_random.TWINS]
    if not lacking:
        return []
    return [
        f"{min(lacking)} has no stateless twin, so its draws won't repeat from run to run or "
        "from rank to rank. Draw with tf.random.uniform or tf.random.stateless_* instead."
    ]


def count_sends(fingerprint: str) -> int:
    """Counts one more sending of this pipeline, and returns the count since the last set_seed.

    A local epoch advances the program's random generators, and workers advance only their copies.
    So without this count, a pipeline that is sent anew for each epoch would draw the same numbers
    in each.
    """
    seeding = private.global_seeding()
    counts = _sends_unseeded
    if seeding is not None:
        counts = _sends_by_seeding.setdefault(seeding, BoundedDict(10_000))
    counts[fingerprint] = count = counts.get(fingerprint, 0) + 1
    return count


def _without_datasets(member: Node) -> Node:
    """The operation cut off from the datasets that it reads, so that a walk stops at it."""
    return dataclasses.replace(member, inputs=tuple(n for n in member.inputs if not is_dataset(n)))


def _should_key_python(segment: Segment, functions: Functions) -> bool:
    """Whether to make the random numbers of the segment's Python code repeat.

    Nothing tells whether Python's generators were seeded, and a keyed segment works on only one
    element at a time. So it is always done under op determinism, and otherwise never if the user
    asked for a parallel map. In the remaining cases it is done if the program has a global seed, or
    if all costly steps call Python, so that little speed is lost.
    """
    if private.is_op_determinism_enabled():
        return True
    if any(is_a(member, "ParallelMap") for member in segment.members):
        return False
    costly = [member for member in segment.members if not functions.are_light(member)]
    is_all_python = all(functions.ops(member) & PYTHON_CALLS for member in costly)
    return private.global_seeding() is not None or is_all_python


def _fetched_inputs(segment: Segment) -> Node:
    """A dataset of the inputs of one request, which it gets from the runner."""
    transfer = segment.input_transfer

    def fetch(_: Node) -> Node:
        columns = stages.callback(segments.INPUTS, [], transfer.carriers)
        return stages.sliced(columns.outputs(len(transfer.rows)), transfer.rows)

    return transfer.restored(stages.flat_mapped(stages.counting(1), transfer.rows, fetch))


def _looked_up_rows(segment: Segment) -> Node:
    """The results of a segment that only looks rows up, for all inputs of a request at once."""
    specs = segment.inputs.specs

    def fetch(_: Node) -> list[Node]:
        return stages.callback(segments.INPUTS, [], types_of(specs)).outputs(len(specs))

    node = stages.mapped(stages.counting(1), stages.stacked(specs), fetch)
    for step in segment.steps:
        node = step.on(node, stages.stacked(step.specs))
    return stages.unbatched(node, segment.steps[-1].specs)


def _noting_files(inputs: Node, folder: bytes) -> Node:
    """Passes the inputs on, and shows the runner their strings, which may name files.

    The runner can then tell that a file has changed, if a lane is read again after a fault.
    """
    specs = inputs.specs

    def note(*parts: Node) -> list[Node]:
        names = [part for part, spec in zip(parts, specs) if spec.dtype == tf.string]
        given = [(name, tf.string) for name in [const(folder, tf.string), *names]]
        noted = stages.callback(segments.NOTE_FILES, given, [])
        return [stages.after(noted, parts[0], specs[0].dtype), *parts[1:]]

    return stages.mapped(inputs, specs, note) if tf.string in types_of(specs) else inputs


def _in_rounds(dataset: Node, *, is_packed: bool) -> Node:
    """The dataset again and again, with one *round* for each request, and a marker after each.

    So one iterator serves all requests. A new one would take 10 to 50 ms to set up its functions.
    Each element gets a flag as its first component, which is false only in the marker. With
    `is_packed`, the elements are batched, in a size that the runner gives for each round.
    """
    specs = [stages.FLAG, *(tf.TensorSpec(None, spec.dtype) for spec in dataset.specs)]

    def one_round(_: Node, elements: Node) -> Node:
        given = signature(specs[1:])
        if is_packed:
            size = stages.callback(segments.PACK_SIZE, [], [tf.int64])
            elements = make("BatchDatasetV2", elements, size, const(False, tf.bool), **given)
        else:
            # This takes everything. It only gives the captured dataset a node that declares specs.
            elements = make("TakeDataset", elements, const(-1), **given)
        flagged = stages.mapped(elements, specs, lambda *parts: [const(True, tf.bool), *parts])
        end = stages.single([stages.zero(spec.dtype) for spec in specs], specs)
        return stages.concatenated(flagged, end)

    rounds = stages.counting(stages.ENDLESS)
    return stages.flat_mapped(rounds, specs, one_round, [(dataset, tf.variant)])


def _first_key() -> Node:
    """Asks the runner for the key of the current request's first element."""
    return stages.callback(segments.FIRST_KEY, [], [tf.int64])


def _reseed(key: Node) -> Node:
    """Has the runner seed the Python code's random generators from this key."""
    return stages.callback(segments.RESEED, [(key, tf.int64)], [])


def _salt(seeds: Sequence[tuple[int, int]], draws: Draws) -> int:
    """The number that a segment's keys start from.

    `seeds` has the pair of each random operation. The salt is random if one of those has no seed
    and there is no global seed either. Otherwise it follows from the seeds and the generators'
    states.
    """
    if not all(map(any, seeds)) and private.global_seeding() is None:
        return secrets.randbits(62)
    return randomness.derive(sorted(seeds), draws.states, draws.sends if draws.states else 0)


def _state_bytes(state: Any) -> bytes:
    """A random generator's state as bytes that are the same in every process.

    A torch tensor's pickle is not, since it holds the tensor's address.
    """
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)


def _parallel_calls(segment: Segment) -> int:
    """How many elements the segment's maps work on at once, or AUTOTUNE.

    That is the largest num_parallel_calls among them. AUTOTUNE, which is -1, wins only where no map
    asks for more than 1. A segment that has lanes or makes batches counts as 1.
    """
    if segment.has_lanes or any(kind_of(n.op) is Kind.BATCH for n in segment.members):
        return 1
    calls = [argument(step, -1) for step in segment.steps if is_a(step, "ParallelMap")]
    most = max(calls, default=1)
    return tf.data.AUTOTUNE if tf.data.AUTOTUNE in calls and most <= 1 else most
