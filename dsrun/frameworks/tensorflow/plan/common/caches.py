"""Decides where each cache() of a pipeline is kept: in the trainer, on the workers, or nowhere.

- A cache whose content can't be computed a second time (`first_random`) runs in the trainer, and
  so does all that follows it.
- Some others stay in the trainer, where that is needed or faster (`kept_in_trainer`).
- The rest change no data, and are taken out of the graph (`resolve`). Where one saves work, the
  workers' processes hold its elements (runner.unordered.element_cache) or their answers to the
  trainer (runner.ordered.answer_cache).
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Collection
from typing import NamedTuple

import tensorflow as tf

from dsrun.config import placement
from dsrun.frameworks.tensorflow.graph import eager, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, emit, make, rewrite, walk
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan.common import estimates, paths, seeds
from dsrun.frameworks.tensorflow.plan.common.function_state import has_variables
from dsrun.frameworks.tensorflow.plan.common.operations import (
    STOP_EARLY,
    Functions,
    Kind,
    argument,
    is_a,
    is_dataset,
    kind_of,
    sources_of,
    stem,
)
from dsrun.process import limits

_PASS_ERRORS = (
    Kind.MAP, Kind.ELEMENTWISE, Kind.EXPAND, Kind.SHUFFLE, Kind.REPEAT, Kind.HINT, Kind.CACHE,
    Kind.CONCATENATE, Kind.IGNORE_ERRORS,
)  # fmt: skip

_FREE_TO_REPEAT = (
    "Range", "TensorSlice", "Tensor", "List", "Shuffle", "Batch", "Take", "Skip", "Shard", "Zip",
    "Repeat", "Prefetch", "AssertCardinality",
)  # fmt: skip

_SMALL_CACHE_BYTES = 2 << 30  # So much is taken to fit in any trainer.
_TENSOR_BYTES = 200  # What TensorFlow's cache holds for each tensor, besides its values.
_SAMPLED = 64  # Records that are read to estimate their size.


def file_of(cache: Node) -> bytes:
    """The cache's file name, which is empty for a cache in memory."""
    return cache.inputs[1].value.item()


def is_complete(cache: Node) -> bool:
    """Whether the cache's file is there, so that its input is never run."""
    return bool(file_of(cache)) and tf.io.gfile.exists(file_of(cache) + b".index")


def first_random(root: Node, functions: Functions) -> Node | None:
    """The first cache whose content workers could not compute a second time.

    That has three causes. A shuffle before the cache draws anew in each pass, and the cache may
    never fill. Or one pass starts such a shuffle several times. Or a function before the cache may
    give other results in a second run. A cache whose file is complete does not count.
    """
    for cache in walk(root):
        if is_a(cache, "Cache") and not is_complete(cache):
            nodes = walk(cache)
            # A cache that is not read to its end keeps nothing, and its shuffles go on changing.
            is_changing = any(map(seeds.changes_each_time, nodes))
            unsure = is_changing and may_stay_unfilled(root, cache, functions)
            if unsure or seeds.redraws(cache) or any(map(functions.may_vary, nodes)):
                return cache
    return None


def may_stay_unfilled(root: Node, cache: Node, functions: Functions) -> bool:
    """Whether an operation after the cache may stop reading before the cache is full.

    A function can, if it captures the cache or is given it.

    A function is given the cache where a source, such as from_tensor_slices over a list of
    datasets, has the cache as one of its elements.
    """
    readers = readers_of(root, cache)
    after = {cache, *readers}
    lists = {node for node in readers if kind_of(node.op) is Kind.SOURCE}
    for reader in readers:
        is_given = after.intersection(sources_of(reader)[1:]) or lists.intersection(walk(reader))
        ops = {reader.op, *(functions.ops(reader) if is_given else ())}
        if any(stem(op) in STOP_EARLY or op == "MakeIterator" for op in ops):
            return True
    return False


