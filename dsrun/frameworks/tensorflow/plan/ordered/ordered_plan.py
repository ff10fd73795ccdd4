"""Plans an ordered stream, which gives exactly the local elements in the local order.

The trainer keeps what is cheap or depends on order, which is called the *skeleton*. Each run of
costly steps becomes a *segment*, which workers run. For example:

    from_tensor_slices(names).shuffle(1000).map(load).map(augment).batch(32)

becomes

    skeleton:  range(len(names)).shuffle(1000).batch(32)
    segment:   for a batch of row numbers: look up the names, load, augment, and stack

The trainer hands the batches of numbers to any workers, and puts the answers back into the order in
which it asked. So the number of workers changes nothing but the speed.

`cut` finds the segments, with the help of the module cutter. `apply` then has segment_graphs build
the graph of each, and writes all that into the plan. A segment's *members* are the user's
operations in it. It is *undivided* if a single worker has to run it, and it has *lanes* if it
expands each input, such as a file, into a series of elements.

Several trainer processes (*ranks*) may share such a stream, and `reader.place` then says which one
this is. Each runs the skeleton, and they take its elements in turn (`share_of_rank`). A segment
after that point is the rank's *own*. One before it is *common*, and is run once for each rank.
*Partners* are processes that give the same rank, and must get the same elements.
"""

from __future__ import annotations

import functools
import itertools
import logging

import numpy as np
import tensorflow as tf

from dsrun.config.placement import Placement
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Node,
    const,
    make,
    rewrite,
    signature,
    types_of,
    walk,
)
from dsrun.frameworks.tensorflow.graph.transfer import Transfer, may_be_packed
from dsrun.frameworks.tensorflow.plan.common import caches, determinism, function_state
from dsrun.frameworks.tensorflow.plan.common.estimates import MAY_WAIT
from dsrun.frameworks.tensorflow.plan.common.operations import (
    PYTHON_CALLS,
    Functions,
    Kind,
    argument,
    drops_remainder,
    has_function,
    is_a,
    is_dataset,
    kind_of,
    sources_of,
    step_name,
)
from dsrun.frameworks.tensorflow.plan.common.plan import OrderCapableReader, Plan
from dsrun.frameworks.tensorflow.plan.ordered import local_steps, segment_graphs
from dsrun.frameworks.tensorflow.plan.ordered.cutter import Cutter
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import Segment, Skeleton
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.net.arrays import PLANNED

# Given the same input, these kinds give the same output each time, unless their functions vary.
_SAME_IN_EACH_PASS = Kind.BATCH, Kind.MAP, Kind.POSITIONAL, Kind.HINT
# The advice is one that users can follow even where a library builds the pipeline for them, from a
# list of files or the name of a data split.
_ADVICE = (
    "To use all workers, build this pipeline once for each share of the data, and join those: "
    "tf.data.Dataset.from_tensor_slices(shares).interleave(lambda share: share, len(shares))."
)
_ROUND_TRIP = (
    "To keep this pipeline's order, its large cached elements go to the trainer and back to a "
    "worker in each pass, which is slow. Send it with ordered=False, or end it at the cache and "
    "apply the later steps to what the service returns."
)

# With this first argument, each of these operations does nothing.
_WITHOUT_EFFECT = {"Take": -1, "Skip": 0, "Repeat": 1, "Prefetch": 0, "Shard": 1}

log = logging.getLogger("dsrun")

_LEFT_OVER = "dsrun_left_over"  # The name by which a graph calls `_warn_of_leftovers`.


