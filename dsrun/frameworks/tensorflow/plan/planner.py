"""From a dataset to what the workers run and what the trainer runs."""

from __future__ import annotations

import functools

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.nodes import Node, rewrite, walk
from dsrun.frameworks.tensorflow.plan import (
    caches,
    division,
    function_state,
    intake,
    libraries,
    order,
    ordering,
    paths,
    python,
    requirements,
    seeds,
)
from dsrun.frameworks.tensorflow.plan.fingerprint import fingerprint, shard_indices
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import argument, is_a, kind_of, public_name
from dsrun.frameworks.tensorflow.plan.order import Order
from dsrun.frameworks.tensorflow.plan.plan import Plan, Reader, Setting, room_to_recurse

_NOT_KEPT = (
    "Workers can't keep this pipeline's cache, so each pass does the work before it again. They "
    "can where only map, filter, shuffle, repeat, batch and prefetch follow it, and the stream is "
    "exact. Apply the other operations before the cache, or to what the service returns."
)
_NO_CACHES = "Workers keep no cache() for this reader, so each pass does the work before it again."


def make_plan(dataset: tf.data.Dataset, setting: Setting) -> Plan:
    root, library = intake.read(dataset)
    functions = Functions(library)
    callables = python.callables(root, functions)
    mark = fingerprint(root, library, callables)
    plan = Plan(setting, root, library, root, root, mark, shard_indices(root), callables=callables)
    cache = caches.first_random(root, functions) if setting.divided else None
    if cache:
        plan.sent = cache.inputs[0]

    work, reads_variables = function_state.reseed_generators(plan.sent, functions)
    if reads_variables:
        plan.warnings.append(
            "This pipeline reads a tf.Variable. The workers get the value that it has now, and "
            "won't see later changes. Send the dataset again after changing it."
        )
    resolved = caches.resolve(_without_hints(work, plan), functions, setting.divided)
    plan.removed |= resolved.removed
    if caches.repeating_errors(plan.sent, plan.removed):
        plan.warnings.append(
            "Workers don't keep this pipeline's cache, so an error before it costs the elements "
            "around it in every pass, and locally only in the first. Put ignore_errors before the "
            "cache."
        )
    plan.work, plan.seeds = seeds.make_settable(resolved.root, resolved.frozen, setting.divided)
    if setting.traces:
        plan.caches = caches.placed(resolved, functions, mark)
    plan.paths = paths.sample(plan.work, functions)
    plan.modules = libraries.modules_of(plan.work, library)
    plan.runs_python = bool(python.callables(plan.work, functions))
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


def _place_work(
    plan: Plan, dataset: tf.data.Dataset, functions: Functions, frozen: set[str], tail: list[Node]
) -> None:
    setting, reader, cardinality = plan.setting, plan.setting.reader, int(dataset.cardinality())
    is_endless = requirements.is_endless(plan, cardinality)
    is_endless |= plan.has_tail and cardinality == tf.data.INFINITE_CARDINALITY
    natural = order.by_default(plan.original, frozen, functions, is_endless=is_endless)
    # Where ranks share a stream whose order changes anyway, no rank can tell its neighbours.
    is_loose = setting.shared and not natural.is_kept
    divide = functools.partial(division.divide, plan, functions, tail, is_loose=is_loose)
    plan.order = _order(plan, dataset, functions, reader, natural) if reader else plan.order
    if reader and plan.order.is_kept:
        skeleton = ordering.cut(plan, dataset, functions, reader)
        ordering.apply(plan, skeleton, functions, reader, repeats=True)
        return
    divided = deciding = divide(setting.workers)
    if reader and setting.shared and reader.workers != setting.workers:
        deciding = divide(reader.workers)  # All ranks must decide alike.
    obstacle, why = deciding.obstacle, divided.untraceable
    if reader and not (obstacle or reader.place) and reader.wish is None:
        obstacle = f"only so is it exact: {why}" if why and why.is_structural else ""
    if reader and obstacle:
        skeleton = ordering.cut(plan, dataset, functions, reader)
        if ordering.is_worth_it(skeleton, functions, reader):
            plan.order = Order(True, obstacle)
            ordering.apply(plan, skeleton, functions, reader, repeats=False)
            return
    divided.apply(plan, functions)


def _order(
    plan: Plan, dataset: tf.data.Dataset, functions: Functions, reader: Reader, natural: Order
) -> Order:
    if reader.wish is not None:
        return Order(reader.wish, f"the call says ordered={reader.wish}")
    if demanded := order.demanded(dataset):
        return demanded
    if reader.binds_partners or (reader.has_partners and order.is_seeded(plan.original, functions)):
        return Order(True, "other processes may give the same rank")
    return Order(False, "several ranks share it") if natural.is_kept and reader.place else natural


def _check_tail(cache: Node, tail: list[Node], is_shared: bool) -> None:
    obstacles = [
        public_name(node.op) for node in tail if kind_of(node.op) not in division.KEEP_COUNTS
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
