"""Estimates how many elements a dataset has, and how costly its steps are.

The counts come from the graph's constants, and no data is read for them. They decide how much work
is handed out at a time, and let common.positions jump to a position.

The costs say which parts of a pipeline are cheap enough for every worker to repeat, for one thread,
or for the trainer. A function is *light* if it has only trivial operations, such as casts and
reshapes. An *expansion* is a step that turns each element into several, such as an interleave over
file names. A *trip* is an element's way from the trainer to a worker and back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, walk
from dsrun.frameworks.tensorflow.graph.tensors import is_plain
from dsrun.frameworks.tensorflow.graph.transfer import element_bytes, may_be_packed
from dsrun.frameworks.tensorflow.plan.common import paths
from dsrun.frameworks.tensorflow.plan.common.operations import (
    PYTHON_CALLS,
    Functions,
    Kind,
    argument,
    drops_remainder,
    is_a,
    is_from_a_library,
    kind_of,
    sources_of,
    stem,
)

# These kinds may end although their input does not, as take does, or have no input.
_MAY_STOP = (Kind.SOURCE, Kind.POSITIONAL, Kind.ZIP, Kind.ORDERED, Kind.UNKNOWN)

# Files that every worker can read in well under a second.
SMALL_FILES_BYTES = 64 << 20
# The limit of `are_small`, for one element.
_SMALL_ROW_BYTES = 1024
# The least batch size for `Costs.is_quick`.
_QUICK_ROWS = 16
# Operations that may block on files or on Python code, and so don't only compute.
MAY_WAIT = {"ReadFile", "MatchingFiles", "WriteFile", *PYTHON_CALLS}

# On an element that is in the trainer, these cost less than its trip to a worker and back.
CHEAPER_THAN_A_TRIP = frozenset({
    "RealDiv", "Neg", "Maximum", "Minimum", "ClipByValue", "Floor", "Round", "Select", "SelectV2",
    "ReverseV2", "Slice", "Pad", "ConcatV2", "Transpose", "GatherV2", "OneHot", "Range", "Fill",
    "ZerosLike", "Rank", "RandomUniform", "RandomUniformInt", "ReadVariableOp", "ResourceGather",
    "LookupTableFindV2",
})  # fmt: skip

_RECORD_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")


def count(node: Node, *, one_pass: bool = False) -> float | None:
    """The number of elements: math.inf if endless, and None if it is not known.

    With `one_pass`, each repeat counts as if it read its input once.
    """
    kind = kind_of(node.op)
    if kind is Kind.SOURCE:
        return _source_count(node)
    sources = sources_of(node) if kind in (Kind.ZIP, Kind.CONCATENATE) else node.inputs[:1]
    known = [n for other in sources if (n := count(other, one_pass=one_pass)) is not None]
    if not known or len(known) < len(sources):
        return None
    if kind is Kind.ZIP:
        return min(known)
    if kind is Kind.CONCATENATE:
        return sum(known)
    if kind in (Kind.MAP, Kind.SHUFFLE, Kind.CACHE, Kind.HINT) or is_a(node, "Scan"):
        return known[0]
    if kind not in (Kind.POSITIONAL, Kind.REPEAT, Kind.BATCH):
        return None
    return known[0] if one_pass and kind is Kind.REPEAT else _count_after(node, known[0])


def _count_after(node: Node, n: float) -> float:
    """How many elements a repeat, take, skip, shard or batch makes of `n`."""
    # A negative argument means "all" to take and skip, and "for ever" to repeat.
    size = math.inf if argument(node, 1) < 0 else argument(node, 1)
    if is_a(node, "Repeat"):
        return n * size if n and size else 0  # Infinity times 0 is not a number.
    if is_a(node, "Take"):
        return min(n, size)
    if is_a(node, "Skip"):
        return n - size if n > size else 0
    if n == math.inf:
        return n
    if is_a(node, "Shard"):
        return len(range(argument(node, 2), int(n), argument(node, 1)))
    return n // size if drops_remainder(node) else -(-n // size)


def _source_count(node: Node) -> float | None:
    """The number of elements of a source in memory, or None for any other source."""
    if is_a(node, "Range"):
        start, stop, step = (argument(node, index) for index in range(3))
        return max(0, -((start - stop) // step))
    if is_a(node, "TensorSlice"):
        column = node.inputs[0]
        if column.op == "Pack":  # Its rows are datasets.
            return len(column.inputs)
        return column.attrs["value"].tensor.tensor_shape.dim[0].size
    if is_a(node, "List"):
        return len(node.inputs) // len(node.specs)  # An input for each component of each element.
    if is_a(node, "Tensor"):
        return 1
    return math.inf if is_a(node, "Random") else None


def may_not_end(node: Node) -> bool:
    """Whether the dataset, or any before it, is one that can go on for ever."""
    return any(
        is_a(other, "Random", "ShuffleAndRepeat")
        or (is_a(other, "Repeat") and argument(other, 1) < 0)
        for other in walk(node)
    )


def never_ends(node: Node) -> bool:
    """Whether the dataset is endless, since nothing stops an endless repeat or source before it.

    That holds for `repeat().filter(f)`, but not for `repeat().take(5)`.
    """
    kind = kind_of(node.op)
    if kind is Kind.REPEAT and argument(node, 1) < 0:
        return True
    stops = kind is Kind.CHOOSE and node.attrs["stop_on_empty_dataset"].b
    if kind in _MAY_STOP or stops:
        return count(node) == math.inf
    if kind is Kind.CHOOSE:  # The first input is the selector, and the others are mixed.
        return never_ends(node.inputs[0]) and any(map(never_ends, node.inputs[1:]))
    return any(map(never_ends, node.inputs if kind is Kind.CONCATENATE else node.inputs[:1]))


def is_guessed(node: Node, cardinality: int) -> bool:
    """Whether TensorFlow may wrongly take `node` for endless.

    `cardinality` is the length that TensorFlow gives for the whole pipeline, which is then only a
    guess.
    """
    # TensorFlow takes any mix that has an endless input for endless. But a mix ends when its
    # selector does, and with stop_on_empty_dataset when any input does.
    if is_a(node, "DirectedInterleave"):
        endless = [may_not_end(stream) for stream in node.inputs[1:]]
        stops = node.attrs["stop_on_empty_dataset"].b and not all(endless)
        return any(endless) and (stops or count(node.inputs[0]) != math.inf)
    # It also takes repeat() for endless where the input may be empty. That matters only if it has
    # derived a finite length from that, as for `filter(f).repeat().take(5)`.
    for_ever = is_a(node, "Repeat") and argument(node, 1) < 0
    return for_ever and cardinality >= 0 and count(node) is None


def are_small(specs: Specs) -> bool:
    """Whether such elements are numbers of a fixed shape, so small that handling them is cheap.

    Every worker can then afford to batch all of them, and not only its own share.
    """
    is_fixed = all(spec.shape.is_fully_defined() and is_plain(spec.dtype) for spec in specs)
    return is_fixed and element_bytes(specs) <= _SMALL_ROW_BYTES


class Costs:
    """Judges whether each of a number of workers can afford to compute all of a dataset."""

    def __init__(self, functions: Functions, workers: int, *, by_record: bool) -> None:
        """`by_record` lets every worker read all of a few files even if those are large.

        Each then keeps its share of the records, so that the files are mixed as they are locally.
        """
        self._by_record = by_record
        self._functions = functions
        self._workers = workers
        self._known: dict[tuple[Node, bool], bool] = {}

    def is_cheap(self, node: Node, *, to_shuffle: bool = False) -> bool:
        """Whether every worker can compute the whole dataset, alike and at little cost.

        `to_shuffle` says that the dataset feeds a shuffle. More files are then allowed, since only
        a shuffle of the whole dataset mixes all the data. A cache counts as cheap whatever comes
        before it: the only ones left in a divided pipeline are read from a complete file.
        """
        if (node, to_shuffle) not in self._known:
            to_shuffle_below = to_shuffle or kind_of(node.op) is Kind.SHUFFLE
            self._known[node, to_shuffle] = kind_of(node.op) is Kind.CACHE or (
                all(self.is_cheap(s, to_shuffle=to_shuffle_below) for s in sources_of(node))
                and self._functions.are_light(node)
                and not self._functions.unrepeatable_op(node)
                and (kind_of(node.op) is not Kind.EXPAND or self._has_few_inputs(node, to_shuffle))
            )
        return self._known[node, to_shuffle]

    def is_quick(self, batch: Node, maps: Sequence[Node]) -> bool:
        """Whether a batch and the maps before it are fastest as one call, in one thread.

        That is so for batches of many small rows, whose maps only compute. Run as separate steps,
        each row would need an id of its own for recovery, and would wake a thread for each map.
        """
        ops = {op for step in maps for op in self._functions.ops(step)}
        return (
            is_a(batch, "Batch", "PaddedBatch")
            and argument(batch, 1) >= _QUICK_ROWS
            and may_be_packed(batch.inputs[0].specs)
            and ops.isdisjoint(MAY_WAIT)
            and not any(stem(op) or is_from_a_library(op) for op in ops)
        )

    def _has_few_inputs(self, expansion: Node, to_shuffle: bool) -> bool:
        """Whether workers should divide an expansion's output (records) and not its input (files).

        Every worker then reads all inputs, so there may be at most 4 for each worker, or 64 before
        a shuffle. Within that limit, files must also be small in total, unless `by_record` is set
        or there are so few that dividing them would leave half of the workers idle.
        """
        inputs = count(expansion.inputs[0], one_pass=True)
        if inputs is None or inputs > (64 if to_shuffle else 4) * self._workers:
            return False
        if 2 * inputs <= self._workers or not paths.reads_files(expansion, self._functions):
            return True
        return self._by_record or paths.are_smaller(expansion, SMALL_FILES_BYTES)


def only_reads_files(node: Node, functions: Functions) -> bool:
    """Whether the node only reads uncompressed records from files on the trainer's host.

    That costs the trainer less than receiving the records from a worker would.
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
