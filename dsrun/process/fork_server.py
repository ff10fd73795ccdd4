"""A fork server: imports a template's modules once, and forks processes that share them.

An import takes seconds and a fork takes milliseconds. This process runs no user code and no
framework operation, since thread pools would not survive a fork. So every child starts clean.

Its arguments are the template, the descriptors of a listening socket and of a lifeline, and any
further modules to import.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from dsrun.errors import DsrunError
from dsrun.net import local
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.local import LocalChannel
from dsrun.net.messages.forks import Exited, Fork, Forked, ForkFailed
from dsrun.process import lifeline
from dsrun.process.signals import SignalPipe
from dsrun.process.templates import TEMPLATES, Template

READY = b"\0dsrun fork server ready\n"  # Its last output.
_PR_SET_NAME = 15
# Frameworks read these when they first need a thread pool, which is after the fork.
_POOL_SIZES = "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"


class _ForkServer:
    """Forks a child for each connection, and reports on that connection how the child ended."""

    def __init__(self, listener: socket.socket, template: Template, own_lifeline: int) -> None:
        self._listener = closed_on_fork(listener)
        self._template = template
        self._own_lifeline = own_lifeline
        self._signals = SignalPipe()
        self._poll = select.poll()
        self._callers: dict[int, LocalChannel] = {}  # By descriptor, until their request comes.
        self._owners: dict[int, LocalChannel] = {}  # By their child's pid.

    def run(self) -> NoReturn:
        self._poll.register(self._listener, select.POLLIN)
        self._poll.register(self._signals, select.POLLIN)
        while True:
            for descriptor, _ in self._poll.poll():
                if descriptor in self._callers:
                    self._poll.unregister(descriptor)
                    self._answer(self._callers.pop(descriptor))
                elif descriptor == self._signals.fileno():
                    self._signals.take()
                    self._reap()
                elif caller := local.accept(self._listener):
                    self._callers[caller.fileno()] = caller
                    self._poll.register(caller, select.POLLIN)
                    del caller

    def _answer(self, caller: LocalChannel) -> None:
        descriptors: list[int] = []
        try:
            request, descriptors = caller.receive_with_descriptors(Fork)
            pid = os.fork() or self._become(request, descriptors)
            self._owners[pid] = caller
            caller.send(Forked(pid))
        except OSError as error:
            with contextlib.suppress(OSError):  # Or the caller has gone.
                caller.send(ForkFailed(f"Can't fork a process: {error.strerror}."))
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                exited = Exited(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime)
                with contextlib.suppress(KeyError, OSError), self._owners.pop(pid) as owner:
                    owner.send(exited)

    def _become(self, request: Fork, descriptors: list[int]) -> NoReturn:
        status = 1
        try:
            self._signals.close()
            os.close(self._own_lifeline)
            os.setsid()
            tie, output, *channels = descriptors
            lifeline.hold(tie)
            for standard in 1, 2:
                os.dup2(output, standard)
            os.close(output)
            self._take_context(request)
            module, _, function = request.entry.partition(":")
            getattr(importlib.import_module(module), function)(*map(LocalChannel, channels))
            status = 0
        except DsrunError as error:
            print(error)
        except BaseException:
            traceback.print_exc()
        finally:
            # Frameworks can crash or hang in the interpreter's own exit. Output is unbuffered.
            os._exit(status)

    def _take_context(self, request: Fork) -> None:
        context = request.context
        ctypes.CDLL(None).prctl(_PR_SET_NAME, request.name.encode())
        faulthandler.enable(all_threads=False)  # So that the log shows the line of a crash.
        pools = dict.fromkeys(_POOL_SIZES if context.is_confined else (), str(len(context.cores)))
        os.environ.update(self._template.environment(context.environ | pools))
        with contextlib.suppress(OSError):  # By its name, since it may have been replaced.
            os.chdir(context.folder)
        with contextlib.suppress(OSError):  # The job may have lost those cores since.
            os.sched_setaffinity(0, context.cores)
        if random := sys.modules.get("numpy.random"):
            random.seed()  # Or every child would draw the same numbers.


def main(name: str, listener: str, tie: str, *preloaded: str) -> NoReturn:
    lifeline.hold(int(tie))
    # Slurm signals every process of a step. It is for the agent to answer Ctrl-C.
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
        with contextlib.suppress(Exception):  # The runner that needs it reports that.
            importlib.import_module(module)
    gc.freeze()  # Or each child's collector would copy the pages that they all share.
    gc.enable()
    os.write(1, READY)
    with open(os.devnull, "wb") as null:
        for standard in 1, 2:
            os.dup2(null.fileno(), standard)
    _ForkServer(listening, template, int(tie)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
