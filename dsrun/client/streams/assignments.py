"""Keeps one rank reading the right workers, while they come and go and the service restarts."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

from dsrun import logs
from dsrun.client.streams.lease import Job, Source
from dsrun.client.streams.part_reader import Task
from dsrun.client.streams.prefetch_buffer import Inbox
from dsrun.errors import ServiceUnavailableError
from dsrun.net import losses
from dsrun.net.calls import Connection

log = logging.getLogger("dsrun")

REFRESH_S = 1.0  # How soon a worker that joins is read.
_UNSETTLED_REFRESH_S = 0.1
_UNSETTLED_S = 5.0  # After a loss, while its worker is being restarted.
# A worker whose agent is heard this long after it stopped answering this rank is not dead.
_UNREACHABLE_S = 3.0


class Follower:
    def __init__(self, source: Source, inbox: Inbox, trainer_id: str, *, in_step: bool) -> None:
        self.begun = threading.Event()
        self.number: int | None = None
        self.dropped = 0
        self.is_lossy = False
        self.unreachable: ServiceUnavailableError | None = None
        self._source = source
        self._inbox = inbox
        self._trainer_id = trainer_id
        self._in_step = in_step
        self._job = Job(source)
        self._closed = False
        self._wake = threading.Event()
        self._refreshing = threading.Lock()
        self._tasks: dict[tuple[int, str], Task] = {}
        self._settled: list[tuple[int, str, int, bool]] = []
        self._unsettled_until = 0.0
        with source.membership.lock:
            source.membership.suspensions.add(self._suspend)
        self._inbox.spawn(self._run)

    def _run(self) -> None:
        try:
            self._follow_each_coordinator()
        except Exception as error:
            self._inbox.fail(error)  # Before the trainer is let through, to find it.
        self.begun.set()

    def _follow_each_coordinator(self) -> None:
        membership = self._source.membership
        while True:
            with membership.lock:
                if self._closed:
                    return
                self._job = Job(self._source, self._job.past)
                sessions = membership.presence.sessions
            try:
                self._follow(self._job)
            except ServiceUnavailableError as error:
                self._suspend()
                if not self._closed:
                    membership.await_return(error, sessions, lambda: self._closed)

    def _follow(self, job: Job) -> None:
        job.open(self.number, sweep=bool(self._trainer_id))
        with self._refreshing:
            self._tasks, self._version, self._is_resumed = {}, None, self.number is not None
            self._settled = []
            self._told: dict[int, int | None] = {}
            self.number = self._source.presence.meter.epoch = job.number
        self._refresh(job)
        self.begun.set()
        if self._in_step:
            self._inbox.spawn(self._keep_step, job)
        while True:
            is_settled = self._tasks and time.monotonic() > self._unsettled_until
            self._wake.wait(REFRESH_S if is_settled else _UNSETTLED_REFRESH_S)
            self._wake.clear()
            self._refresh(job)

    def _refresh(self, job: Job) -> None:
        with self._refreshing:
            while self._exchange(job):
                pass

    def _exchange(self, job: Job) -> bool:
        """Tell and hear the news. Returns whether that has made more to tell."""
        with self._source.membership.lock:
            settled, self._settled = self._settled, []
        failing = [task for task in self._tasks.values() if task.failure and task.line.is_open]
        ranks = [task.worker["rank"] for task in failing]
        news = job.refresh(version=self._version, settled=settled, failing=ranks)
        for part, life, *_ in settled:
            self._tasks.pop((part, life), None)
        self.dropped = news["dropped"]
        for task, silent_s in zip(failing, news["silent_s"]):
            self._give_up_if_unreachable(job, task, silent_s)
        if "parts" in news:
            self._read_exactly(job, {(n, worker["life"]): worker for n, worker in news["parts"]})
            if not self._settled:  # Or the next answer may bring a count.
                self._log_losses(news["losses"])
                self._version = news["version"]
        with self._source.membership.lock:
            if news["complete"] and not (self._settled or job.closed.is_set()):
                self._inbox.complete()
        return bool(self._settled)

    def _read_exactly(self, job: Job, parts: dict[tuple[int, str], dict[str, Any]]) -> None:
        for key, task in self._tasks.items():
            if key not in parts:
                self._settle(job, task, ended=False)
        with self._source.membership.lock:
            new = [key for key in parts if key not in self._tasks and not job.closed.is_set()]
            for key in new:
                self._tasks[key] = Task(job, key[0], parts[key], self._inbox, self._trainer_id)
        for key in new:
            self._inbox.spawn(self._read, job, self._tasks[key])

    def _read(self, job: Job, task: Task) -> None:
        if (ended := task.run()) is not None:
            self._settle(job, task, ended=ended)

    def _settle(self, job: Job, task: Task, *, ended: bool) -> None:
        task.close()
        with self._source.membership.lock:
            # Noted first: once the last line is closed, the epoch can end.
            self.is_lossy |= task.line.is_open and not ended and task.line.received > 0
            if self._inbox.close_line(task.line) and not job.closed.is_set():
                self._settled.append((task.part, task.worker["life"], task.line.received, ended))
        if not ended:
            self._unsettled_until = time.monotonic() + _UNSETTLED_S
        self._wake.set()

    def _give_up_if_unreachable(self, job: Job, task: Task, silent_s: float) -> None:
        failure = task.failure
        if failure and time.monotonic() - silent_s - task.failing_since > _UNREACHABLE_S:
            if not task.was_ever_reached:  # A firewall, most likely, and that will not pass.
                raise failure
            log.warning("%s This epoch goes on without it.", failure)
            self.unreachable = failure
            self._settle(job, task, ended=False)

    def _log_losses(self, known: list[dict[str, Any]]) -> None:
        if self._trainer_id and self._version is None:  # What a sweep lost earlier is no news.
            self._told = {index: loss["elements"] for index, loss in enumerate(known)}
            if self._is_resumed:
                log.warning("The service was restarted, so this job's stream starts again.")
        for index, loss in enumerate(known):
            self.is_lossy = True
            if self._told.get(index, -1) != loss["elements"]:
                self._told[index] = loss["elements"]
                self._unsettled_until = time.monotonic() + _UNSETTLED_S
                log.warning("%s", losses.describe(loss), extra=logs.event("loss", loss=loss))

    def _keep_step(self, job: Job) -> None:
        try:
            polls = job.own(Connection(self._source.presence.config))
            while not job.closed.is_set() and (news := self._inbox.progress()):
                received, ended, seen = news
                where = {"epoch": job.key, "rank": job.reader, "seen": seen}
                wait_s = self._source.presence.config.timeout
                answer = polls.call("step", **where, received=received, ended=ended, wait_s=wait_s)
                if answer["final"]:
                    self._refresh(job)  # A loss may be why the epoch ends.
                    job.past.last_step = answer["steps"]
                self._inbox.agree(answer["steps"], answer["final"])
        except ServiceUnavailableError:
            if not job.closed.is_set():
                sessions = self._source.presence.sessions
                self._wake.set()
                self._source.presence.catch_up(job.closed.is_set)
                if not job.closed.is_set() and sessions == self._source.presence.sessions:
                    raise

    def report(self) -> None:
        """At the epoch's end: hear of any loss that has not been logged yet."""
        try:
            with self._refreshing:
                while self._settled:
                    self._exchange(self._job)
        except ServiceUnavailableError as error:
            log.warning("Epoch %s may have lost elements: %s", self.number, error)

    def _suspend(self) -> None:
        with self._source.membership.lock:
            self._job.close()
            for task in list(self._tasks.values()):
                task.close()
                if task.line.is_open:
                    self._inbox.complete(False)  # Or what was in flight would be lost in silence.
                self._inbox.close_line(task.line)
        self._wake.set()

    def close(self) -> None:
        with self._source.membership.lock:
            self._closed = True
            self._suspend()
            self._source.membership.suspensions.discard(self._suspend)
            self._job.past.open = False
        self.begun.set()
