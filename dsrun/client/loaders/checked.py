"""Provides the runners for one pass over the user's Python, and checks that they are right.

A fork of the trainer is the reference, since it is what the program would have had without dsrun. A
probe is a small request to a runner that is then thrown away. A host is used once its answers to a
few probes are a fork's, and about one split in a hundred is checked after that. A host that differs
at first is excluded. If a later check finds a difference, forks make the rest of the pass and the
splits that nobody has taken yet, and later passes exclude that host.

A split is a piece of work, such as a batch. The packer is the process that pickles the task, and an
image is the process that holds the task on a host. A sketch is the summary by which two values are
compared.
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
    SharedRegions,
    host_of,
)
from dsrun.client.loaders.probes import Probe, Reading
from dsrun.client.loaders.providers import RunnerProvider, setup_error
from dsrun.client.loaders.service import BATCHES_PER_CHECK, LoaderService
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
    """A copy of the trainer as it was when a pass began, from which processes are forked."""

    def fork(self, is_probe: bool) -> tuple[Channel, Child]:
        """Forks a runner. One for probes exits where it would have a side effect."""

    def close(self) -> None: ...


class ExcludedHostError(ConnectionError):
    """The host is not to be used in this pass."""


class CheckedRunners(RunnerProvider):
    """Provides forks of the trainer, and runners on the hosts whose answers match a fork's.

    No host is set up before `begin` has been called. Where forks work, that also waits until
    `check_with` has given the probes.
    """

    def __init__(self, service: LoaderService, trainer: Trainer, can_fork: bool = True) -> None:
        """Starts a pass in which no host has been checked yet.

        `service.outlasts` says that forks may take over if the service is gone.
        """
        super().__init__(service, ObjectCodec())
        self.sides = Sides(can_fork and service.can_fork, service.outlasts, self._on_cured)
        self.local_because = ""  # Why the whole pass, or its rest, is local.
        self.is_repeatable = True  # Two forks have given the same answers.
        self.not_before = 0.0  # Until then, the pass may be over too soon for the service to help.
        self.streams = 0  # How many of the dataset's iterators forks run side by side at first.
        self._trainer, self._images = trainer, HostImages(service, trainer)
        self._probes: Future[Sequence[Probe]] = Future()
        self._reference: Future[Reading] | None = None
        self._begun, self._has_matched = threading.Event(), threading.Event()
        self._host_locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        self._matched: dict[str, WorkerInfo] = {}
        self._excluded: dict[str, str] = dict(service.distrusted)  # Why, by host.
        self._deaths: collections.Counter[str] = collections.Counter()
        self._children: dict[str, Child] = {}
        self._forks_fail_with: Failure | None = None
        self._regions: SharedRegions | None = None
        self._last_work_at = time.monotonic()
        self._is_recalled = self._is_checking = False

    def check_with(self, first: Sequence[Probe]) -> None:
        """Sets the probes that each host must answer as a fork does, before it is first used.

        `first` asks for a little of the pass's first data. An empty list is ignored, so the checks
        go on waiting for probes. Once there are probes, further calls are ignored too.
        """
        if first and not self._probes.done():
            self._probes.set_result(first)

    def begin(self) -> None:
        """Allows hosts to be set up and checked, for which the task is pickled."""
        self._begun.set()

    def await_begin(self) -> None:
        self._until(self._begun.wait)

    @property
    def obstacle(self) -> str:
        """Why no worker can be used in this pass. Empty if some can."""
        hosts = set(map(host_of, self.service.workers() or ()))
        is_all = hosts and hosts <= self._excluded.keys()
        return self.local_because or (self._excluded[min(hosts)] if is_all else "")

    @property
    def has_match(self) -> bool:
        """Whether any host has been accepted, which means that its check found no fault with it.

        Usually its answers have then matched a fork's. But it is also accepted without a match if
        forks don't work, if only the fork has failed or hung on the probes, or if the pass has
        turned local during the check. In that last case the host is not used.
        """
        return bool(self._matched)

    @property
    def may_share_memory(self) -> bool:
        """Whether the dataset may hold shared memory.

        That is known once the task is pickled. Until then the answer is yes wherever forks work.
        """
        packed = self._images.packed
        return bool(packed.regions) if packed else self.sides.has_local

    def workers(self) -> list[WorkerInfo] | None:
        self.sides.is_refused = bool(self.obstacle)
        if self.local_because:
            return []
        known = self.service.workers()
        return known and [worker for worker in known if host_of(worker) not in self._excluded]

    def check(self) -> None:
        """Raises if neither the workers nor forks can make this pass's splits.

        The service's own errors are raised too, unless forks can do without the service: because
        they may take over when it is gone, or because no worker may be used anyway.
        """
        if not self.sides.has_local and (obstacle := self.obstacle):
            raise PipelineError(obstacle)
        if not (self.sides.has_local and (self.service.outlasts or self.sides.is_refused)):
            self.service.check()

    def stay_local(self, why: str) -> None:
        """Leaves the rest of the pass to forks of the trainer, and tells the user why."""
        if not (self.local_because or self.is_closed):
            self.local_because = self.service.meter.note = why
            if self.sides.has_local:
                self.service.warn(f"{self._subject} stays on this host. {why}")

    def travels(self) -> bool:
        """Whether the task can be pickled for the hosts. If it can't, the pass stays local.

        This starts the pickling itself, even before `begin`, and waits for the outcome. It sets up
        no host. If there is no service after _CONNECT_S, nothing is pickled, and the answer is True
        unless an earlier try has failed.
        """
        deadline = time.monotonic() + _CONNECT_S
        while self.service.workers() is None and time.monotonic() < deadline:
            time.sleep(_POLL_S / 10)
        try:
            if self.service.session:
                self._images.await_code(self._config)
        except CannotTravelError as error:
            self._cannot_travel(error)
        return not self.service.cannot_travel

    def failure_in_a_fork(self) -> Failure | None:
        """The first error that the probes meet, or else the error that has ruled forks out, if any.

        The probes run in a fork of the trainer. Where forks don't work they run on a host, and an
        error that they meet there comes first.
        """
        self.begin()
        failures = self.reference().failures if self._probes.done() else []
        return next(filter(None, failures), self._forks_fail_with)

    def open(self, runner: Runner, connection: WorkerConnection) -> tuple[Channel, RunnerStarted]:
        previous = runner.previous.name if runner.previous else ""
        if not runner.is_local:
            self._check_host(runner.worker)
            with self._excluding_on_error(runner.worker):
                return self._images.open_runner(self._config, connection, runner.name, previous)
        ended = self._children.pop(previous, None)
        returncode = ended.wait().returncode if ended else None
        # False asks for an ordinary runner, and not one for probes.
        channel, self._children[runner.name] = self._fork_here(False)
        connection.adopt(channel, self._children[runner.name].kill_soon)
        return channel, RunnerStarted(returncode)

    def read(self, wanted: Sequence[Probe]) -> Reading:
        """Gets the answers to some probes from a fork, or where forks don't work, from a host."""
        ours = self.in_thread(functools.partial(self._probe_a_fork, wanted))
        if self._await_fork(ours):
            return ours.result()
        self._until(self._has_matched.wait)
        return self._probe_a_host(next(iter(self._matched.values())), wanted)

    def reference(self) -> Reading:
        """Gets the answers that hosts are compared with, as `read` does."""
        ours = self._first_reading()
        return ours.result() if self._await_fork(ours) else self.read(self._probes.result())

    def _await_fork(self, reading: Future[Reading]) -> bool:
        """Waits for a fork's answers. Returns False as soon as forks turn out not to work."""
        sides = self.sides
        self._until(lambda s: concurrent.futures.wait([reading], s).done or not sides.has_local)
        return sides.has_local

    def await_host(self) -> None:
        """Waits a limited time until a first host is accepted, or no worker can be used.

        Call it when the probes have failed in a fork. If a host answers them, its check rules forks
        out, and `reference` then gives the host's answers. The limit is half of the service's
        timeout while it has workers, and _CONNECT_S while none is known.
        """
        start = time.monotonic()

        def is_over(poll_s: float) -> bool:
            limit_s = self.service.timeout_s / 2 if self.service.workers() else _CONNECT_S
            is_late = time.monotonic() - start > limit_s
            return is_late or bool(self.obstacle) or self._has_matched.wait(poll_s)

        self._until(is_over)

    def on_made(self, runner: Runner, split: Split, value: Any) -> None:
        """Counts the service's batches, and starts a check in a thread when the next one is due.

        A split that is only a piece of a batch counts as at least _PIECE_WEIGHT batches. If the
        probe asks for this very split, a sketch of the delivered `value` serves as the host's
        answer.
        """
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
                made = Reading()
                # A comparison needs only the sketch, so None stands for the value.
                made.add(None, sketches.of(probe.view(value)))
            self.in_thread(functools.partial(self._check_again, runner.worker, probe, made))

    def is_recalled(self) -> bool:
        """Whether untaken splits must be made again, as after a write to shared memory."""
        if not self.local_because and self._shared().have_changed():
            self._recall(_WRITES_SHARED)
        return self._is_recalled and self.sides.has_local

    def shared_contents(self) -> list[bytes]:
        """What each region of the dataset's shared memory holds, to be sent to the runners.

        With torch's `persistent_workers=True` the runners are kept from pass to pass, and those on
        other hosts don't see what the trainer has written there since. So this is called before
        each pass but the first. An entry is empty where its region is too large to send. If such a
        region has changed, forks take over the work.
        """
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
        """The loader, as the subject of a message."""
        return f"The loader of {self.service.name}" if self.service.name else "A loader"

    @property
    def _config(self) -> TfDataServiceConfig:
        assert self.service.session
        return self.service.session.config

    def _shared(self) -> SharedRegions:
        """The dataset's regions of shared memory, as far as they are known yet."""
        if self._regions is None and (packed := self._images.packed):
            self._regions = SharedRegions(packed.regions)
        return self._regions or SharedRegions()

    def _cannot_travel(self, error: CannotTravelError) -> None:
        self.service.cannot_travel = True
        self.stay_local(str(error))

    def _do_without_forks(self, failure: Failure) -> None:
        """Goes on unchecked on the service, for a dataset that fails only in a fork."""
        self.sides.has_local = False
        self._forks_fail_with, text = failure, failure.summary
        self.service.meter.note = f"It is not checked, because a fork of the trainer fails: {text}"

    def _fork_here(self, is_probe: bool) -> tuple[Channel, Child]:
        """Forks the trainer. A failure rules out forks, unless the pass has already ended."""
        try:
            return self._trainer.fork(is_probe)
        except (OSError, ForkError) as error:
            if not self.is_closed:
                self.sides.has_local = False
            raise ConnectionAbortedError(f"the trainer can't fork: {error}") from None

    def _recall(self, why: str) -> None:
        """Stays local, and has forks make again what the service has made and nobody has taken."""
        self.stay_local(why)
        self._is_recalled = True

    def _until(self, wait: Callable[[float], object]) -> None:
        """Calls `wait` with a short timeout until it is true. Raises if the pass ends first."""
        while not wait(_POLL_S):
            if self.is_closed:
                raise ConnectionAbortedError("the pass has ended")

    def in_thread(self, work: Callable[[], _T]) -> Future[_T]:
        result = Future[_T]()
        threads.start("link", lambda: result.set_result(work()), result.set_exception)
        return result

    def _first_reading(self) -> Future[Reading]:
        """Starts the reading of the reference in a fork, unless it has been started."""
        self._until(lambda s: concurrent.futures.wait([self._probes], s).done)
        with self.changed:
            if not self._reference:
                self._last_work_at, first = time.monotonic(), self._probes.result()
                self._reference = self.in_thread(functools.partial(self._probe_a_fork, first))
            return self._reference

    def _check_host(self, worker: WorkerInfo) -> None:
        """Sets up and checks a worker's host, unless that is done already.

        It has the task pickled, builds the host's image, and compares the host's answers with a
        fork's. It raises ExcludedHostError if the host is unfit, or the pass has turned local.
        After the last known host, the packer may end, so that its large pickle is freed.
        """
        self.await_begin()
        if self.sides.has_local:
            # This sleeps until `not_before`. Nobody sets the event, so its wait returns False.
            self._until(lambda s: time.monotonic() >= self.not_before or threading.Event().wait(s))
        # An exclusion holds for the `host`. An acceptance holds only for the `key`, which has the
        # service's id too, so that the host is set up and checked again under a new service.
        host, key = host_of(worker), f"{host_of(worker)}/{self._config.service_id}"
        with self._host_locks[host], self._excluding_on_error(worker):
            if key not in self._matched and host not in self._excluded:
                # No probe runs until the task is known to be picklable. A dataset that is not may
                # hold a queue, and a probe would take samples from it that the program then misses.
                self._images.await_code(self._config)
                self.service.cannot_travel = False
                if self.sides.has_local:
                    self._first_reading()
                self._images.prepare(self._config, worker)
                if self.sides.has_local:
                    self._compare_host(worker)
                self._matched[key] = worker
                self._has_matched.set()
                done = {*map(host_of, self._matched.values()), *self._excluded}
                if done.issuperset(map(host_of, self.service.workers() or ())):
                    self._images.retire_packer()
            if host in self._excluded or self.local_because:
                raise ExcludedHostError

    @contextlib.contextmanager
    def _excluding_on_error(self, worker: WorkerInfo) -> Any:
        """Excludes the worker's host if this block shows that it can't run the task."""
        try:
            yield
        except CannotTravelError as error:
            self._cannot_travel(error)
            raise ExcludedHostError from None
        except PipelineError as error:
            self._exclude(worker, str(error).partition("\n\nOn the worker:")[0])
            raise ExcludedHostError from None
        except SetupDiedError:
            self._deaths[host_of(worker)] += 1
            if self._deaths[host_of(worker)] >= _DEATHS:
                why = f"Setting up the loader kills its process on host {worker.host} each time."
                self._exclude(worker, f"{why} See the service's log.")
            raise

    def _exclude(self, worker: WorkerInfo, why: str) -> None:
        """Does without a host for this pass, and tells the user why."""
        if host_of(worker) not in self._excluded and not self.is_closed:
            self._excluded[host_of(worker)] = self.service.meter.note = why
            if self.sides.has_local or not self.obstacle:
                self.service.warn(f"{self._subject} does without host {worker.host}. {why}")

    def _compare_host(self, worker: WorkerInfo) -> None:
        """Compares a host's answers with a fork's. Raises PipelineError if they differ.

        It also raises if receiving the answers takes longer than making them would in as many forks
        as `streams` says. If only the fork fails or hangs, the host is trusted.
        """
        self._await_reference(_HUNG_S)  # It may show that a probe would do harm.
        if self.local_because:
            return
        wanted, start = self._probes.result(), time.monotonic()
        theirs = self._probe_a_host(worker, wanted)
        ours = self._await_reference(max(_HUNG_S, _HUNG_FACTOR * (time.monotonic() - start)))
        if self.local_because:
            return
        if not ours:
            self.service.can_fork = False  # Or each pass would wait as long.
            return self._do_without_forks(Failure("it hangs."))
        if _failure_only_here(ours, theirs):  # Perhaps by chance.
            ours = self._probe_a_fork(wanted)
        if failure := _failure_only_here(ours, theirs):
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
        """Describes how a host's answers differ from a fork's. Empty if they are the same."""
        field, is_repeatable = probes.compare(ours, theirs, lambda: self._probe_a_fork(wanted))
        self.is_repeatable &= is_repeatable
        if field is None:
            return ""
        # `field` is the path to the first difference: the probe's index as a string, and then the
        # keys within that probe's value.
        probe_index = int(field[0])
        if failure := theirs.failures[probe_index]:
            return self._fails_there(worker, failure)
        return f"{_named(field)} differs on host {worker.host}. {self._likely_cause(worker)}"

    def _fails_there(self, worker: WorkerInfo, failure: Failure) -> str:
        """Describes a failure that only a host has.

        The user's modules may travel with only some of their globals. `failure.lacks` names a
        module of which the host has missed a part, and the next pass sends all of that one.
        """
        self.service.whole.update(filter(None, [failure.lacks]))
        versions = self._images.other_versions(worker)
        return (
            f"A sample that loads here fails on host {worker.host}: {failure.summary.rstrip('.')}."
            f"{f' That host has {versions}.' if versions else ''}"
        )

    def _likely_cause(self, worker: WorkerInfo) -> str:
        """Suggests, for a message, why a host gives other values."""
        if versions := self._images.other_versions(worker):
            return f"That host has {versions}. Install the same there."
        cause = (
            "A file, a variable of the host or a setting in native code is likely another there."
        )
        if sys.flags.hash_randomization and not os.environ.get("PYTHONHASHSEED", "").isdigit():
            cause += " If it uses hash() or the order of a set, start it with PYTHONHASHSEED=0."
        return cause

    def _on_cured(self, worker: WorkerInfo, failure: Failure) -> None:
        """Excludes a host on which a split has failed, once a fork has made the same split.

        The scheduler calls this. The fork's success shows that the host is at fault, not the data.
        """
        self._exclude(worker, self._fails_there(worker, failure))

    def _check_again(self, worker: WorkerInfo, probe: Probe, made: Reading | None) -> None:
        """Checks a host in mid-pass. A difference recalls its work, and bars it from later passes.

        `made` is what it has already given for this probe, if anything.

        After a difference, forks make the whole rest of this pass.
        """
        try:
            if any((ours := self._probe_a_fork([probe])).failures):
                return
            theirs = made or self._probe_a_host(worker, [probe])
            if why := self._mismatch(worker, [probe], ours, theirs):
                why = f"Some of its batches were wrong. {why}"
                self.service.distrusted[host_of(worker)] = why
                log.error("%s goes on with forks of the trainer. %s", self._subject, why)
                self._recall(why)
        except (OSError, DsrunError):  # The pass has ended, or the worker is lost.
            pass
        finally:
            self._is_checking = False

    def _probe_a_fork(self, wanted: Sequence[Probe]) -> Reading:
        """Gets answers from a new fork. If that dies of a side effect, the pass stays local."""
        channel, child = self._fork_here(True)
        cpu_tenths_s = 0

        def gives_up(_: float) -> bool:
            nonlocal cpu_tenths_s
            if cpu_tenths_s != (used := (vitals.cpu_ns(child.pid) or 0) // 10**8):
                cpu_tenths_s, self._last_work_at = used, time.monotonic()
            return self.is_closed or not self.sides.has_local

        try:
            return probes.read(channel, self.codec, wanted, gives_up)
        except OSError as error:
            if isinstance(error, TimeoutError) or self.is_closed:
                raise
            # A fork for probes exits with one of the two codes below just before it would have that
            # side effect. Where native code opens a stream socket, a seccomp filter has the kernel
            # end the fork with SIGSYS instead.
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

    def _probe_a_host(self, worker: WorkerInfo, wanted: Sequence[Probe]) -> Reading:
        """Gets answers from a new runner on a worker. Repeated deaths count as its answer."""

        def gives_up(took_s: float) -> bool:
            ours = self._reference
            is_known = ours and ours.done() and not ours.exception()
            making_s = ours.result().making_s if ours and is_known else float("inf")
            limit_s = max(_HUNG_S, self.service.timeout_s / 2, _HUNG_FACTOR * making_s)
            return self.is_closed or took_s > limit_s

        connection = WorkerConnection(worker, functools.partial(setup_error, where=worker.label))
        with contextlib.closing(connection):
            # A runner for probes has no name, and follows no previous runner.
            channel, _ = self._images.open_runner(self._config, connection, "", "")
            try:
                return probes.read(channel, self.codec, wanted, gives_up)
            except OSError as error:
                self._deaths[host_of(worker)] += 1
                if self.is_closed or self._deaths[host_of(worker)] < _DEATHS:
                    raise
                return probes.failed(wanted, Failure(f"its process was lost: {error}"))


def _failure_only_here(ours: Reading, theirs: Reading) -> Failure | None:
    """The first failure that the fork has and the host has not, if any."""
    pairs = [*zip(ours.failures, theirs.failures), (ours.collate_failure, theirs.collate_failure)]
    return next((here for here, there in pairs if here and not there), None)


def _named(field: Path) -> str:
    """A field's path as Python would spell it, such as batch['image']."""
    return f"batch{''.join(field[1:])}"
