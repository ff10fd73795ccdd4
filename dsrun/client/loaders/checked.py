"""The runners of one pass over the user's Python: forks of the trainer, and hosts that match those.

A fork is the reference, since it is what the program would have had. A host is used once its
answers to a few probes are the fork's, and about one split in a hundred is checked after that.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders import probes, sketches
from dsrun.client.loaders.images import (
    CannotTravelError,
    HostImages,
    MakesPackers,
    SetupDiedError,
    host_of,
)
from dsrun.client.loaders.probes import Probe, Reading
from dsrun.client.loaders.providers import RunnerProvider, setup_error
from dsrun.client.loaders.service import BATCHES_PER_CHECK, LoaderService
from dsrun.client.loaders.shared_regions import SharedRegions
from dsrun.client.loaders.sketches import Path
from dsrun.client.loaders.splits import Runner, Sides, Split
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import DsrunError, PipelineError
from dsrun.net.channel import Channel
from dsrun.net.codec import ObjectCodec
from dsrun.net.messages.data import Failure, RunnerStarted
from dsrun.net.messages.status import WorkerInfo
from dsrun.process import threads, vitals
from dsrun.process.forking import Child, ForkError
from dsrun.process.signals import describe_exit

log = logging.getLogger("dsrun")

_T = TypeVar("_T")

_DEATHS = 3  # Of a host's probes, before they count as its answer.
_HUNG_S, _HUNG_FACTOR = 5.0, 10  # Against the time that the other side took.
_POLL_S = 0.1
_CONNECT_S = 1.0
_NOTICEABLE_S = 0.02
_PIECE_WEIGHT = 0.5  # In batches. The fork for its check costs about as much as the piece does.
_WRITES_SHARED = "Its shared memory is written during a pass, and other hosts would not see that."


class Trainer(MakesPackers, Protocol):
    """The trainer as it was when a pass began."""

    def fork(self, is_probe: bool) -> tuple[Channel, Child]:
        """A runner. A probe exits where it would have a side effect."""

    def close(self) -> None: ...


class LeftOutError(ConnectionError):
    """The host is not to be used in this pass."""


class CheckedRunners(RunnerProvider):
    """Nothing is asked of the service before `check_with` and `begin` have been called."""

    def __init__(self, service: LoaderService, trainer: Trainer, can_fork: bool = True) -> None:
        super().__init__(service, ObjectCodec())
        self.sides = Sides(can_fork and service.can_fork, service.outlasts, self._on_cured)
        self.local_because = ""  # Why the whole pass, or its rest, is local.
        self.is_repeatable = True
        self.not_before = 0.0  # Until then, the pass may be over too soon for the service to help.
        self.streams = 0  # That run here until a host can keep up with them.
        self._trainer, self._images = trainer, HostImages(service, trainer)
        self._probes: Future[Sequence[Probe]] = Future()
        self._reference: Future[Reading] | None = None
        self._begun, self._has_matched = threading.Event(), threading.Event()
        self._turns: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        self._matched: dict[str, WorkerInfo] = {}
        self._left_out: dict[str, str] = dict(service.distrusted)
        self._deaths: collections.Counter[str] = collections.Counter()
        self._children: dict[str, Child] = {}
        self._forks_fail_with: Failure | None = None
        self._regions: SharedRegions | None = None
        self._last_work_at = time.monotonic()
        self._is_recalled = self._is_checking = False

    def check_with(self, first: Sequence[Probe]) -> None:
        if first and not self._probes.done():
            self._probes.set_result(first)

    def begin(self) -> None:
        self._begun.set()

    def await_begin(self) -> None:
        self._until(self._begun.wait)

    @property
    def obstacle(self) -> str:
        """Why no worker can be used, or else nothing."""
        hosts = set(map(host_of, self.service.workers() or ()))
        is_all = hosts and hosts <= self._left_out.keys()
        return self.local_because or (self._left_out[min(hosts)] if is_all else "")

    @property
    def has_match(self) -> bool:
        return bool(self._matched)

    @property
    def may_share_memory(self) -> bool:
        packed = self._images.packed
        return bool(packed.regions) if packed else self.sides.has_local

    def workers(self) -> list[WorkerInfo] | None:
        self.sides.is_refused = bool(self.obstacle)
        if self.local_because:
            return []
        known = self.service.workers()
        return known and [worker for worker in known if host_of(worker) not in self._left_out]

    def check(self) -> None:
        if not self.sides.has_local and (obstacle := self.obstacle):
            raise PipelineError(obstacle)
        if not (self.sides.has_local and (self.service.outlasts or self.sides.is_refused)):
            self.service.check()

    def stay_local(self, why: str) -> None:
        if not (self.local_because or self.is_closed):
            self.local_because = self.service.meter.note = why
            if self.sides.has_local:
                self.service.warn(f"{self._subject} stays on this host. {why}")

    def travels(self) -> bool:
        """Waits for the pickle. Without a service, nothing speaks against it."""
        deadline = time.monotonic() + _CONNECT_S
        while self.service.workers() is None and time.monotonic() < deadline:
            time.sleep(_POLL_S / 10)
        try:
            if self.service.session:
                self._images.await_code(self._config)
        except CannotTravelError as error:
            self._cannot_travel(error)
        return not self.service.is_stuck

    def failure_in_a_fork(self) -> Failure | None:
        """The first of those that the probes meet, if there are any probes."""
        self.begin()
        failures = self.reference().failures if self._probes.done() else []
        return next(filter(None, failures), self._forks_fail_with)

    def open(self, runner: Runner, connection: WorkerConnection) -> tuple[Channel, RunnerStarted]:
        previous = runner.previous.name if runner.previous else ""
        if not runner.is_local:
            self._admit(runner.worker)
            with self._leaving_out(runner.worker):
                return self._images.open_runner(self._config, connection, runner.name, previous)
        ended = self._children.pop(previous, None)
        returncode = ended.wait().returncode if ended else None
        channel, self._children[runner.name] = self._fork_here(False)
        connection.adopt(channel, self._children[runner.name].kill_soon)
        return channel, RunnerStarted(returncode)

    def read(self, wanted: Sequence[Probe]) -> Reading:
        """From a fork of the trainer. Where such forks don't work, from a host."""
        ours = self.in_thread(functools.partial(self._read_here, wanted))
        self._until(lambda s: concurrent.futures.wait([ours], s).done or not self.sides.has_local)
        if self.sides.has_local:
            return ours.result()
        self._until(self._has_matched.wait)
        return self._read_there(next(iter(self._matched.values())), wanted)

    def reference(self) -> Reading:
        """As `read`, of the probes that hosts are checked with."""
        ours = self._first_reading()
        self._until(lambda s: concurrent.futures.wait([ours], s).done or not self.sides.has_local)
        return ours.result() if self.sides.has_local else self.read(self._probes.result())

    def await_host(self) -> None:
        """Waits for the first host's check, if any is near. That shows if only forks fail."""
        start = time.monotonic()

        def is_over(poll_s: float) -> bool:
            limit_s = self.service.timeout_s / 2 if self.service.workers() else _CONNECT_S
            is_late = time.monotonic() - start > limit_s
            return is_late or bool(self.obstacle) or self._has_matched.wait(poll_s)

        self._until(is_over)

    def on_made(self, runner: Runner, split: Split, value: Any) -> None:
        self.begin()
        service = self.service
        if runner.is_local or not split.probe or not self.sides.has_local:
            return
        service.batches_to_a_check -= max(_PIECE_WEIGHT, split.batches)
        is_due = service.batches_to_a_check <= 0 and not self._is_checking
        if is_due and (probe := split.probe()):
            service.batches_to_a_check = BATCHES_PER_CHECK * max(1, split.batches)
            self._is_checking, made = True, None
            if probe.is_of_split:
                (made := Reading()).add(None, sketches.of(probe.view(value)))
            self.in_thread(functools.partial(self._check_again, runner.worker, probe, made))

    def is_recalled(self) -> bool:
        if not self.local_because and self._shared().have_changed():
            self._recall(_WRITES_SHARED)
        return self._is_recalled and self.sides.has_local

    def shared_contents(self) -> list[bytes]:
        """For a later pass of persistent runners. Each is empty where it is too large to send."""
        regions = SharedRegions() if self.local_because else self._shared()
        if regions.are_too_large_to_update():
            self._recall("Its shared memory has changed, and is too large to send again.")
        return regions.updates()

    def close(self) -> None:
        super().close()
        self._images.close()
        self._trainer.close()
        self._children = {}

    @property
    def _subject(self) -> str:
        return f"The loader of {self.service.name}" if self.service.name else "A loader"

    @property
    def _config(self) -> TfDataServiceConfig:
        assert self.service.session
        return self.service.session.config

    def _shared(self) -> SharedRegions:
        if self._regions is None and (packed := self._images.packed):
            self._regions = SharedRegions(packed.regions)
        return self._regions or SharedRegions()

    def _cannot_travel(self, error: CannotTravelError) -> None:
        self.service.is_stuck = True
        self.stay_local(str(error))

    def _do_without_forks(self, failure: Failure) -> None:
        self.sides.has_local = False
        self._forks_fail_with, text = failure, failure.summary
        self.service.meter.note = f"It is not checked, because a fork of the trainer fails: {text}"

    def _fork_here(self, is_probe: bool) -> tuple[Channel, Child]:
        try:
            return self._trainer.fork(is_probe)
        except (OSError, ForkError) as error:
            self.sides.has_local &= self.is_closed
            raise ConnectionAbortedError(f"the trainer can't fork: {error}") from None

    def _recall(self, why: str) -> None:
        self.stay_local(why)
        self._is_recalled = True

    def _until(self, wait: Callable[[float], object]) -> None:
        while not wait(_POLL_S):
            if self.is_closed:
                raise ConnectionAbortedError("the pass has ended")

    def in_thread(self, work: Callable[[], _T]) -> Future[_T]:
        result = Future[_T]()
        threads.start("link", lambda: result.set_result(work()), result.set_exception)
        return result

    def _first_reading(self) -> Future[Reading]:
        self._until(lambda s: concurrent.futures.wait([self._probes], s).done)
        with self.changed:
            if not self._reference:
                self._last_work_at, first = time.monotonic(), self._probes.result()
                self._reference = self.in_thread(functools.partial(self._read_here, first))
            return self._reference

    def _admit(self, worker: WorkerInfo) -> None:
        self.await_begin()
        if self.sides.has_local:
            self._until(lambda s: time.monotonic() >= self.not_before or threading.Event().wait(s))
        host, key = host_of(worker), f"{host_of(worker)}/{self._config.service_id}"
        with self._turns[host], self._leaving_out(worker):
            if key not in self._matched and host not in self._left_out:
                # A dataset that can't travel may hold a queue, from which a probe would take.
                self._images.await_code(self._config)
                self.service.is_stuck = False
                if self.sides.has_local:
                    self._first_reading()
                self._images.prepare(self._config, worker)
                if self.sides.has_local:
                    self._match(worker)
                self._matched[key] = worker
                self._has_matched.set()
                done = {*map(host_of, self._matched.values()), *self._left_out}
                if done.issuperset(map(host_of, self.service.workers() or ())):
                    self._images.rest()
            if host in self._left_out or self.local_because:
                raise LeftOutError

    @contextlib.contextmanager
    def _leaving_out(self, worker: WorkerInfo) -> Any:
        try:
            yield
        except CannotTravelError as error:
            self._cannot_travel(error)
            raise LeftOutError from None
        except PipelineError as error:
            self._leave_out(worker, str(error).partition("\n\nOn the worker:")[0])
            raise LeftOutError from None
        except SetupDiedError:
            self._deaths[host_of(worker)] += 1
            if self._deaths[host_of(worker)] >= _DEATHS:
                why = f"Setting up the loader kills its process on host {worker.host} each time."
                self._leave_out(worker, f"{why} See the service's log.")
            raise

    def _leave_out(self, worker: WorkerInfo, why: str) -> None:
        if host_of(worker) not in self._left_out and not self.is_closed:
            self._left_out[host_of(worker)] = self.service.meter.note = why
            if self.sides.has_local or not self.obstacle:
                self.service.warn(f"{self._subject} does without host {worker.host}. {why}")

    def _match(self, worker: WorkerInfo) -> None:
        """Raises PipelineError if the host differs."""
        self._await_reference(_HUNG_S)  # It may show that a probe would do harm.
        if self.local_because:
            return
        wanted, start = self._probes.result(), time.monotonic()
        theirs = self._read_there(worker, wanted)
        ours = self._await_reference(max(_HUNG_S, _HUNG_FACTOR * (time.monotonic() - start)))
        if self.local_because:
            return
        if not ours:
            self.service.can_fork = False  # Or each pass would wait as long.
            return self._do_without_forks(Failure("it hangs."))
        if _only_in(ours, theirs):  # Perhaps by chance.
            ours = self._read_here(wanted)
        if failure := _only_in(ours, theirs):
            return self._do_without_forks(failure)
        if why := self._mismatch(worker, wanted, ours, theirs):
            raise PipelineError(why)
        if self.streams and theirs.receiving_s > max(_NOTICEABLE_S, ours.making_s / self.streams):
            raise PipelineError(f"The link to host {worker.host} is slower than loading here.")

    def _await_reference(self, limit_s: float) -> Reading | None:
        """Waits for a fork's answers. Returns None once it has done no work for `limit_s`."""
        ours = self._first_reading()

        def is_hung() -> bool:
            return time.monotonic() - self._last_work_at > limit_s

        self._until(lambda s: concurrent.futures.wait([ours], s).done or is_hung())
        return ours.result() if ours.done() else None

    def _mismatch(
        self, worker: WorkerInfo, wanted: Sequence[Probe], ours: Reading, theirs: Reading
    ) -> str:
        field, is_repeatable = probes.compare(ours, theirs, lambda: self._read_here(wanted))
        self.is_repeatable &= is_repeatable
        if field is None:
            return ""
        if failure := theirs.failures[int(field[0])]:
            return self._fails_there(worker, failure)
        return f"{_named(field)} differs on host {worker.host}. {self._likely_cause(worker)}"

    def _fails_there(self, worker: WorkerInfo, failure: Failure) -> str:
        self.service.whole.update(filter(None, [failure.lacks]))
        versions = self._images.other_versions(worker)
        return (
            f"A sample that loads here fails on host {worker.host}: {failure.summary.rstrip('.')}."
            f"{f' That host has {versions}.' if versions else ''}"
        )

    def _likely_cause(self, worker: WorkerInfo) -> str:
        if versions := self._images.other_versions(worker):
            return f"That host has {versions}. Install the same there."
        cause = (
            "A file, a variable of the host or a setting in native code is likely another there."
        )
        if sys.flags.hash_randomization and not os.environ.get("PYTHONHASHSEED", "").isdigit():
            cause += " If it uses hash() or the order of a set, start it with PYTHONHASHSEED=0."
        return cause

    def _on_cured(self, worker: WorkerInfo, failure: Failure) -> None:
        self._leave_out(worker, self._fails_there(worker, failure))

    def _check_again(self, worker: WorkerInfo, probe: Probe, made: Reading | None) -> None:
        try:
            if any((ours := self._read_here([probe])).failures):
                return
            theirs = made or self._read_there(worker, [probe])
            if why := self._mismatch(worker, [probe], ours, theirs):
                why = f"Some of its batches were wrong. {why}"
                self.service.distrusted[host_of(worker)] = why
                log.error("%s goes on with forks of the trainer. %s", self._subject, why)
                self._recall(why)
        except (OSError, DsrunError):  # The pass has ended, or the worker is lost.
            pass
        finally:
            self._is_checking = False

    def _read_here(self, wanted: Sequence[Probe]) -> Reading:
        channel, child = self._fork_here(True)
        used = [0]

        def gives_up(_: float) -> bool:
            if used != (now := [(vitals.cpu_ns(child.pid) or 0) // 10**8]):
                used[:], self._last_work_at = now, time.monotonic()
            return self.is_closed or not self.sides.has_local

        try:
            return probes.read(channel, self.codec, wanted, gives_up)
        except OSError as error:
            if isinstance(error, TimeoutError) or self.is_closed:
                raise
            if (returncode := child.wait().returncode) == probes.WRITES_SHARED_MEMORY:
                self._recall(_WRITES_SHARED)
            elif returncode in (probes.TAKES_FROM_ITS_SOURCE, -signal.SIGSYS):
                self.stay_local(
                    "It moves, removes or rewrites files, or reads from a connection that may be a "
                    "queue, so a check would take samples away."
                )
            return probes.failed(wanted, Failure(f"its process {describe_exit(returncode)}"))
        finally:
            channel.close()
            child.kill_soon()  # It may hold a lock that the trainer shares.

    def _read_there(self, worker: WorkerInfo, wanted: Sequence[Probe]) -> Reading:
        def gives_up(took_s: float) -> bool:
            ours = self._reference
            is_known = ours and ours.done() and not ours.exception()
            making_s = ours.result().making_s if ours and is_known else float("inf")
            limit_s = max(_HUNG_S, self.service.timeout_s / 2, _HUNG_FACTOR * making_s)
            return self.is_closed or took_s > limit_s

        connection = WorkerConnection(worker, functools.partial(setup_error, where=worker.label))
        with contextlib.closing(connection):
            channel, _ = self._images.open_runner(self._config, connection, "", "")
            try:
                return probes.read(channel, self.codec, wanted, gives_up)
            except OSError as error:
                self._deaths[host_of(worker)] += 1
                if self.is_closed or self._deaths[host_of(worker)] < _DEATHS:
                    raise
                return probes.failed(wanted, Failure(f"its process was lost: {error}"))


def _only_in(ours: Reading, theirs: Reading) -> Failure | None:
    pairs = [*zip(ours.failures, theirs.failures), (ours.collate_failure, theirs.collate_failure)]
    return next((here for here, there in pairs if here and not there), None)


def _named(field: Path) -> str:
    return f"batch{''.join(field[1:])}"