def cut(
    plan: Plan, dataset: tf.data.Dataset, functions: Functions, reader: OrderCapableReader
) -> Skeleton:
    """Cuts the plan's work into a skeleton and segments, and marks the segments to cache.

    The pipeline's cache() calls have been taken out by now. `plan.caches` has those that workers
    should make up for, by keeping a segment's results. Each is listed under the name of the node
    before it.
    """
    fused = _fused_batches(plan.original, functions, dataset.options())
    work = rewrite(plan.work, lambda node: _as_fused(node) if node.name in fused else node)
    share = None
    # A tail is a cache in the trainer and the steps after it. The share is then taken after those.
    if reader.place and not plan.has_tail:
        share = functools.partial(share_of_rank, place=reader.place, lockstep=reader.lockstep)
    cacheable = {before: _nodes_worth_caching(work, before, functions) for before in plan.caches}
    # `work` is the pipeline's last node. If it is not among a cache's names, the later steps can't
    # be cached too, and a segment must end at that cache. Ranks that share the stream get no such
    # cut, since each would have to run all that comes before it.
    cuts = [before for before, names in cacheable.items() if work.name not in names and not share]
    # `plan.local` names the steps that must stay in the trainer, and `plan.originals` has the
    # trainer's variables and tables, which steps there can use. The trainer `may_draw` random
    # numbers itself only if no other process has to get the same ones.
    is_alone = not (reader.place or reader.has_partners)
    places = local_steps.StepPlacement(
        work, functions, plan.local, plan.originals, may_draw=is_alone
    )
    cutter = Cutter(
        functions,
        places,
        optimize=plan.setting.optimize,
        has_nested=_has_nested(dataset, work),
        is_seeded=determinism.has_a_seed(plan.original, functions),
        cuts=cuts,
    )
    skeleton = cutter.cut(work, share)
    # A segment is cached if all of its members are among the nodes worth caching. That leaves out a
    # cache that needed a cut and got none.
    for segment, (before, names) in itertools.product(skeleton.segments, cacheable.items()):
        if (before in cuts or work.name in names) and names >= {m.name for m in segment.members}:
            segment.cache = segment.cache or plan.caches[before].name
    return skeleton


def is_worth_it(skeleton: Skeleton, functions: Functions, reader: OrderCapableReader) -> bool:
    """Whether this skeleton beats an unordered plan of the pipeline that can't be fully divided.

    It always does for a single rank. Where ranks share the stream, the common segments are run once
    for each. So they must have no Python code, which might give the ranks different elements. If
    they are costly, they must also be divided, among more workers than there are ranks.
    """
    if reader.place is None:
        return True
    common = [segment for segment in skeleton.segments if not segment.is_own]
    ops = {op for segment in common for member in segment.members for op in functions.ops(member)}
    if ops & PYTHON_CALLS:
        return False
    costly = [segment for segment in common if _costly_members(segment, functions)]
    if any(segment.undivided for segment in costly):
        return False
    return reader.workers > reader.place.size or not costly


def apply(
    plan: Plan,
    skeleton: Skeleton,
    functions: Functions,
    reader: OrderCapableReader,
    *,
    repeats: bool,
) -> None:
    """Builds the graph of each segment, and writes those, the skeleton and warnings into the plan.

    `repeats` says that a seeded program must draw the same random numbers in each run.
    """
    # `inexact` says why a fault would lose elements, and an ordered stream loses none.
    plan.skeleton, plan.inexact = skeleton, ""
    names = {segment.cache for segment in skeleton.segments}
    # `kept` names the cache() calls that a cached segment makes up for.
    plan.kept = {wanted.node for wanted in plan.caches.values() if wanted.name in names}
    # A segment's random numbers also depend on the `states` of the pipeline's random generators,
    # and on how often it has been sent. Without that count, a pipeline that is sent anew for each
    # epoch would draw the same numbers in each. A dry run sends nothing.
    states = function_state.generator_states(plan.sent, functions)
    sends = 0 if plan.setting.is_dry_run else segment_graphs.count_sends(plan.fingerprint)
    for segment in skeleton.segments:
        is_common = bool(reader.place) and not segment.is_own
        # Where another process runs this segment too, both must draw alike even without seeds. That
        # is so for a common segment, and where partners share the stream (`binds_partners`).
        always = reader.binds_partners or is_common
        draws = segment_graphs.Draws(if_seeded=repeats, always=always, states=states, sends=sends)
        work = segment_graphs.prepare(segment, plan, draws)
        plan.works.append(work)
        warnings = [*work.warnings, *_speed_warnings(segment, functions, is_common)]
        plan.warnings += [warning for warning in warnings if warning not in plan.warnings]
    # Warn if a cached segment's results, which are too large to pack, are another segment's inputs.
    fed = set(walk(*(segment.inputs for segment in skeleton.segments)))
    if any(s.cache and s.feed in fed and not s.transfer.packing for s in skeleton.segments):
        plan.warnings.append(_ROUND_TRIP)
    plan.one_worker = bool(skeleton.segments) and all(s.is_bottleneck for s in skeleton.segments)
    plan.warnings += [
        f"This pipeline's {step_name(node, functions)} runs in the trainer, because {why}."
        for node in walk(plan.work)
        if (why := plan.local.get(node.name)) and not is_a(node, "Cache")
    ]


