"""Decides which steps of an ordered stream stay in the trainer, and not on the workers.

A step must stay if it changes state: a variable, a table, or the data of its Python code. A step
may stay if it costs less than sending its elements to a worker and back.
"""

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
    """The steps that must stay because they change state, each with the reason, by name.

    `stateful` has the reasons of Python functions, by their tokens. `originals` names the variables
    and tables whose handles the trainer has.

    A step that writes is listed only if all of its variables and tables are among `originals`.
    """
    found = {}
    for node in filter(is_dataset, walk(root)):
        tokens = python_functions.tokens_of(node, functions)
        reasons = [stateful[token] for token in tokens if token in stateful]
        given = {copy.name for copy in function_state.mutable_inputs(node)}
        if function_state.writes(node, functions) and given.issubset(originals):
            reasons.append("it changes a variable or a table")
        if reasons:
            found[node.name] = reasons[0]
    return found


class StepPlacement:
    """Tells which steps of the pipeline `root` must stay in the trainer, and which may."""

    def __init__(
        self,
        root: Node,
        functions: Functions,
        local: Collection[str],
        originals: Collection[str],
        *,
        may_draw: bool,
    ) -> None:
        """`local` names those that must, and `originals` is as for `with_state`.

        The trainer `may_draw` random numbers if no other process has to get the same ones.
        """
        self._root, self._functions, self._local = root, functions, local
        self._originals, self._may_draw = originals, may_draw

    def must_stay(self, node: Node) -> bool:
        return node.name in self._local

    def is_cheap(self, node: Node) -> bool:
        """Whether the trainer can run the step, for less than a trip to a worker costs.

        The step must use only cheap operations, read no files, and use only variables and tables
        that the trainer has. A random step also needs `may_draw`, must have no seed, and must not
        affect how many elements the epoch has.
        """
        functions = self._functions
        if kind_of(node.op) is Kind.EXPAND or is_a(node, "ParseExample"):
            return False
        is_known = all(copy.name in self._originals for copy in function_state.mutable_inputs(node))
        if not is_known or functions.costly_ops(node) - CHEAPER_THAN_A_TRIP:
            return False
        if paths.reads_files(node, functions):
            return False
        if not functions.unrepeatable_op(node):
            return True
        # Draws here have no keys, so neither a seed nor a resumed epoch may depend on them.
        seeds = stateless_random.seeds_in(functions.reached(node))
        decides = determinism.why_steps_may_differ(
            [node, *caches.readers_of(self._root, node)], functions
        )
        return self._may_draw and bool(seeds) and not (decides or any(map(any, seeds)))
