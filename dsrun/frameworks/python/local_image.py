"""A fork of the trainer that stays as it was when a pass began, and forks what that pass needs.

The trainer is the user's training process, a pass is one iteration over a loader, and this fork is
the *local image*. So the trainer forks once, pickles nothing itself, and may change its data while
hosts are still fetching that. The image forks three kinds of process. A *runner* makes batches on
this host. A *probe* makes a few that are only compared with a remote host's. The *packer* pickles
the loader's task into a *payload*, and sends that to each host.

`LocalImage` and `_Packer` are handles in the trainer. `_serve` runs in the image, and
`LocalImage._run_child` in each of its forks.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import multiprocessing.process
import multiprocessing.util
import os
import secrets
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from dsrun.client.loaders.images import CannotTravelError, SetupDiedError
from dsrun.frameworks.python import side_effects
from dsrun.net import callers, calls, class_ids, failures, local
from dsrun.net.authentication import Signer
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.codec import ObjectCodec
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message
from dsrun.net.messages.data import CodePickled, LoadFailed, Packed, Ready
from dsrun.net.messages.forks import Fork
from dsrun.net.payload import Arrival, LoaderTask, TaskPayload
from dsrun.process import fork_server, offsets, threads
from dsrun.process.fork_server import Lifeline
from dsrun.process.forking import Child
from dsrun.process.signals import describe_exit
from dsrun.worker import memory
from dsrun.worker.loader_runner import LoaderRunner
from dsrun.worker.orders import Handoff

# Makes the payload. Its arguments are the service's key, the user's modules to send with all their
# globals, and a function to call once the user's code and data have been pickled.
MakePayload = Callable[[bytes, list[str], Callable[[], object]], TaskPayload]

_RUNNER, _PROBE, _PACKER = "runner", "probe", "packer"
_REPORTS = CodePickled, Packed, LoadFailed  # What the packer tells the trainer.

# Other threads connect to the service while the trainer forks. A module that one of them was
# importing at that moment would stay locked in the fork, so what they need is imported now.
for _name in "encodings.idna", "dsrun.net.tls", "dsrun.net.encryption":
    importlib.import_module(_name)
# Looking up a user takes a lock in the C library, so that is done and cached now too.
callers.user_name()


class Pack(Message):
    """Tells the packer for which service to pickle the task. It is the packer's first message."""

    key: bytes
    # The user who runs the service, which decides what environment variables are sent. The trainer
    # may have learnt that only after it forked the image.
    owner: str
    whole: list[str]  # The user's modules that travel with all of their globals.