def repeating_errors(root: Node, removed: set[str]) -> list[Node]:
    """The removed caches whose input's errors cost other elements before they are ignored.

    Locally that happens only in the pass that fills the cache, which stores no errors.

    For example, an error that passes a batch before ignore_errors takes the batch's other elements
    with it. Without the cache, those are lost in every pass.
    """
    found = []
    for cache in (node for node in walk(root) if is_a(node, "Cache") and node.name in removed):
        readers = readers_of(root, cache)
        ignored = set(walk(*(node.inputs[0] for node in readers if is_a(node, "IgnoreErrors"))))
        costs_others = any(n in ignored and kind_of(n.op) not in _PASS_ERRORS for n in readers)
        if costs_others and not _has_no_errors(cache.inputs[0]):
            found.append(cache)
    return found


def _has_no_errors(node: Node) -> bool:
    while is_a(node, "Shuffle", "Prefetch", "Options"):
        node = node.inputs[0]
    return is_a(node, "IgnoreErrors", "Range", "TensorSlice", "Tensor")


def readers_of(root: Node, cache: Node) -> list[Node]:
    """The operations between a cache and the end of the pipeline."""
    after = [cache]
    for node in walk(root):
        if any(source in after for source in sources_of(node)):
            after.append(node)
    return after[1:]


def identity(cache: Node) -> bytes:
    """A key that all uses of one cache share: the handle of its memory, or else its file."""
    storage = cache.inputs[-1]
    return storage.attrs["value"].SerializeToString()


def detached(cache: Node) -> Node:
    """The cache with storage of its own, not that of the dataset that the user still holds."""
    return cache.with_inputs({2: make("DummyMemoryCache")}) if len(cache.inputs) > 2 else cache


class WorkerCache(NamedTuple):
    """A cache that the workers should keep: the name of its node, and that in the status."""

    node: str
    name: str


@dataclasses.dataclass
class Resolved:
    """A pipeline without its caches, and the names of the nodes that this affected."""

    root: Node
    frozen: set[str]  # Nodes whose first outcome a cache would have kept.
    removed: set[str]
    wanted: dict[str, str]  # Those of them that save work, by the name of the node before each.


def resolve(root: Node, functions: Functions, divided: bool, local: Collection[str]) -> Resolved:
    """Takes out the caches that change no data, and records which nodes that affects.

    A cache whose file is complete is still read. A cache with random content stays, in memory, even
    if it is `local`. Other `local` caches stay as they are, for the trainer to run. The rest are
    removed if the pipeline is `divided` among workers or if they have a file, and otherwise stay in
    each worker's memory.
    """
    resolved = Resolved(root, set(), set(), {})

    def change(node: Node) -> Node:
        if kind_of(node.op) is not Kind.CACHE:
            return node
        if is_complete(node):
            return detached(node)
        random = first_random(node, functions) is not None
        if not random:
            resolved.frozen |= {other.name for other in walk(node)}
            if node.name in local:
                return node
            if divided or file_of(node):
                resolved.removed.add(node.name)
                if not all(
                    is_a(n, *_FREE_TO_REPEAT) for n in filter(is_dataset, walk(node.inputs[0]))
                ):
                    resolved.wanted[node.inputs[0].name] = node.name
                return node.inputs[0]
        return detached(node).with_inputs({1: const(b"", tf.string)})

    resolved.root = rewrite(root, change)
    return resolved


def kept_by_workers(
    resolved: Resolved, functions: Functions, pipeline: str
) -> dict[str, WorkerCache]:
    """The caches that workers should keep, by the name of the node whose elements each holds.

    Each is first moved past the operations that only pick or pair by position, which do the same in
    every pass. `pipeline` is the fingerprint, of which the caches' names are made.
    """
    wanted = resolved.wanted.copy()
    for node in walk(resolved.root):
        sources = sources_of(node)
        cached = [source.name for source in sources if source.name in wanted]
        is_passed = kind_of(node.op) in (Kind.POSITIONAL, Kind.HINT) or (
            kind_of(node.op) is Kind.ZIP
            and all(source.name in cached or _is_steady(source, functions) for source in sources)
        )
        if cached and is_passed:
            wanted[node.name] = wanted[cached[0]]
            for name in set(cached):
                del wanted[name]
    return {
        before: WorkerCache(cache, f"{pipeline[:6]}/{number}")
        for number, (before, cache) in enumerate(wanted.items())
    }


