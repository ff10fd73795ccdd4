"""A worker: the server that gives each job a runner, and passes trainers' channels to it.

A *runner* is a process that runs the user's pipeline or dataset. An *image* holds a loader's
dataset, and forks that loader's runners. TensorFlow's own worker, called the *stock* worker, serves
TensorFlow's own readers, and is run as a runner too.

The worker's *agent* has started it, and hands it *channels*: the connections of trainers that have
proved the key. The worker reports to the *coordinator*, which manages the service. A *task* is this
worker's share of one tf.data epoch, and the *incarnation* is the id of this run of the worker.

It imports no framework and runs no user code, so no job can take it down.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from dsrun.bounded import BoundedDict
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net import blobs, calls, failures
from dsrun.net.authentication import NO_KEY, Signer
from dsrun.net.calls import Connection
from dsrun.net.channel import ENDINGS, Channel, accept
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Answer, Message
from dsrun.net.messages.data import (
    CheckedFiles,
    CheckFiles,
    NoImage,
    NoRunner,
    OpenFileCheck,
    OpenImage,
    OpenLoader,
    OpenProfile,
    OpenStream,
    Profiled,
    RunnerStarted,
)
from dsrun.net.messages.forks import Exited
from dsrun.net.messages.workers import STOCK_JOB, RunnerEnded, TaskCall, Totals, WorkerHeartbeat
from dsrun.process import limits, threads
from dsrun.process.forking import ForkError, TemporaryForkError
from dsrun.process.templates import TEMPLATES
from dsrun.process.vitals import FREEZE_CHECK_S, Restarts
from dsrun.worker import runner_process
from dsrun.worker.blob_store import BlobStore
from dsrun.worker.orders import CloseTasks, Finish, Handoff, Refused, Runners, Setup, Up
from dsrun.worker.runner import report_refusals
from dsrun.worker.runner_process import DeathCount, RunnerKind, RunnerProcess, is_from_outside

_HEARTBEAT_S = 1.0
_SETTLE_S = 0.02  # After a trainer hangs up, the coordinator gets this long to notice that too.


@dataclasses.dataclass
class _Job:
    """A tf.data job. All of its ranks and epochs share one runner, which `lock` guards."""

    runner: RunnerProcess | None = None
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    deaths: DeathCount = dataclasses.field(default_factory=DeathCount)
    has_ended: bool = False


class Worker:
    """Forks and supervises runners. Each channel and each runner has a thread.

    No request can end the process.
    """

    def __init__(self, agent: LocalChannel) -> None:
        self._agent = agent
        self._setup = agent.receive(Setup)
        report_refusals(agent)
        self._coordinator = Connection(self._setup.config)
        self._lock = threading.Lock()
        self._runners: set[RunnerProcess] = set()
        # The runners that serve a loader or an ordered stream.
        self._loaders: set[RunnerProcess] = set()
        self._jobs: dict[str, _Job] = {}
        # This has how loaders' runners have died, by their names. The trainer is told when it asks
        # for the next runner.
        self._last_exits: BoundedDict[str, RunnerStarted] = BoundedDict(1000)
        self._blobs = BlobStore(self._setup.config.service_id)
        self._totals = Totals()
        self._ended_cpu_s = 0.0
        self._stock_port = 0  # It stays 0 until TensorFlow's worker has been up once.
        # It is set when a trainer leaves a tf.data job, and brings the next heartbeat forward.
        self._hung_up = threading.Event()

    def run(self) -> None:
        """Serves the connections that the agent hands over, until that ends or says to finish."""
        threads.start("heartbeat", self._send_heartbeats, _end_worker)
        threads.start("watch", self._watch_runners, _end_worker)
        threads.start("stock", self._start_serving, _end_worker)
        with contextlib.suppress(*ENDINGS):  # The agent has ended.
            while True:
                order, descriptors = self._agent.receive_with_descriptors(Handoff, Finish)
                if not isinstance(order, Handoff):
                    for runner in self._current_runners():
                        runner.flush_output()
                    return
                for descriptor in descriptors:
                    serve = functools.partial(self._serve, descriptor, order.signer)
                    if not threads.serve("channel", serve):
                        os.close(descriptor)

    def _current_runners(self) -> list[RunnerProcess]:
        with self._lock:
            return list(self._runners)

    def _start_serving(self) -> None:
        """Brings the worker up, and has the agent told so.

        A worker with a dispatcher is up once TensorFlow's worker is, and this thread then
        supervises that for ever. Any other is up at once, or after a check of --import.
        """
        if self._setup.dispatcher_address:
            self._supervise_stock_worker()
        # A wrong --import must fail at the start, as it does in TensorFlow's worker.
        imports = self._setup.options.imports
        if imports and self._wait(self._fork(runner_process.IMPORT_CHECK)).returncode:
            os._exit(1)
        self._agent.send(Up(0))

    def _supervise_stock_worker(self) -> NoReturn:
        """Runs TensorFlow's own worker, and starts it again whenever it ends.

        If it fails by itself before it has ever been up, or can't be forked then, this process
        ends.
        """
        deaths, restarts = DeathCount(), Restarts(None)
        while True:
            try:
                runner, start = self._fork(runner_process.STOCK), time.monotonic()
            except (TemporaryForkError, OSError):
                if not self._stock_port:
                    raise
                time.sleep(_HEARTBEAT_S)  # The other jobs go on meanwhile.
                continue
            exited = self._wait(runner)
            if not self._stock_port and not is_from_outside(exited.returncode):
                if exited.returncode < 0:  # Otherwise it has said why it can't start.
                    print(f"TensorFlow's worker {runner.describe_end(exited)} as it started.")
                os._exit(1)
            is_fatal = deaths.is_fatal(exited.returncode, time.monotonic(), is_shared=True)
            self._report_end(STOCK_JOB, runner, exited, is_fatal)
            time.sleep(restarts.delay_s(time.monotonic() - start) or 0)

    def _serve(self, descriptor: int, signer: Signer) -> None:
        """Completes a trainer's handshake, and does what its first message asks for."""
        with contextlib.suppress(*ENDINGS), socket.socket(fileno=descriptor) as sock:
            channel = accept(sock, signer)
            opening = channel.receive(OpenStream, OpenLoader, OpenImage, OpenFileCheck, OpenProfile)
            try:
                if isinstance(opening, OpenStream):
                    self._serve_stream(opening.job, channel)
                elif isinstance(opening, OpenLoader):
                    self._serve_loader(opening, channel)
                elif isinstance(opening, OpenImage):
                    self._serve_image(opening, channel)
                elif isinstance(opening, OpenFileCheck):
                    self._check_files(opening, channel)
                elif isinstance(opening, OpenProfile):
                    self._profile(opening, channel)
            except ENDINGS:
                raise
            # This host is short of resources for now, and the trainer may try another worker.
            except (TemporaryForkError, OSError) as error:
                channel.send(NoRunner(f"{str(error).rstrip('.')}."))
            except Exception as error:
                channel.send(failures.describe(error))

    def _serve_stream(self, name: str, channel: Channel) -> None:
        """Gives a channel to a tf.data job's runner, which is forked if the job has none."""
        with self._lock:
            job = self._jobs.setdefault(name, _Job())
        with job.lock:
            if job.has_ended:
                return
            if job.runner is None:
                job.runner = self._fork_supervised(
                    runner_process.STREAM, functools.partial(self._supervise_job, name, job)
                )
            runner = job.runner
        runner.serve(channel)
        self._hung_up.set()

    def _supervise_job(self, name: str, job: _Job, runner: RunnerProcess) -> None:
        """Waits for a job's runner to end, reports a death, and then hangs up on its trainers."""
        exited = self._wait(runner)
        with job.lock:  # No successor starts before the coordinator knows what this one lost.
            if not runner.is_dismissed:
                is_fatal = job.deaths.is_fatal(exited.returncode, time.monotonic())
                self._report_end(name, runner, exited, is_fatal)
            job.runner = None
        runner.hang_up()

    def _report_end(self, job: str, runner: RunnerProcess, exited: Exited, is_fatal: bool) -> None:
        """Tells the coordinator how a job's runner has died, and whether the job fails with it."""
        cause, is_crash = runner.describe_end(exited), not is_from_outside(exited.returncode)
        about = job, cause, is_fatal, is_crash, runner.output.as_postscript()
        self._coordinator.call(RunnerEnded(self._setup.incarnation, *about))

    def _serve_image(self, opening: OpenImage, channel: Channel) -> None:
        """Forks an image for a loader, which lasts as long as this channel."""
        if opening.template not in TEMPLATES:
            raise ForkError("This worker has no such loader. Use one version of dsrun throughout.")
        # Without a key, anyone could choose what is imported.
        preload = None if self._setup.config.key == NO_KEY else opening.preload
        entry, address = runner_process.IMAGE_ENTRY, _image_address(opening.name)
        kind = RunnerKind(opening.template, entry, "image", preload, tidies_up=True, image=address)
        self._fork_for_channel(kind).serve_once(channel, RunnerStarted())

    def _serve_loader(self, opening: OpenLoader, channel: Channel) -> None:
        """Forks a runner for this channel, and tells the trainer if the previous one died.

        A Python loader's runner is forked from the image that `opening` names. With no image, the
        runner is for an ordered tf.data stream.
        """
        kind = runner_process.SEGMENTS
        if opening.image:  # An image needs no template or entry: it forks only its own runners.
            kind = RunnerKind("", "", tidies_up=True, image=_image_address(opening.image))
        try:
            runner = self._fork_for_channel(kind, opening.name)
        except ConnectionError:
            return channel.send(NoImage())
        self._loaders.add(runner)
        try:
            runner.serve_once(channel, self._last_exits.pop(opening.previous, RunnerStarted()))
        finally:
            self._loaders.remove(runner)

    def _check_files(self, opening: OpenFileCheck, channel: Channel) -> None:
        """Tells a trainer whether this host can read some paths. URLs take a TensorFlow runner."""
        if opening.has_urls:
            self._fork_for_channel(runner_process.FILE_CHECK).serve_once(channel)
        else:
            paths = channel.receive(CheckFiles).paths
            channel.send(CheckedFiles(next((p for p in paths if not os.access(p, os.R_OK)), None)))

    def _profile(self, order: OpenProfile, channel: Channel) -> None:
        """Has all runners profile themselves, and sends on the results that come in time."""
        runners = [runner for runner in self._current_runners() if not runner.is_image]
        answers = [runner.profile(order) for runner in runners]
        limit_s = 2 * order.seconds + self._setup.config.timeout / 2
        done = [answer.result() for answer in concurrent.futures.wait(answers, limit_s).done]
        entries = [entry for answer in done for entry in answer.entries]
        channel.send(Profiled(entries, [line for answer in done for line in answer.failures]))

    def _fork_for_channel(self, kind: RunnerKind, name: str = "") -> RunnerProcess:
        """Forks a runner that serves one channel. If it dies, the cause is kept under `name`."""

        def supervise(runner: RunnerProcess) -> None:
            exited = self._wait(runner)
            has_died = not runner.is_dismissed
            if has_died and name:
                self._last_exits[name] = RunnerStarted(
                    exited.returncode, runner.output.as_postscript()
                )
            if has_died and exited.returncode:
                print(f"A loader's {kind.name} (pid {runner.pid}) {runner.describe_end(exited)}.")
            runner.hang_up()

        return self._fork_supervised(kind, supervise)

    def _fork_supervised(
        self, kind: RunnerKind, supervise: Callable[[RunnerProcess], None]
    ) -> RunnerProcess:
        """Forks a runner, and calls `supervise` with it in a new thread."""
        runner = self._fork(kind)
        try:
            threads.start("runner", functools.partial(supervise, runner), _end_worker)
        except OSError:
            runner.dismiss()
            self._wait(runner)
            raise
        return runner

    def _fork(self, kind: RunnerKind) -> RunnerProcess:
        """Forks a runner and puts it on the list. It first sees that this host has a blob store."""
        self._blobs.offer()
        runner = RunnerProcess(kind, self._setup, self._forward, self._take_report)
        with self._lock:
            self._runners.add(runner)
            self._report_runners()
        return runner

    def _wait(self, runner: RunnerProcess) -> Exited:
        """Waits for a runner to end, and takes it off the list."""
        exited = runner.wait()
        with self._lock:
            self._runners.remove(runner)
            # An image's CPU time includes that of its runners, which has been counted already.
            self._ended_cpu_s += 0.0 if runner.is_image else exited.cpu_s
            self._report_runners()
        return exited

    def _report_runners(self) -> None:
        """Tells the agent which runners there are, so that it can measure them. Hold the lock."""
        pids = [runner.pid for runner in self._runners if not runner.is_image]
        self._agent.send(Runners(pids, self._ended_cpu_s))

    def _forward(self, runner: RunnerProcess, call: TaskCall[object]) -> Answer:
        """Passes a runner's call on to the coordinator, and returns the answer."""
        runner.tasks.add(call.task)
        call.incarnation = self._setup.incarnation
        try:
            return self._coordinator.exchange(call)
        except ServiceUnavailableError as error:
            _end_worker(error)
        except DsrunError as error:  # As for a message that is too large.
            return calls.error_answer(error)

    def _take_report(self, report: Message) -> None:
        """Adds up a runner's totals, and passes its other reports on to the agent."""
        if isinstance(report, Up):
            self._stock_port = report.port
            self._agent.send(report)
        elif isinstance(report, Refused):
            self._agent.send(report)
        elif isinstance(report, Totals):
            with self._lock:
                pairs = zip(*map(msgspec.structs.astuple, (self._totals, report)))
                self._totals = Totals(*map(sum, pairs))

    def _send_heartbeats(self) -> None:
        """Keeps reporting to the coordinator, and frees the tasks and jobs that have ended."""
        while True:
            if self._hung_up.wait(_HEARTBEAT_S):
                self._hung_up.clear()
                time.sleep(_SETTLE_S)
            with self._lock:
                jobs, held = list(self._jobs), {r: r.tasks.copy() for r in self._runners}
            tasks = [task for own in held.values() for task in own]
            caches = [cache for runner in held for cache in runner.caches]
            incarnation, loaders = self._setup.incarnation, len(self._loaders)
            heartbeat = WorkerHeartbeat(incarnation, jobs, tasks, self._totals, caches, loaders)
            ended = self._coordinator.call(heartbeat)
            for runner, own in held.items():
                own.intersection_update(ended.tasks)
                # If the runner is not reading its orders, the next heartbeat tries again.
                if own and runner.try_send(CloseTasks(list(own))):
                    runner.tasks -= own
            for name in ended.jobs:
                self._end_job(name)

    def _end_job(self, name: str) -> None:
        """Dismisses a finished job's runner and forgets the job, unless its lock is taken."""
        job = self._jobs[name]
        if job.lock.acquire(blocking=False):  # Or else at the next heartbeat.
            job.has_ended = True
            if job.runner:
                job.runner.dismiss()
            job.lock.release()
            with self._lock:
                del self._jobs[name]

    def _watch_runners(self) -> None:
        """Keeps checking the runners, and ends those that are frozen, and one that leaks."""
        watch = runner_process.LeakWatch()
        while True:
            time.sleep(FREEZE_CHECK_S)
            runners = self._current_runners()
            for runner in runners:
                runner.end_if_frozen()
                runner.growth.look()
            suspects = {runner.growth: runner for runner in runners if runner.growth.size_bytes}
            if suspects:
                with contextlib.suppress(OSError):  # Descriptors are short for the moment.
                    if worst := watch.worst(suspects, limits.spare_bytes()):
                        suspects[worst].end_for_leaking()


def _image_address(name: str) -> str:
    """The name of the socket on which the image of this name takes requests for forks."""
    return f"dsrun-image-{os.geteuid()}-{blobs.proof_of([ascii(name).encode()])[:32]}"


def _end_worker(error: Exception) -> NoReturn:
    """Prints the error and exits, so that the agent restarts this worker.

    It must not stay "up" with a part of it dead.
    """
    if isinstance(error, DsrunError):
        print(error)
        os._exit(1)
    threads.end_process(error)


def main(agent: LocalChannel) -> None:
    """The entry of a worker's process."""
    with calls.as_part_of_a_service():
        Worker(agent).run()