class LocalImage:
    """The trainer's handle on a local image. Making it forks the trainer.

    `arrival` lists the random generators and the shared memory inside the task.
    """

    def __init__(self, task: LoaderTask, arrival: Arrival, make_payload: MakePayload) -> None:
        self._address = f"dsrun-trainer-{secrets.token_hex(8)}"
        # The secret signs the messages between the trainer and its forks. The lifeline is a pipe by
        # which the kernel kills the image when the trainer dies.
        self._secret, tie = secrets.token_bytes(), Lifeline()
        far, near = os.pipe()  # The image serves until this process closes its end.
        self._keeps_alive = closed_on_fork(os.fdopen(near, "wb", 0))
        with local.listen(self._address) as listener:
            # These are the descriptors that the image needs. The trainer closes its copies below.
            kept = os.dup(listener.fileno()), os.dup(tie.far_end), far
        try:
            files = offsets.of_open_files()
            work = functools.partial(self._run_child, task, arrival, make_payload, files)
            if not (pid := _fork()):
                _serve(*kept, work)
        finally:
            for descriptor in kept:
                os.close(descriptor)
        threads.start("image", functools.partial(_reap, pid, tie))

    def fork(self, is_probe: bool) -> tuple[Channel, Child]:
        """Has the image fork a runner or a probe, and returns the channel to it and its handle."""
        child = self._child(_PROBE if is_probe else _RUNNER)
        return self._channel(child.channels[0], is_server=False), child

    def packer(self, key: bytes, whole: list[str]) -> _Packer:
        """Has the image fork a packer, which pickles the task for the service with this key."""
        return _Packer(self._child(_PACKER), Pack(key, calls.owners.get(key, ""), whole))

    def close(self) -> None:
        """Lets the image end, which it does with the last of its forks."""
        self._keeps_alive.close()

    def _child(self, role: str) -> Child:
        """Has the image fork a process with this role, and returns the handle on it."""
        return Child("", Fork(role, f"dsrun-{role}"), None, image=self._address)

    def _channel(self, near: LocalChannel, is_server: bool) -> Channel:
        """Turns one end of a local socket into a channel like that to a remote runner."""
        with near:
            sock = socket.socket(fileno=os.dup(near.fileno()))
        return Channel(sock, Signer(self._secret, is_server), is_local=True)

    def _run_child(
        self,
        task: LoaderTask,
        arrival: Arrival,
        make_payload: MakePayload,
        files: dict[int, int],
        request: Fork,
        descriptors: list[int],
    ) -> None:
        """The main function of each of the image's forks: the packer, a runner or a probe.

        `files` has the offset that each of the trainer's open files had, by its descriptor. The
        fork opens those files again, so that its reads move no other process's offset.
        `request.entry` is the fork's role, and the first of `descriptors` is its socket to the
        trainer.
        """
        fork_server.take_name(request.name)
        offsets.make_own(files)
        near = LocalChannel(descriptors[0])
        if request.entry == _PACKER:
            return _pack(near, make_payload)
        _start_as_multiprocessing_does()
        memory.keep_what_is_freed()
        memory.prefer_for_oom_kill()
        if request.entry == _PROBE:
            # A probe's samples are thrown away, so it must not use up or change the real data.
            side_effects.prevent(task, descriptors)
        runner = LoaderRunner(self._channel(near, is_server=True), ObjectCodec(), None)
        runner.start_and_serve(lambda: (task, arrival))


def _fork() -> int:
    """Calls os.fork() with the output flushed, and without JAX's warning about forks."""
    for stream in sys.stdout, sys.stderr:
        # Otherwise the child would write the buffered output a second time.
        with contextlib.suppress(Exception):
            stream.flush()
    if "jax" not in sys.modules:
        return os.fork()
    # The warning is needless: dsrun notices a fork that hangs, and goes on without forks.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"os\.fork")
        return os.fork()


def _reap(pid: int, tie: Lifeline) -> None:
    """Waits for the image's end, in a thread of the trainer, and then cuts its lifeline."""
    with contextlib.suppress(ChildProcessError):  # The program has waited for it.
        os.waitpid(pid, 0)
    tie.cut()


def _serve(
    listener: int, tie: int, until: int, work: Callable[[Fork, list[int]], None]
) -> NoReturn:
    """The image's main function. It forks a process that runs `work` for each request.

    `listener` is the socket for those requests. It stops serving when the pipe `until` is closed,
    and is killed when the lifeline `tie` is cut, as by the trainer's death.
    """
    try:
        # Batches name the user's classes by their ids in the trainer, which a fork has too.
        class_ids.become("fork")
        gc.freeze()  # Or the trainer's garbage would be finalized here too.
        # The image leaves the trainer's session, and drops the trainer's handling of signals.
        os.setsid()
        fork_server.hold_lifeline(tie)
        for number in signal.SIGTERM, signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        listening = socket.socket(fileno=listener)
        listening.settimeout(None)
        fork_server.ForkServer(listening, work).run(until)
    finally:
        os._exit(1)


def _start_as_multiprocessing_does() -> None:
    """Resets multiprocessing as in a child of its own, so that queues and proxies reconnect."""
    vars(multiprocessing.process)["_children"] = set()
    vars(multiprocessing.util)["_finalizer_registry"].clear()
    vars(multiprocessing.util)["_run_after_forkers"]()


