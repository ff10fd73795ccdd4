"""Which parts of a pipeline are cheap enough for every worker to repeat."""

from __future__ import annotations

from dsrun.frameworks.tensorflow.graph.nodes import Node
from dsrun.frameworks.tensorflow.plan import paths
from dsrun.frameworks.tensorflow.plan.counts import count
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import Kind, kind_of, sources_of

# Files that every worker can read in well under a second.
SMALL_FILES_BYTES = 64 << 20


class Costs:
    """Judges, for a number of workers, whether each of them may run a node."""

    def __init__(self, functions: Functions, workers: int) -> None:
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

    def _has_few_inputs(self, expansion: Node, to_shuffle: bool) -> bool:
        """Whether to divide what comes out (records) rather than what goes in (files)."""
        inputs = count(expansion.inputs[0], one_pass=True)
        if inputs is None or inputs > (64 if to_shuffle else 4) * self._workers:
            return False
        if 2 * inputs <= self._workers or not paths.READERS.keys() & self._functions.ops(expansion):
            return True
        return paths.are_smaller(expansion, SMALL_FILES_BYTES)
