"""Ranks that share an ordered stream take its elements in turn."""

from __future__ import annotations

import logging

import numpy as np
import tensorflow as tf

from dsrun.config.placement import Placement
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.net.arrays import PLANNED

log = logging.getLogger("dsrun")

_LEFT_OVER = "dsrun_left_over"


def share(dataset: Node, place: Placement, lockstep: bool) -> Node:
    """With `lockstep`, a last round that has no element for some rank is left out."""
    rank, size = const(place.rank), const(place.size)
    if not lockstep:
        return make("ShardDataset", dataset, size, rank, **signature(dataset.specs))
    transfer = Transfer(tuple(dataset.specs), None, PLANNED)

    def report(count: Node) -> Node:
        return stages.callback(_LEFT_OVER, [(count, tf.int64), (rank, tf.int64)], [tf.bool])

    def is_full(first: Node, *_: Node) -> list[Node]:
        count = stages.size_of(first, transfer.carriers[0])
        return [stages.or_else(make("Equal", count, size, T=tf.int64), report, [(count, tf.int64)])]

    def own(*columns: Node) -> list[Node]:
        return [stages.row_of(c, dtype, rank) for c, dtype in zip(columns, transfer.carriers)]

    rounds = stages.filtered(stages.batched(transfer.sending(dataset), place.size), is_full)
    return transfer.restored(stages.mapped(rounds, transfer.rows, own))


def _report(count: np.ndarray, rank: np.ndarray) -> bool:
    if rank == 0:
        log.warning("%d element(s) left over, so that all ranks take the same number.", count)
    return False


register_callback(_LEFT_OVER, _report)