def _pack(trainer: LocalChannel, make_payload: MakePayload) -> None:
    """The packer's main function. It makes the payload, and sends it to each host in a thread.

    The trainer hands over its connection to each host, with a socket for that host's answer.
    """
    order = trainer.receive(Pack)
    calls.owners[order.key] = order.owner
    try:
        payload = make_payload(order.key, order.whole, lambda: trainer.send(CodePickled()))
        about = payload.name, payload.template, payload.preload, len(payload.data)
        trainer.send(Packed(*about, list(payload.regions), dict(payload.versions)))
    except Exception as error:
        return trainer.send(LoadFailed(failures.describe(error)))
    with contextlib.suppress(*ENDINGS):  # The trainer has gone.
        while True:
            handoff, (host, reply) = trainer.receive_with_descriptors(Handoff)
            channel = Channel(socket.socket(fileno=host), handoff.signer)
            threads.start("send", functools.partial(_send, payload, channel, LocalChannel(reply)))
            del channel  # So that it closes when its thread ends.


def _send(payload: TaskPayload, channel: Channel, trainer: LocalChannel) -> None:
    """Sends the payload to one host, and tells the trainer whether that host has loaded it.

    If the connection is lost, it only closes the socket to the trainer, which takes that as the
    sign.
    """
    with trainer, contextlib.suppress(ConnectionError):
        try:
            trainer.send(payload.send(channel))
        except ConnectionError:
            raise
        except Exception as error:
            trainer.send(LoadFailed(failures.describe(error)))


class _Packer:
    """The trainer's handle on the process that pickles a task, and sends it to each host."""

    def __init__(self, child: Child, order: Pack) -> None:
        self._child, self._channel = child, child.channels[0]
        self._code_pickled, self._packed = Future[None](), Future[Packed]()
        self._is_closed = False
        self._channel.send(order)
        threads.start("packer", self._receive_reports)

    def await_code(self) -> None:
        """Waits until the user's code and data are pickled. Raises if that fails.

        The packer may then still be looking for what the program has changed in installed packages.
        """
        self._code_pickled.result()

    def await_payload(self) -> Packed:
        """Waits until the whole payload is made, and returns its description."""
        return self._packed.result()

    def deliver(self, channel: Channel) -> Ready | LoadFailed:
        """Has the packer send the payload over a host's `channel`, and returns the answer."""
        near, far = LocalChannel.pair()
        with near, far:
            try:
                self._channel.send(Handoff(channel.signer), [channel.socket.fileno(), far.fileno()])
            except ENDINGS:
                raise self._error_for_its_end() from None
            far.close()
            try:
                answer = near.receive(Ready, LoadFailed)
            except ENDINGS:
                raise SetupDiedError("its image has ended while it was loading") from None
        assert isinstance(answer, (Ready, LoadFailed))
        return answer

    def close(self) -> None:
        self._is_closed = True
        self._child.kill()

    def _receive_reports(self) -> None:
        """Completes the two futures as the packer reports its progress, its failure or its end."""
        try:
            while not isinstance(report := self._channel.receive(*_REPORTS), LoadFailed):
                if not self._code_pickled.done():
                    self._code_pickled.set_result(None)
                if isinstance(report, Packed):
                    return self._packed.set_result(report)
            error: Exception = CannotTravelError(report.failure.summary)
        # Every kind is caught, or the threads that wait for the futures would wait for ever.
        except OSError:
            error = self._error_for_its_end()
        for future in self._code_pickled, self._packed:
            if not future.done():
                future.set_exception(error)

    def _error_for_its_end(self) -> Exception:
        """The error to raise once the packer has gone.

        Unless `close` has ended it, this waits for its exit status, in order to report that.
        """
        if self._is_closed:
            return ConnectionAbortedError("the pass has ended")
        ending = describe_exit(self._child.wait().returncode, hint=True)
        return CannotTravelError(f"The process that pickles it {ending}.")
