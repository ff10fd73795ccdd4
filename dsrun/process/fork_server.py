"""A fork server, which imports a framework once and then forks processes that share it.

An import takes seconds and a fork takes milliseconds. The server that `main` starts runs no user
code and no framework operation, since thread pools would not survive a fork. So every child starts
clean. Its arguments are the name of a *template*, which lists the modules to import (see
`templates`), the descriptors of a listening socket and of a lifeline, and any further modules.

A *lifeline* is a pipe by which the kernel kills a process group when the pipe's owner says so, or
dies. The server and each of its children hold one. That works on a process that is frozen, stuck or
in the middle of an import. Unlike a parent's death signal, it needs no kinship, so a forked process
can outlive its fork server.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import functools
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from dsrun.errors import DsrunError
from dsrun.net import local, network
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.local import LocalChannel
from dsrun.net.messages.forks import Exited, Fork, Forked, ForkFailed
from dsrun.process.signals import SignalPipe
from dsrun.process.templates import TEMPLATES, Template

READY = b"\0dsrun fork server ready\n"  # The server prints this last, when its imports are done.
_PR_SET_NAME = 15
# Frameworks read these when they first need a thread pool, which is after the fork.
_POOL_SIZES = "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"


class ForkServer:
    """Forks a child for each connection, and reports on that connection how the child ended."""

    def __init__(self, listener: socket.socket, work: Callable[[Fork, list[int]], None]) -> None:
        """A child calls `work` with its request and the descriptors, less the lifeline."""
        self._listener = closed_on_fork(listener)
        self._work = work
        self._signals = SignalPipe()
        self._poll = select.poll()
        self._callers: dict[int, LocalChannel] = {}  # By descriptor, until their request comes.
        self._requesters: dict[int, LocalChannel] = {}  # By their child's pid.

    def run(self, until: int | None = None) -> NoReturn:
        """Serves requests, and exits once the descriptor `until` has hung up and no child is left.

        Without `until` it serves for ever. After the hang-up it goes on as before, and even forks
        for new callers, for as long as any child lives. If it exited sooner, its children would be
        left to process 1, which in a container may never reap them.
        """
        self._poll.register(self._listener, select.POLLIN)
        self._poll.register(self._signals, select.POLLIN)
        if until is not None:
            self._poll.register(until, select.POLLRDHUP)
        is_wanted = True
        while is_wanted or self._requesters:
            for descriptor, _ in self._poll.poll():
                if descriptor == until:
                    self._poll.unregister(descriptor)
                    is_wanted = False
                elif descriptor in self._callers:
                    self._poll.unregister(descriptor)
                    self._answer(self._callers.pop(descriptor))
                elif descriptor == self._signals.fileno():
                    self._signals.take()
                    self._reap()
                else:
                    self._accept()
        os._exit(0)

    def _accept(self) -> None:
        try:
            if caller := local.accept(self._listener):
                self._callers[caller.fileno()] = caller
                self._poll.register(caller, select.POLLIN)
        except OSError:  # Descriptors are short for the moment.
            time.sleep(0.01)

    def _answer(self, caller: LocalChannel) -> None:
        """Reads a caller's request, forks, and tells the caller the pid or the failure."""
        descriptors: list[int] = []
        try:
            request, descriptors = caller.receive_with_descriptors(Fork)
            if (pid := os.fork()) == 0:
                self._run_as_child(request, descriptors)
            self._requesters[pid] = caller
            caller.send(Forked(pid))
        except OSError as error:
            with contextlib.suppress(OSError):  # No request may end the fork server.
                caller.send(ForkFailed(f"Can't fork a process: {error.strerror}."))
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self) -> None:
        """Collects the children that have ended, and tells each one's requester how."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                exited = Exited(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
                with contextlib.suppress(KeyError, OSError), self._requesters.pop(pid) as owner:
                    owner.send(exited)

    def _run_as_child(self, request: Fork, descriptors: list[int]) -> NoReturn:
        """In the new process: starts a session, takes the lifeline, does the work, and exits."""
        status = 1
        try:
            self._signals.close()
            os.setsid()
            hold_lifeline(descriptors[0])
            self._work(request, descriptors[1:])
            status = 0
        except DsrunError as error:
            print(error)
        except BaseException:
            traceback.print_exc()
        finally:
            # Frameworks can crash or hang in the interpreter's own exit. Output is unbuffered.
            os._exit(status)


def take_name(name: str) -> None:
    """Sets the name under which top shows this process."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def settle_in(request: Fork, descriptors: list[int]) -> list[LocalChannel]:
    """Gives a new child the output, name and cores of its request, and returns its channels."""
    output, *channels = descriptors
    for standard in 1, 2:
        os.dup2(output, standard)
    os.close(output)
    take_name(request.name)
    faulthandler.enable(all_threads=False)  # So that the log shows the line of a crash.
    assert request.context
    with contextlib.suppress(OSError):  # The job may have lost those cores since.
        os.sched_setaffinity(0, request.context.cores)
    return list(map(LocalChannel, channels))


