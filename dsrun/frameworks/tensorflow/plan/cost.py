"""Which parts of a pipeline are cheap enough for every worker to repeat, or for one thread."""

from __future__ import annotations

from collections.abc import Sequence

from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs
from dsrun.frameworks.tensorflow.graph.tensors import is_plain
from dsrun.frameworks.tensorflow.graph.transfer import element_bytes, may_be_packed
from dsrun.frameworks.tensorflow.plan import paths
from dsrun.frameworks.tensorflow.plan.counts import count
from dsrun.frameworks.tensorflow.plan.functions import PYTHON_CALLS, Functions, is_from_a_library
from dsrun.frameworks.tensorflow.plan.operations import (
    Kind,
    argument,
    is_a,
    kind_of,
    sources_of,
    stem,
)

# Files that every worker can read in well under a second.
SMALL_FILES_BYTES = 64 << 20
_SMALL_ROW_BYTES = 1024
_QUICK_ROWS = 16
MAY_WAIT = {"ReadFile", "MatchingFiles", "WriteFile", *PYTHON_CALLS}


def are_small(specs: Specs) -> bool:
    """Whether every worker can batch all such rows."""
    is_fixed = all(spec.shape.is_fully_defined() and is_plain(spec.dtype) for spec in specs)
    return is_fixed and element_bytes(specs) <= _SMALL_ROW_BYTES


class Costs:
    """Judges, for a number of workers, whether each of them may run a node."""

    def __init__(self, functions: Functions, workers: int, *, by_record: bool) -> None:
        """`by_record` has all workers read a few files even if those are large, to mix them."""
        self._by_record = by_record
        self._functions = functions
        self._workers = workers
        self._known: dict[tuple[Node, bool], bool] = {}

    def is_cheap(self, node: Node, *, to_shuffle: bool = False) -> bool:
        """`to_shuffle` allows more, since only a shuffle before the gate mixes all the data."""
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
        """For small rows that only compute, one call for a whole batch is the cheapest way.

        Otherwise each row costs a label, and wakes a thread for each map.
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
        """Whether to divide what comes out (records) rather than what goes in (files)."""
        inputs = count(expansion.inputs[0], one_pass=True)
        if inputs is None or inputs > (64 if to_shuffle else 4) * self._workers:
            return False
        if 2 * inputs <= self._workers or not paths.READERS.keys() & self._functions.ops(expansion):
            return True
        return self._by_record or paths.are_smaller(expansion, SMALL_FILES_BYTES)
