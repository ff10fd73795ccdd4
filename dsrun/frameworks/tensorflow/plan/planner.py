"""Turns a dataset into a plan of what the workers run and what the trainer runs.

A *stream* is the dataset as the service delivers it. `make_plan` first does what all streams need:
it settles caches, seeds and state. Then it chooses one of two kinds, and calls that kind's planner:

- An *ordered* stream gives the elements in the order of a local run. Workers apply the costly
  steps, and the trainer runs the rest, which is called the *skeleton* (ordered.ordered_plan).
- In an *unordered* stream each worker runs the whole pipeline on its own share of the data
  (unordered.unordered_plan). Where it can, it gives each element a *label* with the ids of its
  examples, which makes the stream *exact*: each example arrives once, whatever fails.

The *tail* is a cache whose content could not be computed twice, and all that follows it, as
`cache().batch(8)` is after a random map. It always runs in the trainer. The *reader* describes the
trainer's side of the stream, and is None if that can't keep an order. *Ranks* are the processes of
a distributed training run. common.plan explains the fields of the result.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import Node, rewrite, walk
from dsrun.frameworks.tensorflow.plan.common import (
    caches,
    determinism,
    function_state,
    operations,
    paths,
    python_functions,
    seeds,
    serialization,
)
from dsrun.frameworks.tensorflow.plan.common.determinism import Order
from dsrun.frameworks.tensorflow.plan.common.plan import (
    OrderCapableReader,
    Plan,
    Setting,
    is_endless,
    room_to_recurse,
)
from dsrun.frameworks.tensorflow.plan.fingerprint import fingerprint, shard_indices
from dsrun.frameworks.tensorflow.plan.ordered import local_steps, ordered_plan
from dsrun.frameworks.tensorflow.plan.unordered import unordered_plan

_NOT_KEPT = (
    "Workers can't keep this pipeline's cache, so each pass does the work before it again. They "
    "can where only map, filter, shuffle, repeat, batch and prefetch follow it, and the stream is "
    "exact. Apply the other operations before the cache, or to what the service returns."
)
_NO_CACHES = "Workers keep no cache() for this reader, so each pass does the work before it again."


def make_plan(dataset: tf.data.Dataset, setting: Setting) -> Plan:
    """Plans the dataset.

    An attempt that can't pickle some Python function records that, so the next attempt keeps that
    function's step in the trainer if it can. The same failure a second time is raised.
    """
    failures: set[str] = set()
    while True:
        try:
            return _make_plan(dataset, setting)
        except python_functions.UnsendableError as error:
            if str(error) in failures:
                raise
            failures.add(str(error))


def trainer_graph(plan: Plan, delivered: Node) -> Node:
    """The trainer's graph: the plan's tail, if it has one, on top of the `delivered` elements.

    This is for a plan with a tail. Ranks that share such an ordered stream each compute all of it,
    so the graph then ends by picking this rank's share.
    """
    whole, reader = plan.with_tail(delivered), plan.setting.reader
    if plan.skeleton and reader and reader.place:
        return ordered_plan.share_of_rank(whole, reader.place, reader.lockstep)
    return whole


def _make_plan(dataset: tf.data.Dataset, setting: Setting) -> Plan:
    """One attempt at a plan."""
    root, library = serialization.read_graph(dataset)
    functions = operations.Functions(library)
    callables = python_functions.callables(root, functions)
    digest = fingerprint(root, library, callables)
    plan = Plan(
        setting, root, library, root, root, digest, shard_indices(root), callables=callables
    )
    # A cache that workers could not fill a second time starts the tail, which the trainer runs.
    cache = caches.first_random(root, functions) if setting.divided else None
    if cache:
        plan.sent = cache.inputs[0]

    _find_local_steps(plan, dataset, functions)
    function_state.check_no_writes(plan.sent, functions, plan.local)
    work = _without_hints(function_state.reseed_generators(plan.sent, functions), plan)
    resolved = caches.resolve(work, functions, setting.divided, plan.local)
    plan.removed |= resolved.removed
    if caches.repeating_errors(plan.sent, plan.removed):
        plan.warnings.append(
            "Workers don't keep this pipeline's cache, so an error before it costs the elements "
            "around it in every pass, and locally only in the first. Put ignore_errors before the "
            "cache."
        )
    plan.work, plan.seeds = seeds.make_settable(resolved.root, resolved.frozen, setting.divided)
    plan.generators = seeds.generators(root, plan.work)
    if setting.wants_labels:
        plan.caches = caches.kept_by_workers(resolved, functions, digest)
    plan.paths = paths.sample(plan.work, functions)
    plan.modules = operations.op_modules(plan.work, library)
    plan.runs_python = bool(python_functions.callables(plan.work, functions))
    # A cache keeps the order of its first pass, so the shuffles before it count as fixed.
    frozen = resolved.frozen | {node.name for node in (walk(cache) if cache else [])}
    tail = caches.readers_of(root, cache) if cache else []
    with room_to_recurse(len(walk(root))):
        _place_work(plan, dataset, functions, frozen, tail)
    # These removed caches would have saved work. The user is warned if workers don't keep them all.
    wanted = {cache.node for cache in plan.caches.values()} or set(resolved.wanted.values())
    if setting.divided and wanted - plan.kept:
        plan.warnings.append(_NOT_KEPT if setting.wants_labels else _NO_CACHES)
    if cache:
        _check_tail(cache, tail, is_shared=setting.shared and not plan.skeleton)
    return plan


def _find_local_steps(
    plan: Plan, dataset: tf.data.Dataset, functions: operations.Functions
) -> None:
    """Notes in the plan which steps must stay in the trainer, if the stream may be ordered.

    Those are the steps that change state or can't be pickled. If no other rank shares the stream,
    some caches stay too.
    """
    reader, sent = plan.setting.reader, plan.sent
    if reader is None or reader.ordered is False:
        return
    # Ranks that share a generator get an unordered stream unless they ask for an ordered one, and
    # an unordered stream can keep no step in the trainer.
    plan.follows_state = bool(reader.ordered) or not _shares_a_generator(plan, functions)
    plan.originals = function_state.originals(dataset, plan.original)
    if plan.follows_state:
        stateful = python_functions.stateful(plan.original, functions, plan.callables)
        plan.local = local_steps.with_state(sent, functions, stateful, plan.originals)
    if not reader.place:
        plan.local |= caches.kept_in_trainer(sent, functions)


def _shares_a_generator(plan: Plan, functions: operations.Functions) -> bool:
    """Whether several ranks share a pipeline that has a from_generator.

    In an ordered stream each rank would run it, and nothing says that they would agree.
    """
    reader = plan.setting.reader
    return bool(reader and reader.place) and any(map(functions.is_generator, walk(plan.sent)))


def _place_work(
    plan: Plan,
    dataset: tf.data.Dataset,
    functions: operations.Functions,
    frozen: set[str],
    tail: list[Node],
) -> None:
    """Chooses between an ordered and an unordered stream, and completes the plan for that.

    The first rule that applies decides:

    - A reader that can't keep an order gets an unordered stream.
    - If nothing demands an order, the program has given its order up, and dividing the finite
      pipeline leaves each batch as it is locally, then the stream is unordered.
    - Unless something demands an unordered stream, it is ordered.
    - An unordered stream that can't be fully divided, such as `filter(f).take(5)` with a costly
      `f`, is ordered after all where that is worth it. Otherwise it stays unordered.

    `frozen` names the nodes whose first outcome a cache keeps. `tail` has the operations after the
    cache that starts the tail.
    """
    setting, reader, cardinality = plan.setting, plan.setting.reader, int(dataset.cardinality())
    never_ends = is_endless(plan, cardinality)
    never_ends |= plan.has_tail and cardinality == tf.data.INFINITE_CARDINALITY
    why_free = determinism.why_order_is_free(dataset, plan.original, functions)
    has_fixed_order = determinism.has_fixed_order(plan.original, frozen, functions)
    # With `batch().ignore_errors()`, an error also costs the examples that were batched with the
    # bad one. Those may be others than in a local run if ranks share the stream and it is endless
    # or has no fixed order, since no rank can then tell which examples were neighbours.
    may_lose_others = setting.shared and bool(never_ends or why_free or not has_fixed_order)

    def divide(workers: int) -> unordered_plan.Division:
        return unordered_plan.divide(
            plan, functions, tail, workers, may_lose_others=may_lose_others
        )

    if reader is None:
        return divide(setting.workers).apply(plan, functions)
    asked = _asked_order(plan, dataset, functions, reader)
    plan.order = asked or Order(True, "that is the default")
    why = "" if asked or never_ends else _why_order_may_change(plan, functions, reader, why_free)
    if why and (free := divide(reader.workers)).has_local_batches(plan.work):
        plan.order = Order(False, f"{why}, and its batches are the local ones")
        plan.setting = dataclasses.replace(setting, workers=reader.workers)
        return free.apply(plan, functions)
    if plan.order.is_kept:
        skeleton = ordered_plan.cut(plan, dataset, functions, reader)
        return ordered_plan.apply(plan, skeleton, functions, reader, repeats=True)
    divided = deciding = divide(setting.workers)
    if setting.shared and reader.workers != setting.workers:
        # Ranks may have seen different numbers of running workers, and all must decide alike. So
        # they go by the number that the service was started with.
        deciding = divide(reader.workers)
    if deciding.obstacle:
        skeleton = ordered_plan.cut(plan, dataset, functions, reader)
        if ordered_plan.is_worth_it(skeleton, functions, reader):
            plan.order = Order(True, deciding.obstacle)
            return ordered_plan.apply(plan, skeleton, functions, reader, repeats=False)
    return divided.apply(plan, functions)


def _asked_order(
    plan: Plan,
    dataset: tf.data.Dataset,
    functions: operations.Functions,
    reader: OrderCapableReader,
) -> Order | None:
    """The order that the call, the program or the launch demands. None if it is left open.

    *Partners* are processes that give the same rank, as in tensor parallelism, and must get the
    same elements. They need an ordered stream if they share it, or if seeds fix the pipeline's
    order.
    """
    if reader.ordered is not None:
        return Order(reader.ordered, f"the call says ordered={reader.ordered}")
    if demanded := determinism.demanded_order(dataset):
        return demanded
    if reader.binds_partners or (
        reader.has_partners and determinism.is_seeded(plan.original, functions)
    ):
        return Order(True, "other processes may give the same rank")
    if _shares_a_generator(plan, functions):
        return Order(False, "ranks share its generator, which must run only once")
    return None


def _why_order_may_change(
    plan: Plan, functions: operations.Functions, reader: OrderCapableReader, why_free: str
) -> str:
    """Why the batches may come in another order than locally. Empty if they may not.

    The order is kept if the pipeline has Python code, variables or steps in the trainer, or if all
    ranks must get the same number of elements. Otherwise it is free if the program has said so,
    which `why_free` then puts into words, or if ranks share a pipeline that has no seed at all.
    """
    if plan.callables or plan.local or plan.has_tail:
        return ""
    if function_state.has_variables(plan.sent, functions) or reader.lockstep:
        return ""
    if not why_free and reader.place and not determinism.has_a_seed(plan.original, functions):
        return "ranks take its elements first come, first served"
    return why_free


def _check_tail(cache: Node, tail: list[Node], *, is_shared: bool) -> None:
    """Refuses a tail that would give wrong data in the trainer.

    `tail` has the operations after `cache`. `is_shared` says that each rank's cache gets only that
    rank's share of the stream. An operation such as take would then see too few elements, and a
    cache's file would be incomplete.
    """
    obstacles = [
        operations.public_name(node.op)
        for node in tail
        if operations.kind_of(node.op) not in unordered_plan.KEEP_COUNTS
    ]
    if "ignore_errors" in obstacles:
        raise PipelineError(
            "This cache follows a random operation or Python code, so it has to run in the "
            "trainer, where ignore_errors can't skip a worker's errors. Move the cache before that "
            "operation, or ignore_errors before the cache."
        )
    if is_shared and (obstacles or caches.file_of(cache)):
        trouble = f"the {obstacles[0]} after it would see" if obstacles else "its file would hold"
        raise PipelineError(
            "This cache follows a random operation or Python code, so it has to run in the "
            f"trainer, where {trouble} only one rank's share. Move the cache before that operation."
        )


def _without_hints(root: Node, plan: Plan) -> Node:
    """Takes with_options and shard(SHARD_HINT) out of the graph, and notes them in the plan.

    The options are applied again at the very end of the workers' graph. SHARD_HINT asks a tf.data
    service to divide the data among its workers, which dsrun does anyway.
    """

    def change(node: Node) -> Node:
        if operations.is_a(node, "Options"):
            plan.options.append(node)
        elif (
            operations.is_a(node, "Shard")
            and operations.argument(node, 1) == tf.data.experimental.SHARD_HINT
        ):
            plan.removed.add(node.name)
        else:
            return node
        return node.inputs[0]

    return rewrite(root, change)