def _call_entry(
    template: Template, own_lifeline: int, request: Fork, descriptors: list[int]
) -> None:
    """In a new child: takes on the request's environment, and calls the function that it names."""
    os.close(own_lifeline)
    channels, context = settle_in(request, descriptors), request.context
    assert context
    # A child that is confined to its own share of the cores gets thread pools of that size.
    pools = dict.fromkeys(_POOL_SIZES if context.is_confined else (), str(len(context.cores)))
    os.environ.update(template.environment(context.environ | pools))
    # The folder is entered again by its name, since it may have been replaced.
    with contextlib.suppress(OSError):
        os.chdir(context.folder)
    if random := sys.modules.get("numpy.random"):
        random.seed()  # Or every child would draw the same numbers.
    module, _, function = request.entry.partition(":")
    getattr(importlib.import_module(module), function)(*channels)


def main(name: str, listener: str, lifeline_descriptor: str, *preloaded: str) -> NoReturn:
    """Imports the template `name` and the `preloaded` modules, reports READY, and serves forks."""
    hold_lifeline(int(lifeline_descriptor))
    # Slurm signals every process of a step, but only the agent that supervises a rank's servers is
    # to answer Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    template, listening = TEMPLATES[name], socket.socket(fileno=int(listener))
    listening.set_inheritable(False)
    listening.settimeout(None)  # A sitecustomize may have set a default.
    gc.disable()  # The import makes a million objects that all stay.
    try:
        for module in template.modules:
            importlib.import_module(module)
    except ImportError as error:
        sys.exit(f"{sys.executable} can't import {template.title} ({error}). Install it there.")
    except DsrunError as error:
        sys.exit(str(error))
    for module in preloaded:
        # The child that needs the module will report its failure.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()  # Or each child's collector would copy the pages that they all share.
    gc.enable()
    os.write(1, READY)
    # The pool that started this server reads its output only to follow the imports.
    with open(os.devnull, "wb") as null:
        for standard in 1, 2:
            os.dup2(null.fileno(), standard)
    ForkServer(listening, functools.partial(_call_entry, template, int(lifeline_descriptor))).run()


class Lifeline:
    """The owner's end of a lifeline. The other process passes `far_end` to `hold_lifeline`."""

    def __init__(self) -> None:
        far, near = os.pipe()
        # The far end stays open here too, so that a cut reaches what a dead process left running.
        self._far = closed_on_fork(os.fdopen(far, "rb", buffering=0))
        self._near = closed_on_fork(os.fdopen(near, "wb", buffering=0))
        self.far_end = far

    def cut(self) -> None:
        """Kills the process group that holds the other end."""
        with contextlib.suppress(OSError, ValueError):  # It has been cut before.
            self._near.write(b"\0")
        self._near.close()

    def __del__(self) -> None:
        self._near.close()
        self._far.close()


def hold_lifeline(descriptor: int) -> None:
    """Ties the calling process, which must lead its process group, to a lifeline.

    The kernel then sends SIGKILL to that group as soon as the pipe has data, or is closed.
    """
    os.set_inheritable(descriptor, False)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    # It may have been cut before the kernel knew whom to kill.
    if network.is_ready(descriptor, select.POLLIN, 0):
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