def _is_steady(source: Node, functions: Functions) -> bool:
    """Whether it gives the same in every pass, from memory."""
    return all(
        is_a(node, *_FREE_TO_REPEAT, "Map", "ParallelMap")
        and functions.ops(node).isdisjoint(estimates.MAY_WAIT)
        and not (is_a(node, "Shuffle") or functions.may_vary(node))
        for node in filter(is_dataset, walk(source))
    )


def kept_in_trainer(root: Node, functions: Functions) -> dict[str, str]:
    """The names of the caches that should stay in the trainer, each with the reason.

    A cache's file must be written there, and workers lose their caches whenever a variable changes.

    A small cache with no costly work after it stays too. No cache before an ignore_errors is
    listed, even one with a file.
    """
    found, reads_variables = {}, has_variables(root, functions)
    for cache in (node for node in walk(root) if is_a(node, "Cache")):
        readers = readers_of(root, cache)
        if any(is_a(node, "IgnoreErrors") for node in readers):
            continue  # A lost service would pass for the end of the data, which would be cached.
        is_work_left = any(
            functions.costly_ops(node) - estimates.CHEAPER_THAN_A_TRIP for node in readers
        )
        if file_of(cache):
            found[cache.name] = "it has a file"
        elif reads_variables:
            found[cache.name] = "it must outlast changes to the pipeline's variables"
        elif not is_work_left and _fits_here(cache, functions):
            found[cache.name] = "it fits, and would travel here in each pass"
    return found


def _fits_here(cache: Node, functions: Functions) -> bool:
    """Whether the cache's size can be estimated, and is within `_room_for_a_cache`."""

    def with_a_count(node: Node) -> Node:
        """Replaces what hides the number of elements by something that tells it, roughly."""
        if is_a(node, "AssertCardinality") and argument(node, 1) >= 0:
            return stages.counting(argument(node, 1))
        if is_a(node, "Filter", "IgnoreErrors"):
            return node.inputs[0]
        records = (
            _count_of_records(node, functions)
            if estimates.only_reads_files(node, functions)
            else None
        )
        return node if records is None else stages.counting(records)

    count = estimates.count(rewrite(cache, with_a_count)) if are_stackable(cache.specs) else None
    each_bytes = element_bytes(cache.specs) + _TENSOR_BYTES * len(cache.specs)
    return count is not None and count * each_bytes <= _room_for_a_cache()


def _room_for_a_cache() -> float:
    """How many bytes one rank may spend on a cache.

    That is half of this host's spare memory, divided by the number of ranks in the whole job. It is
    never less than _SMALL_CACHE_BYTES, however little memory is spare.
    """
    place = placement.from_environment()
    return max(_SMALL_CACHE_BYTES, limits.spare_bytes() / 2 / (place.size if place else 1))


def _count_of_records(reader: Node, functions: Functions) -> int | None:
    """Estimates how many records a reader of files gives, from the files' size and a sample.

    The sample comes from up to four files. Each record counts one byte more, as for a line's end.
    """
    source = reader.inputs[0]
    count = estimates.count(source)
    is_each_read_once = count is not None and count == estimates.count(source, one_pass=True)
    if not (is_each_read_once and [*source.specs, *reader.specs] == [stages.TEXT] * 2):
        return None
    names = paths.sample(reader, functions)
    files = stages.sliced([const(names[:: len(names) // 4 + 1], tf.string)], [stages.TEXT])
    graph = emit(eager.as_it_is(stages.batched(reader.on(files), _SAMPLED)), functions.library)
    try:
        first = eager.ArrayIterator(eager.build(graph.SerializeToString()), [tf.string]).next()
    except tf.errors.OpError:  # The epoch raises it in its place.
        return None
    size_bytes = statistics.mean(len(record) + 1 for record in first[0]) if first else 1
    return math.ceil(paths.listed_bytes(reader) / size_bytes)
