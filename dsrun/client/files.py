"""Checks that every worker can read a pipeline's files, before training starts."""

from __future__ import annotations

import concurrent.futures
import contextlib
import secrets
from typing import Any

import tensorflow as tf

from dsrun.client.task import Task
from dsrun.engine import callbacks, stages
from dsrun.engine.graph import const, emit
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.errors import PipelineError


def check_readable(
    paths: list[bytes], dispatcher: Dispatcher, workers: list[dict[str, Any]], timeout_s: float
) -> None:
    if not paths:
        return
    transfer = Transfer((stages.TEXT,))
    answers = stages.mapped(
        stages.counting(1),
        transfer.specs,
        lambda _, names: [stages.callback(callbacks.UNREADABLE, [(names, tf.string)], [tf.string])],
        [(const(paths, tf.string), tf.string)],
    )
    graph = emit(transfer.sending(answers, const(b"", tf.string)), {})
    name = f"dsrun-paths-{secrets.token_hex(12)}"
    dispatcher.register(name, graph.SerializeToString())
    client = dispatcher.start(name)
    tasks, _ = dispatcher.tasks(client)

    def check(worker: dict[str, Any]) -> None:
        with contextlib.closing(
            Task(tasks[worker["address"]], worker, transfer, timeout_s)
        ) as task:
            (answer,) = task.next() or []
        if path := tf.io.parse_tensor(answer.item(), tf.string).numpy():
            raise PipelineError(
                f"{path.decode(errors='replace')} can't be read by {task.label}. Check that the "
                "file exists, that the workers' hosts see it under this path, and that their user "
                "may read it."
            )

    try:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            list(pool.map(check, workers))
    finally:
        dispatcher.release(client)