def _speed_warnings(segment: Segment, functions: Functions, is_common: bool) -> list[str]:
    """Warnings of costly work that only one worker runs, or that is run once for each rank.

    A segment `is_unknown` if it holds an operation that dsrun does not know, and all of its members
    then count as costly. It `is_bottleneck` if it is undivided, and is not one of several datasets
    in a list, whose segments would keep the other workers busy.

    A common segment with lanes gets no warning of the second kind. It typically reads files of
    records, and every rank has to read all of those to keep a shared stream's order.
    """
    costly = segment.members if segment.is_unknown else _costly_members(segment, functions)
    if not costly:
        return []
    found, name = [], step_name(costly[-1], functions)
    if segment.is_bottleneck:
        found.append(
            f"This pipeline runs on one worker as far as its {name}, which is slow: "
            f"{segment.undivided}. {_ADVICE}"
        )
    if is_common and not segment.has_lanes:
        found.append(
            f"The workers run this pipeline's {name} once for each rank, because the operations "
            "after it decide which rank gets what. To run it once, give each rank a pipeline of "
            "its own share of the data, and send it with reuse_dataset=False."
        )
    return found


def _costly_members(segment: Segment, functions: Functions) -> list[Node]:
    """The segment's operations that take real time.

    A draw of integers, such as the seed of an index_shuffle, needs a worker but little time.
    """
    return [node for node in segment.members if functions.costly_ops(node) - {"RandomUniformInt"}]


def _nodes_worth_caching(work: Node, before: str, functions: Functions) -> set[str]:
    """The names of the nodes whose results workers keep, for the cache after the node `before`.

    Those are all nodes up to the cache. All later nodes are added if each gives the same in every
    pass, as in `cache().batch(8)`, but not in `cache().shuffle(100)`.

    A costly later step is allowed only if the cache holds large arrays, which would otherwise
    travel to the trainer and back. Even then the step must only compute, and not use files or
    Python code (MAY_WAIT). Encoded or small elements are likely to grow in such a step, as in
    `cache().map(decode)`, beyond what the user meant to keep.
    """
    last = next(node for node in walk(work) if node.name == before)
    is_bulky = not may_be_packed(last.specs)
    readers = caches.readers_of(work, last)
    is_alike = all(
        kind_of(node.op) in _SAME_IN_EACH_PASS
        and len(sources_of(node)) == 1
        and (functions.ops(node).isdisjoint(MAY_WAIT) if is_bulky else functions.are_light(node))
        and not functions.may_vary(node)
        for node in readers
    )
    return {node.name for node in walk(work if is_alike else last)}


def _has_nested(dataset: tf.data.Dataset, work: Node) -> bool:
    """Whether the elements are datasets anywhere in the pipeline, as after window()."""
    specs = [tf.nest.flatten(stage.element_spec) for stage in private.stages_of(dataset)]
    return any(isinstance(spec, tf.data.DatasetSpec) for some in specs for spec in some) or any(
        is_a(node, "Window") or (is_a(node, "TensorSlice", "Tensor", "List") and sources_of(node))
        for node in walk(work)
    )


