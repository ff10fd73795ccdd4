"""Checks that every worker can read a pipeline's files, before training starts."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import queue
import time

from dsrun.client.connection import WorkerConnection
from dsrun.client.session import TrainerSession
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net import failures
from dsrun.net.messages.data import CheckedFiles, CheckFiles, OpenFileCheck
from dsrun.net.messages.status import WorkerInfo
from dsrun.process import threads

log = logging.getLogger("dsrun")

_TICK_S = 0.1


def check_readable(paths: list[bytes], session: TrainerSession) -> None:
    """Have every worker look for the files at once, and raise PipelineError if one can't read them.

    A worker that does not answer is passed over. Reading the epoch deals with it.

    It waits for at most half of the service's timeout, and then only warns.
    """
    names = list(map(os.fsdecode, paths))
    if spoilt := next((name for name in names if "\0" in name), None):
        raise PipelineError(
            f"The file name {spoilt[:200]!r} holds a NUL, as the output of `find -print0` does. "
            "Split it there."
        )
    deadline = time.monotonic() + session.config.timeout / 2
    waiting = {worker.incarnation: worker for worker in session.serving()} if paths else {}
    # A worker's id, or its error.
    answers: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def ask(worker: WorkerInfo) -> None:
        with contextlib.suppress(OSError, ServiceUnavailableError):
            _check_on(worker, names, session)
        answers.put(worker.incarnation)

    for worker in waiting.values():
        threads.start("files", functools.partial(ask, worker), answers.put)
    while silent := [worker for worker in session.serving() if worker.incarnation in waiting]:
        if time.monotonic() > deadline:
            return log.warning(
                "Looking for this pipeline's files takes %s more than %g s. Check that host's "
                "mounts.",
                silent[0].label,
                session.config.timeout / 2,
            )
        try:
            answer = answers.get(timeout=_TICK_S)
        except queue.Empty:
            session.check()
            continue
        if isinstance(answer, Exception):
            raise answer
        del waiting[answer]


def _check_on(worker: WorkerInfo, paths: list[str], session: TrainerSession) -> None:
    """Ask one worker, and raise PipelineError for the first file that it can't read."""
    rebuild = functools.partial(failures.rebuild, what="Checking the files", where=worker.label)
    with contextlib.closing(WorkerConnection(worker, rebuild)) as connection:
        channel = connection.open(session.config, OpenFileCheck(any("://" in p for p in paths)))
        channel.send(CheckFiles(paths))
        checked = connection.expect(channel, CheckedFiles)
    if checked.unreadable is not None:
        name = os.fsencode(checked.unreadable).decode(errors="replace")
        advice = checked.cause or (
            "Check that the file exists, that the workers' hosts see it under this path, and that "
            "their user may read it."
        )
        raise PipelineError(f"{name} can't be read by {worker.label}. {advice}")
