"""Turns a dataset into a plan of what the workers run and what the trainer runs.

`make_plan` first does what all streams need: it settles caches, seeds and state. Then it decides
whether the stream is *ordered*, which means that it keeps the local order, and calls the planner
for that kind (ordered.ordered_plan or unordered.unordered_plan). common.plan explains the result.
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
    """Plans the dataset. If some Python code can't be sent, it plans again with that kept here."""
    failures: set[str] = set()
    while True:
        try:
            return _make_plan(dataset, setting)
        except python_functions.UnsendableError as error:
            if str(error) in failures:
                raise
            failures.add(str(error))


def trainer_graph(plan: Plan, delivered: Node) -> Node:
    """The steps that the trainer runs on what the workers deliver, and then this rank's share."""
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
    frozen = resolved.frozen | {node.name for node in (walk(cache) if cache else [])}
    tail = caches.readers_of(root, cache) if cache else []
    with room_to_recurse(len(walk(root))):
        _place_work(plan, dataset, functions, frozen, tail)
    wanted = {cache.node for cache in plan.caches.values()} or set(resolved.wanted.values())
    if setting.divided and wanted - plan.kept:
        plan.warnings.append(_NOT_KEPT if setting.wants_labels else _NO_CACHES)
    if cache:
        _check_tail(cache, tail, is_shared=setting.shared and not plan.skeleton)
    return plan


def _find_local_steps(
    plan: Plan, dataset: tf.data.Dataset, functions: operations.Functions
) -> None:
    """Notes in the plan which steps must stay in the trainer, if the stream may be ordered."""
    reader, sent = plan.setting.reader, plan.sent
    if reader is None or reader.ordered is False:
        return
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

    The program's own demand comes first. Without one, the order is kept unless nobody could tell.
    A pipeline that would be unordered but can't be divided that way may be ordered after all.
    `frozen` names the nodes whose first outcome a cache keeps.
    """
    setting, reader, cardinality = plan.setting, plan.setting.reader, int(dataset.cardinality())
    never_ends = is_endless(plan, cardinality)
    never_ends |= plan.has_tail and cardinality == tf.data.INFINITE_CARDINALITY
    why_free = determinism.why_order_is_free(dataset, plan.original, functions)
    has_fixed_order = determinism.has_fixed_order(plan.original, frozen, functions)
    # Where ranks share a stream whose order changes anyway, no rank can tell its neighbours.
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
        deciding = divide(reader.workers)  # All ranks must decide alike.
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
    """The order that the call, the program or the launch demands. None if it is left open."""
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
    """Why the batches may come in another order. Empty if the program could tell.

    `why_free` is how the program itself has allowed that, if it has.
    """
    if plan.callables or plan.local or plan.has_tail:
        return ""
    if function_state.has_variables(plan.sent, functions) or reader.lockstep:
        return ""
    if not why_free and reader.place and not determinism.has_a_seed(plan.original, functions):
        return "ranks take its elements first come, first served"
    return why_free


def _check_tail(cache: Node, tail: list[Node], *, is_shared: bool) -> None:
    """Refuses a `tail`, the operations after a cache in the trainer, that would give wrong data.

    It `is_shared` if each rank's cache gets only that rank's share of the stream.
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

    The options are applied again at the very end. The hint asks for what dsrun does anyway.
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