def _fused_batches(root: Node, functions: Functions, options: tf.data.Options) -> set[str]:
    """The names of the batches that TensorFlow would fuse with a map, before an ignore_errors.

    An example is `map(f, num_parallel_calls=4).batch(8).ignore_errors()`. This mirrors the rules of
    TensorFlow's optimizer under the dataset's `options`. `_as_fused` says why it matters.
    """
    rewrites = options.experimental_optimization

    def is_on(option: bool | None) -> bool:
        """Whether a rewrite is enabled. None leaves it to the default."""
        return rewrites.apply_default_optimizations is not False if option is None else option

    def is_parallel(node: Node) -> bool:
        """Whether the optimizer has a parallel map here, after removing steps without effect."""
        while is_on(rewrites.noop_elimination) and _has_no_effect(node, functions):
            node = node.inputs[0]
        if is_a(node, "Map"):
            is_tuned = options.autotune.enabled is not False
            return (
                is_tuned
                and is_on(rewrites.map_parallelization)
                and not functions.are_stateful(node)
            )
        return is_a(node, "ParallelMap")

    found, waiting = set(), [(root, False)] if is_on(rewrites.map_and_batch_fusion) else []
    while waiting:
        # `lossy` says that an ignore_errors comes somewhere after the node.
        node, lossy = waiting.pop()
        if lossy and is_a(node, "Batch") and is_parallel(node.inputs[0]):
            found.add(node.name)
        read = node.inputs[:1] if has_function(node) else node.inputs  # No captured datasets.
        waiting += [(n, lossy or is_a(node, "IgnoreErrors")) for n in read if is_dataset(n)]
    return found


def _has_no_effect(node: Node, functions: Functions) -> bool:
    """Whether TensorFlow's optimizer removes the operation, as it does skip(0)."""
    if is_a(node, "Map", "ParallelMap"):
        return functions.is_identity(node)
    return any(is_a(node, name) and argument(node, 1) == n for name, n in _WITHOUT_EFFECT.items())


def _as_fused(batch: Node) -> Node:
    """Rewrites a batch so that an error costs all of its positions, as in a fused map and batch.

    Where errors are ignored, a plain batch loses the elements that it has collected, and starts
    again with the next one. Where TensorFlow fuses a batch with the parallel map before it, the
    whole batch is lost. That rewrite does not see an ordered stream's graphs, so its effect is
    written in here.
    """
    source = batch.inputs[0]
    fused = stages.with_function(
        "MapAndBatchDataset", "f", source, types_of(source.specs), lambda *parts: parts, ()
    )
    drops = const(drops_remainder(batch), tf.bool)
    inputs = (source, batch.inputs[1], const(1), drops)
    fused = Node(fused.op, inputs, fused.attrs, name=batch.name, defines=fused.defines)
    return fused.with_attrs(preserve_cardinality=True, **signature(batch.specs))


def share_of_rank(dataset: Node, place: Placement, lockstep: bool) -> Node:
    """Every size-th element of the dataset, starting at this rank's.

    With `lockstep` all ranks must get the same number of elements. The dataset is then batched into
    *rounds* of one element for each rank, and this rank takes its row of each. A short last round
    is left out, with a warning.
    """
    rank, size = const(place.rank), const(place.size)
    if not lockstep:
        return make("ShardDataset", dataset, size, rank, **signature(dataset.specs))
    # A Transfer serializes the components that can't be stacked into a batch (`sending`), and
    # parses them again (`restored`). None is for no compression, and PLANNED says that the graph
    # stacks the elements. `rows` are the specs of an element in between, and `carriers` its types.
    transfer = Transfer(tuple(dataset.specs), None, PLANNED)

    def report(count: Node) -> Node:
        return stages.callback(_LEFT_OVER, [(count, tf.int64), (rank, tf.int64)], [tf.bool])

    def is_full(first: Node, *_: Node) -> list[Node]:
        count = stages.size_of(first, transfer.carriers[0])
        return [stages.or_else(make("Equal", count, size, T=tf.int64), report, [(count, tf.int64)])]

    def own(*columns: Node) -> list[Node]:
        return [stages.row_of(c, dtype, rank) for c, dtype in zip(columns, transfer.carriers)]

    rounds = stages.filtered(stages.batched(transfer.sending(dataset), place.size), is_full)
    return transfer.restored(stages.mapped(rounds, transfer.rows, own))


def _warn_of_leftovers(count: np.ndarray, rank: np.ndarray) -> bool:
    """Warns of a short last round, on rank 0 only. It returns False, so the filter drops it."""
    if rank == 0:
        log.warning("%d element(s) left over, so that all ranks take the same number.", count)
    return False


register_callback(_LEFT_OVER, _warn_of_leftovers)
