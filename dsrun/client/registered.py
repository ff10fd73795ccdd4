"""Datasets that one process registers, and that others read by id with TensorFlow's own reader."""

from __future__ import annotations

import logging
import secrets

import tensorflow as tf

from dsrun.client.arguments import is_compressed
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.plan import requirements
from dsrun.plan.planner import Setting, make_plan
from dsrun.plan.program import Program

log = logging.getLogger("dsrun")

_TIMEOUT_S = 60.0


def register(dataset: tf.data.Dataset, service: str, compression: str | None) -> str:
    """Returns the dataset's id. The graph needs nothing of dsrun, so any tf.data service does."""
    plan = make_plan(dataset, Setting(workers=1, divided=False))
    requirements.check_no_python(plan)
    for warning in plan.warnings:
        log.warning("%s", warning)
    transfer = Transfer.for_tensorflow(plan.sent.specs, is_compressed(compression))
    dataset_id = f"dsrun-{secrets.token_hex(12)}"
    graph = Program(plan, transfer, keep_constants=True).for_epoch(dataset_id, 0, plan.seeds)
    with Dispatcher(service.removeprefix("grpc://"), _TIMEOUT_S) as dispatcher:
        dispatcher.register(dataset_id, graph, transfer.metadata(dataset.element_spec))
    return dataset_id
