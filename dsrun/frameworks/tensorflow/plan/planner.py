"""Turns a dataset into a plan of what the workers run and what the trainer runs.

`make_plan` decides whether the stream keeps its order, and calls the planner for that kind.
"""

from __future__ import annotations

import dataclasses
import functools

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
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    argument,
    is_a,
    kind_of,
    public_name,
)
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
    known: set[str] = set()
    while True:
        try:
            return _make_plan(dataset, setting)
        except (
            python_functions.UnsendableError
        ) as error:  # The next plan has that step in the trainer.
            if str(error) in known:
                raise
            known.add(str(error))


def trainer_graph(plan: Plan, delivered: Node) -> Node:
    """The steps that the trainer runs on what the workers deliver, and then this rank's share."""
    whole, reader = plan.with_tail(delivered), plan.setting.reader
    if plan.skeleton and reader and reader.place:
        return ordered_plan.share_of_rank(whole, reader.place, reader.lockstep)
    return whole


def _make_plan(dataset: tf.data.Dataset, setting: Setting) -> Plan:
    root, library = serialization.read_graph(dataset)
    functions = Functions(library)
    callables = python_functions.callables(root, functions)
    mark = fingerprint(root, library, callables)
    plan = Plan(setting, root, library, root, root, mark, shard_indices(root), callables=callables)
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
    if setting.traces:
        plan.caches = caches.kept_by_workers(resolved, functions, mark)
    plan.paths = paths.sample(plan.work, functions)
    plan.modules = operations.op_modules(plan.work, library)
    plan.runs_python = bool(python_functions.callables(plan.work, functions))
    frozen = resolved.frozen | {node.name for node in (walk(cache) if cache else [])}
    tail = caches.readers_of(root, cache) if cache else []
    with room_to_recurse(len(walk(root))):
        _place_work(plan, dataset, functions, frozen, tail)
    wanted = {cache.node for cache in plan.caches.values()} or set(resolved.wanted.values())
    if setting.divided and wanted - plan.kept:
        plan.warnings.append(_NOT_KEPT if setting.traces else _NO_CACHES)
    if cache:
        _check_tail(cache, tail, setting.shared and not plan.skeleton)
    return plan


def _find_local_steps(plan: Plan, dataset: tf.data.Dataset, functions: Functions) -> None:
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


def _shares_a_generator(plan: Plan, functions: Functions) -> bool:
    """In an ordered stream each rank would run it, and nothing says that they would agree."""
    reader = plan.setting.reader
    return bool(reader and reader.place) and any(map(functions.is_generator, walk(plan.sent)))


def _place_work(
    plan: Plan, dataset: tf.data.Dataset, functions: Functions, frozen: set[str], tail: list[Node]
) -> None:
    setting, reader, cardinality = plan.setting, plan.setting.reader, int(dataset.cardinality())
    never_ends = is_endless(plan, cardinality)
    never_ends |= plan.has_tail and cardinality == tf.data.INFINITE_CARDINALITY
    leave = determinism.why_order_is_free(dataset, plan.original, functions)
    # Where ranks share a stream whose order changes anyway, no rank can tell its neighbours.
    is_fixed = determinism.has_fixed_order(plan.original, frozen, functions) and not (
        never_ends or leave
    )
    is_loose = setting.shared and not is_fixed
    divide = functools.partial(unordered_plan.divide, plan, functions, tail, is_loose=is_loose)
    if reader and (asked := _asked_order(plan, dataset, functions, reader)):
        plan.order = asked
    elif reader:
        plan.order = Order(True, "that is the default")
        why = _freedom(plan, functions, reader, leave) if not never_ends else ""
        if why and (free := divide(reader.workers)).has_local_batches(plan.work):
            plan.order = Order(False, f"{why}, and its batches are the local ones")
            plan.setting = dataclasses.replace(setting, workers=reader.workers)
            return free.apply(plan, functions)
    if reader and plan.order.is_kept:
        skeleton = ordered_plan.cut(plan, dataset, functions, reader)
        ordered_plan.apply(plan, skeleton, functions, reader, repeats=True)
        return
    divided = deciding = divide(setting.workers)
    if reader and setting.shared and reader.workers != setting.workers:
        deciding = divide(reader.workers)  # All ranks must decide alike.
    obstacle = deciding.obstacle
    if reader and obstacle:
        skeleton = ordered_plan.cut(plan, dataset, functions, reader)
        if ordered_plan.is_worth_it(skeleton, functions, reader):
            plan.order = Order(True, obstacle)
            ordered_plan.apply(plan, skeleton, functions, reader, repeats=False)
            return
    divided.apply(plan, functions)


def _asked_order(
    plan: Plan, dataset: tf.data.Dataset, functions: Functions, reader: OrderCapableReader
) -> Order | None:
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


def _freedom(plan: Plan, functions: Functions, reader: OrderCapableReader, leave: str) -> str:
    """Why the order of its batches may be another. Empty if the program could tell."""
    if plan.callables or plan.local or plan.has_tail:
        return ""
    if function_state.has_variables(plan.sent, functions) or reader.lockstep:
        return ""
    is_first_come = reader.place and not determinism.has_a_seed(plan.original, functions)
    return leave or "ranks take its elements first come, first served" * bool(is_first_come)


def _check_tail(cache: Node, tail: list[Node], is_shared: bool) -> None:
    obstacles = [
        public_name(node.op) for node in tail if kind_of(node.op) not in unordered_plan.KEEP_COUNTS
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
    """Options are applied again at the very end; shard(SHARD_HINT) is what the gate does."""

    def change(node: Node) -> Node:
        if is_a(node, "Options"):
            plan.options.append(node)
        elif is_a(node, "Shard") and argument(node, 1) == tf.data.experimental.SHARD_HINT:
            plan.removed.add(node.name)
        else:
            return node
        return node.inputs[0]

    return rewrite(root, change)
