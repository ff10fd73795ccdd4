"""Runs a command until its loaders have been measured and examined, and then stops it."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from dsrun.config.offload_options import WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE
from dsrun.errors import DsrunError
from dsrun.launch import attached
from dsrun.launch.command import at_startup
from dsrun.net.messages import Message, advice
from dsrun.net.messages.advice import Examined, LoadCost, Trainer

_M = TypeVar("_M", bound=Message)

_LOOK_S = 0.5
_PATIENCE_S = 90.0  # For the trial and the examinations, beyond as long again as the watch.


class InterruptedWatchError(Exception):
    """A signal has come before any step. Its argument is the signal's number."""


@dataclasses.dataclass
class Findings:
    """All reports of the command's processes."""

    reports: list[Message]

    def of(self, kind: type[_M]) -> list[_M]:
        return [report for report in self.reports if isinstance(report, kind)]

    @property
    def trainers(self) -> list[Trainer]:
        return [one for one in self.of(Trainer) if any(loop.steps for loop in one.loops)]

    @property
    def watched_s(self) -> float:
        return max((trainer.watched_s for trainer in self.trainers), default=0.0)

    def costs(self, key: str) -> list[LoadCost]:
        return [cost for cost in self.of(LoadCost) if cost.key == key and cost.batches]

    def examined(self, key: str) -> Examined | None:
        return next((one for one in self.of(Examined) if one.key == key), None)

    @property
    def is_complete(self) -> bool:
        trainers = self.trainers
        keys = {loop.key for trainer in trainers for loop in trainer.loops if loop.steps}
        return bool(keys) and all(one.is_done for one in trainers) and all(map(self.examined, keys))


def watch(
    argv: Sequence[str],
    seconds: float,
    serve: Callable[[Path], AbstractContextManager[object]],
    show: Callable[[float], object],
) -> Findings:
    """`serve` runs a service for the examinations. `show` is told how long it has watched."""
    with (
        tempfile.TemporaryDirectory(prefix="dsrun-advise-") as name,
        contextlib.ExitStack() as stack,
    ):
        folder, has_service, began_at = Path(name), False, None
        variables = {WATCH_FOLDER_VARIABLE: name, WATCH_SECONDS_VARIABLE: str(seconds)}
        job, command = stack.enter_context(attached.running(argv, at_startup("advise") | variables))
        while not job.wait(lambda: job.first_signal or command.status is not None, _LOOK_S):
            found = Findings(advice.read_all(folder))
            show(found.watched_s)
            began_at = began_at or (time.monotonic() if found.trainers else None)
            is_late = began_at and time.monotonic() > began_at + 2 * seconds + _PATIENCE_S
            if found.is_complete or is_late:
                command.interrupt()
                break
            if not has_service and (has_service := any(folder.glob(f"torch*{advice.CLAIM}"))):
                stack.enter_context(serve(folder / advice.SERVICE_CONFIG))
        status = command.status
        if job.first_signal:
            command.end(job.first_signal)
        else:
            job.wait_unless_hurried(lambda: command.status is not None)
        found = Findings(advice.read_all(folder))
    if job.first_signal and not found.trainers:
        raise InterruptedWatchError(job.first_signal)
    if (
        status
        and not job.first_signal
        and not all(one.is_done for one in found.trainers or [Trainer([])])
    ):
        raise DsrunError(f"The command exited with status {status} before it had been measured.")
    if not found.trainers:
        raise DsrunError(
            "No process of the command was seen to take three batches from a torch DataLoader or a "
            "tf.data iterator. Those are what dsrun can watch. Check that the command's Python has "
            "dsrun, and that a script passes its environment on."
        )
    return found
