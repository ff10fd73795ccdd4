"""A plan as the graphs that are registered with the dispatcher, one for each epoch."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from dsrun.engine import stages
from dsrun.engine.graph import GraphDef, const, emit, walk
from dsrun.engine.transfer import Transfer
from dsrun.plan import constants, gate, paths, seeds, state
from dsrun.plan.functions import named_in
from dsrun.plan.operations import is_a
from dsrun.plan.planner import Plan

# Finished elements that a worker holds. More would only leave work stranded at an epoch's end.
_READY_ELEMENTS = 4


class Program:
    def __init__(self, plan: Plan, transfer: Transfer, *, keep_constants: bool = False) -> None:
        work = plan.work
        while is_a(work, "Prefetch"):
            work = work.inputs[0]
        work = stages.prefetched(transfer.sending(work, gate.EPOCH), _READY_ELEMENTS)
        for options in plan.options:
            work = options.on(work, work.specs)
        work, self.constants = (work, {}) if keep_constants else constants.extract(work)
        self._graph = emit(work, plan.library)
        paths.anchor(self._graph)
        state.unseed_random_ops(self._graph)
        in_heads = walk(*plan.heads)
        if plan.one_worker or any("Parallel" in n.op or any(named_in(n.attrs)) for n in in_heads):
            state.fix_order(self._graph)

    def for_epoch(self, key: str, number: int, run_seeds: Sequence[Sequence[int]]) -> bytes:
        values = {gate.EPOCH_NODE: const(key, tf.string)}
        for index, fields in enumerate(run_seeds):
            pair = seeds.Seeds(*fields).at(number)
            values.update(zip(seeds.node_names(index), map(const, pair)))
        graph = GraphDef()
        graph.CopyFrom(self._graph)
        for node in graph.node:
            if node.name in values:
                node.attr["value"].CopyFrom(values[node.name].attrs["value"])
        return graph.SerializeToString()
