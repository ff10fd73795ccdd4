"""Checks that every worker can read a pipeline's files, before training starts."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Any

from dsrun.client.session import Presence
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.frameworks.tensorflow.runner.tasks import FILES
from dsrun.net import channel as channels
from dsrun.net import routes

_TICK_S = 0.1


def check_readable(paths: list[bytes], presence: Presence) -> None:
    """A worker that does not answer is passed over. Reading the epoch deals with it."""
    workers = {worker["life"]: worker for worker in presence.workers()} if paths else {}
    answers: queue.SimpleQueue[tuple[dict[str, Any], str | None]] = queue.SimpleQueue()

    def ask(worker: dict[str, Any]) -> None:
        unreadable = None
        with contextlib.suppress(OSError, ServiceUnavailableError):
            channel = channels.connect(worker, presence.config, FILES)
            channel.send({"paths": [path.hex() for path in paths]})
            unreadable = channel.receive()["unreadable"]
        answers.put((worker, unreadable))

    for worker in workers.values():
        threading.Thread(target=ask, args=(worker,), name="dsrun-files", daemon=True).start()
    while workers.keys() & {worker["life"] for worker in presence.workers()}:
        try:
            worker, unreadable = answers.get(timeout=_TICK_S)
        except queue.Empty:
            presence.check()
            continue
        del workers[worker["life"]]
        if unreadable is not None:
            raise PipelineError(
                f"{bytes.fromhex(unreadable).decode(errors='replace')} can't be read by "
                f"{routes.label(worker)}. Check that the file exists, that the workers' hosts see "
                "it under this path, and that their user may read it."
            )
