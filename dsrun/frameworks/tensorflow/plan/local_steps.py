"""Which steps of an ordered stream stay in the trainer: those that must, and those that gain."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping

import tensorflow as tf

from dsrun.config import placement
from dsrun.frameworks.tensorflow.graph import eager, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, emit, rewrite, walk
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan import (
    caches,
    counts,
    function_state,
    keyed,
    paths,
    python,
    repeatability,
    resources,
)
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import Kind, argument, is_a, is_dataset, kind_of
from dsrun.process import limits

# On an element that is in the trainer, these cost less than its trip to a worker and back.
_CHEAPER_THAN_A_TRIP = frozenset({
    "RealDiv", "Neg", "Maximum", "Minimum", "ClipByValue", "Floor", "Round", "Select", "SelectV2",
    "ReverseV2", "Slice", "Pad", "ConcatV2", "Transpose", "GatherV2", "OneHot", "Range", "Fill",
    "ZerosLike", "Rank", "RandomUniform", "RandomUniformInt", "ReadVariableOp", "ResourceGather",
    "LookupTableFindV2",
})  # fmt: skip
_SMALL_CACHE_BYTES = 2 << 30
_TENSOR_BYTES = 200  # What TensorFlow's cache holds for each tensor, besides its values.
_SAMPLED = 64
_RECORD_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")


def with_state(
    root: Node, functions: Functions, stateful: Mapping[bytes, str], originals: Collection[str]
) -> dict[str, str]:
    """Why, by each step's name. `stateful` says that for Python functions, by their tokens."""
    found = {}
    for node in filter(is_dataset, walk(root)):
        reasons = [
            stateful[token] for token in python.tokens_of(node, functions) if token in stateful
        ]
        given = {copy.name for copy in resources.mutable_inputs(node)}
        if function_state.writes(node, functions) and given.issubset(originals):
            reasons.append("it changes a variable or a table")
        if reasons:
            found[node.name] = reasons[0]
    return found


def caches_among(root: Node, functions: Functions) -> dict[str, str]:
    """A file must be written, and workers lose their caches whenever a variable changes."""
    found, reads_variables = {}, has_variables(root, functions)
    for cache in (node for node in walk(root) if is_a(node, "Cache")):
        # There, a lost service would pass for the end of the data, which the cache would keep.
        readers = caches.readers_of(root, cache)
        if not any(is_a(node, "IgnoreErrors") for node in readers):
            if caches.file_of(cache):
                found[cache.name] = "it has a file"
            elif reads_variables:
                found[cache.name] = "it must outlast changes to the pipeline's variables"
            elif not any(
                functions.costly_ops(node) - _CHEAPER_THAN_A_TRIP for node in readers
            ) and _fits_here(cache, functions):
                found[cache.name] = "it fits, and would travel here in each pass"
    return found


def _fits_here(cache: Node, functions: Functions) -> bool:
    """Whether the cache's size can be estimated, and this host has that much for each rank."""

    def with_a_count(node: Node) -> Node:
        if is_a(node, "AssertCardinality") and argument(node, 1) >= 0:
            return stages.counting(argument(node, 1))
        if is_a(node, "Filter", "IgnoreErrors"):
            return node.inputs[0]
        records = _count_of_records(node, functions) if only_reads_files(node, functions) else None
        return node if records is None else stages.counting(records)

    count = counts.count(rewrite(cache, with_a_count)) if are_stackable(cache.specs) else None
    each_bytes = element_bytes(cache.specs) + _TENSOR_BYTES * len(cache.specs)
    return count is not None and count * each_bytes <= _room_for_a_cache()


def _room_for_a_cache() -> float:
    place = placement.from_environment()
    return max(_SMALL_CACHE_BYTES, limits.spare_bytes() / 2 / (place.size if place else 1))


def _count_of_records(reader: Node, functions: Functions) -> int | None:
    """An estimate, from the size of the reader's files and of some files' first records."""
    source = reader.inputs[0]
    count = counts.count(source)
    is_each_read_once = count is not None and count == counts.count(source, one_pass=True)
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


def only_reads_files(node: Node, functions: Functions) -> bool:
    """Whether it reads plain records from files that the trainer has.

    That costs the trainer less than receiving them from a worker would.
    """
    readers = paths.READERS.keys() & functions.ops(node)
    if kind_of(node.op) is not Kind.EXPAND or not readers or not functions.are_light(node):
        return False
    bodies = [function.SerializeToString() for function in functions.reached(node)]
    return (
        all(op.startswith(_RECORD_READERS) for op in readers)
        and not any(b"GZIP" in body or b"ZLIB" in body for body in bodies)
        and not (functions.unrepeatable_op(node) or functions.unknown_op(node))
        and paths.are_here(node, functions)
    )


def has_variables(root: Node, functions: Functions) -> bool:
    """Other than the seeds of random generators."""
    return any(function_state.variables_of(node, functions) for node in walk(root))


class Places:
    """Answers for the nodes of `root`. `local` names those that must stay in the trainer."""

    def __init__(
        self,
        root: Node,
        functions: Functions,
        local: Collection[str],
        originals: Collection[str],
        *,
        may_draw: bool,
    ) -> None:
        """It `may_draw` random numbers there if no other process has to get the same."""
        self._root, self._functions, self._local = root, functions, local
        self._originals, self._may_draw = originals, may_draw

    def must_stay(self, node: Node) -> bool:
        return node.name in self._local

    def is_cheap(self, node: Node) -> bool:
        functions = self._functions
        if kind_of(node.op) is Kind.EXPAND or is_a(node, "ParseExample"):
            return False
        is_known = all(copy.name in self._originals for copy in resources.mutable_inputs(node))
        if not is_known or functions.costly_ops(node) - _CHEAPER_THAN_A_TRIP:
            return False
        if paths.READERS.keys() & functions.ops(node):
            return False
        if not functions.unrepeatable_op(node):
            return True
        # Draws here have no keys, so neither a seed nor a resumed epoch may depend on them.
        seeds = keyed.seeds_in(functions.reached(node))
        decides = repeatability.of_steps([node, *caches.readers_of(self._root, node)], functions)
        return self._may_draw and bool(seeds) and not (decides or any(map(any, seeds)))
