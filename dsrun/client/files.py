"""Checks that every worker can read a pipeline's files, before training starts."""

from __future__ import annotations

import contextlib
import secrets

import tensorflow as tf

from dsrun.client.task import Task
from dsrun.engine import callbacks, stages
from dsrun.engine.graph import const, emit
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.errors import PipelineError


def check_readable(paths: list[bytes], dispatcher_address: str, timeout_s: float) -> None:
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
    with contextlib.closing(Dispatcher(dispatcher_address, timeout_s)) as dispatcher:
        dispatcher.register(name, graph.SerializeToString())
        client = dispatcher.start(name)
        try:
            for task_id, address in dispatcher.tasks(client).items():
                with contextlib.closing(Task(task_id, address, transfer, timeout_s)) as task:
                    (answer,) = task.next() or []
                if path := tf.io.parse_tensor(answer.item(), tf.string).numpy():
                    raise PipelineError(
                        f"The worker at {address} can't read {path.decode(errors='replace')}. "
                        "Check that the file exists, that the workers' hosts see it under this "
                        "path, and that their user may read it."
                    )
        finally:
            dispatcher.release(client)
