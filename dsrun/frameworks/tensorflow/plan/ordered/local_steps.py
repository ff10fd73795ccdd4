"""Which steps of an ordered stream stay in the trainer: those that must, and cheap ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from dsrun.frameworks.tensorflow.graph.nodes import Node, walk
from dsrun.frameworks.tensorflow.plan.common import (
    caches,
    determinism,
    function_state,
    paths,
    python_functions,
    stateless_random,
)
from dsrun.frameworks.tensorflow.plan.common.estimates import CHEAPER_THAN_A_TRIP
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Functions,
    Kind,
    is_a,
    is_dataset,
    kind_of,
)


def with_state(
    root: Node, functions: Functions, stateful: Mapping[bytes, str], originals: Collection[str]
) -> dict[str, str]:
    """Why, by each step's name. `stateful` says that for Python functions, by their tokens."""
    found = {}
    for node in filter(is_dataset, walk(root)):
        reasons = [
            stateful[token]
            for token in python_functions.tokens_of(node, functions)
            if token in stateful
        ]
        given = {copy.name for copy in function_state.mutable_inputs(node)}
        if function_state.writes(node, functions) and given.issubset(originals):
            reasons.append("it changes a variable or a table")
        if reasons:
            found[node.name] = reasons[0]
    return found


class StepPlacement:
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
        is_known = all(copy.name in self._originals for copy in function_state.mutable_inputs(node))
        if not is_known or functions.costly_ops(node) - CHEAPER_THAN_A_TRIP:
            return False
        if paths.READERS.keys() & functions.ops(node):
            return False
        if not functions.unrepeatable_op(node):
            return True
        # Draws here have no keys, so neither a seed nor a resumed epoch may depend on them.
        seeds = stateless_random.seeds_in(functions.reached(node))
        decides = determinism.why_steps_may_differ(
            [node, *caches.readers_of(self._root, node)], functions
        )
        return self._may_draw and bool(seeds) and not (decides or any(map(any, seeds)))
