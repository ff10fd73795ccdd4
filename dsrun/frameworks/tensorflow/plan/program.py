"""A plan as the graphs that workers run, one for each epoch."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Node,
    const,
    emit,
    make,
    signature,
    walk,
    with_values,
)
from dsrun.frameworks.tensorflow.graph.stock_transfer import StockTransfer
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import constants, function_state, paths, seeds
from dsrun.frameworks.tensorflow.plan.functions import named_in
from dsrun.frameworks.tensorflow.plan.operations import is_a
from dsrun.frameworks.tensorflow.plan.plan import Plan
from dsrun.frameworks.tensorflow.private import DatasetOptions
from dsrun.frameworks.tensorflow.runner import callbacks
from dsrun.net.arrays import TIMED

# Finished elements that a worker holds. More would only leave work stranded at an epoch's end.
_READY_ELEMENTS = 4


class Program:
    """Makes each epoch's graph from a plan, with that epoch's name and seeds."""

    def __init__(self, plan: Plan, transfer: Transfer | StockTransfer) -> None:
        work = plan.work
        while is_a(work, "Prefetch"):
            work = work.inputs[0]
        work = transfer.sending(work)
        if isinstance(transfer, StockTransfer):  # Its graph has to stand on its own.
            work = stages.prefetched(work, _READY_ELEMENTS)
            self.constants: dict[str, constants.Constant] = {}
        else:
            work, self.constants = constants.extract(_for_a_session(work, transfer))
        for options in plan.options:
            work = options.on(work, work.specs)
        self._graph = emit(work, plan.library)
        paths.anchor(self._graph, plan.setting.folder)
        function_state.unseed_random_ops(self._graph)
        in_heads = walk(*plan.heads)
        if plan.one_worker or any("Parallel" in n.op or any(named_in(n.attrs)) for n in in_heads):
            function_state.fix_order(self._graph)
        elif plan.tracing.width:  # A record's place in what its input turns into must repeat.
            function_state.fix_inner_order(self._graph)

    def for_epoch(self, key: str, number: int, run_seeds: Sequence[Sequence[int]]) -> bytes:
        values = {name: const(n) for name, n in seeds.constants_for(number, run_seeds).items()}
        return with_values(self._graph, {**values, callbacks.TASK_NODE: const(key, tf.string)})


def _for_a_session(work: Node, transfer: Transfer) -> Node:
    # A session has no thread pool for parallel stages. Zero asks for one thread for each core.
    options = DatasetOptions(threading_options={"private_threadpool_size": 0})
    if transfer.packing == TIMED:  # Handing each small element to another thread would cost most.
        options.optimization_options.inject_prefetch = False
    else:
        work = stages.prefetched(work, _READY_ELEMENTS)
    serialized = AttrValue(s=options.SerializeToString())
    return make("OptionsDataset", work, serialized_options=serialized, **signature(work.specs))
