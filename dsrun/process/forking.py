"""A host's pool of fork servers, and the handle on a process that one has forked.

A *fork server* imports the modules of one *template*, such as "torch", and then forks processes
that share them. A *preload* adds the large packages of a user's loader to those modules. A
*context* gives a forked process its environment, folder and cores, and names the pool's socket.

The ForkPool starts each fork server when it is first needed, and again if it dies or freezes. The
process that supervises a host's ranks holds the pool, so that they all share each import's time and
memory. A rank that was not started by dsrun's launcher holds a pool of its own.

A Child asks the pool for a fork server's address, has that server fork a process, and can wait for
the process or kill it. Both servers and children are killed by cutting their *lifeline*, a pipe
that also kills them when its owner dies (see `fork_server`).
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

import msgspec

from dsrun.errors import DsrunError
from dsrun.net import local, network
from dsrun.net.local import LocalChannel
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.forks import (
    Exited,
    FindForkServer,
    Fork,
    ForkContext,
    Forked,
    ForkFailed,
    ForkServerReady,
    Preload,
)
from dsrun.process import threads, vitals
from dsrun.process.fork_server import READY, Lifeline
from dsrun.process.signals import describe_exit
from dsrun.process.templates import TEMPLATES, server_environment

_CHECK_S = 0.5
_TIDYING_S = 3.0  # `kill_soon` gives a process this long to end by itself.
_TRIES = 3  # A Child asks for its fork at most this many times.
POOL_VARIABLE = "DSRUN_FORK_POOL"  # The name of the host supervisor's pool.
# These have had their effect by the end of an import, so ranks that differ in them can't share it.
_READ_AT_IMPORT = re.compile("PYTHON|(LD|TF|OMP|MKL|OPENBLAS|MALLOC|KERAS|GRPC)_")
_LAST_LINES = 20
_FROZEN_CHECK_S = 0.5
# A fork server that is killed during its import is started so many times for a request.
_STARTS = 3
# Of the fork servers with a preload, the _PRELOADED that were used last are always kept. Any other
# is ended once nobody has asked for it for _IN_USE_S.
_PRELOADED, _IN_USE_S = 3, 60.0


class ForkError(DsrunError):
    """No process could be started. The text says why."""


class TemporaryForkError(ForkError):
    """The host may manage later: it is short of processes, memory or descriptors."""


def start_failure(error: Exception) -> ForkFailed:
    """The answer for an error that kept a process from starting. An OSError counts as temporary."""
    reason = f"Can't start a process on {socket.gethostname()}: {error}."
    return ForkFailed(reason, is_temporary=isinstance(error, OSError))


def _as_exception(failure: ForkFailed) -> ForkError:
    return (TemporaryForkError if failure.is_temporary else ForkError)(failure.reason)


def await_import(template: str, context: ForkContext, lost: str = "") -> str:
    """Asks the pool for the address of the template's fork server, and waits until that is ready.

    `lost` is the address of a server that has hung up, which the pool then replaces. Raises
    ForkError.
    """
    try:
        with local.connect(context.pool) as pool:
            pool.send(FindForkServer(template, context, lost))
            answer = pool.receive(ForkServerReady, ForkFailed)
    except OSError as error:
        answer = start_failure(error)
    if isinstance(answer, ForkFailed):
        raise _as_exception(answer)
    assert isinstance(answer, ForkServerReady)
    return answer.address


class Child:
    """A forked process. It and its process group die when this object or its process does."""

    def __init__(
        self, template: str, request: Fork, output: int | None, channels: int = 1, image: str = ""
    ) -> None:
        """Has the process forked, once the template's fork server has done its imports.

        The process writes to the descriptor `output`, and its entry function gets the other ends of
        so many `channels`. An `image` is the address of a fork server that holds a user's dataset,
        to use in place of the pool's. Nobody replaces an image, so if it has gone, this raises
        ConnectionError. Other failures raise ForkError.
        """

        def find(lost: str = "") -> str:
            return image or await_import(template, cast(ForkContext, request.context), lost)

        lost, outputs = "", [] if output is None else [output]
        for _ in range(_TRIES):  # A fork server can die at any time, and the pool starts another.
            address = find(lost)
            try:
                pairs = [LocalChannel.pair() for _ in range(channels)]
                self.channels: Sequence[LocalChannel] = [near for near, _ in pairs]
                self._lifeline = Lifeline()
                self._server = local.connect(address)
                far_ends = [far.fileno() for _, far in pairs]
                self._server.send(request, [self._lifeline.far_end, *outputs, *far_ends])
                while not self._server.readable(_CHECK_S):
                    find()  # Being asked makes the pool kill a frozen server, which ends this wait.
                answer = self._server.receive(Forked, ForkFailed)
            except OSError as error:
                if image and isinstance(error, ConnectionError):
                    raise
                answer = start_failure(error)
                # A killed process hangs up before it has ended, and on a busy core long before.
                # Until then the pool would take it for a running one.
                lost = address if isinstance(error, ConnectionError) else ""
            if isinstance(answer, Forked):
                self.pid = answer.pid
                return
        assert isinstance(answer, ForkFailed)
        raise _as_exception(answer)

    def kill(self) -> None:
        self._lifeline.cut()

    def kill_soon(self) -> None:
        """Gives it a moment to close its generators and files and end, and then kills it."""

        def kill_unless_ended() -> None:
            vitals.await_end(self.pid, _TIDYING_S)
            self.kill()

        threads.start("ending", kill_unless_ended)

    def wait(self) -> Exited:
        """Wait for its end, and end what it has left running. Only one thread may call this."""
        has_server = True  # The fork server reports the exit status, unless it has died first.
        try:
            while True:
                has_ended = not vitals.is_running(self.pid)
                if has_server and self._server.readable(_CHECK_S):
                    with contextlib.suppress(network.ClosedError):
                        return self._server.receive(Exited)
                    has_server = False
                elif has_ended:  # Its fork server is dead or frozen, and can't say how.
                    return Exited(-signal.SIGKILL)
                elif not has_server:
                    vitals.await_end(self.pid, _CHECK_S)
        finally:
            self.kill()
            self._server.close()


def context_here(pool: str) -> ForkContext:
    """A context that gives forked processes this one's present environment, folder and cores."""
    environ, cores = server_environment(os.environ), sorted(os.sched_getaffinity(0))
    with contextlib.suppress(FileNotFoundError):  # The folder has been removed.
        return ForkContext(pool, environ, os.getcwd(), cores)
    return ForkContext(pool, environ, "/", cores)


class _ForkServerProcess:
    """One fork server, from its start until it has ended."""

    def __init__(self, template: str, context: ForkContext) -> None:
        self.address = f"dsrun-forks-{secrets.token_hex(8)}"
        self.lifeline = Lifeline()
        self._title = TEMPLATES[template].title
        self.settled = threading.Event()  # Its import is over, well or badly.
        self._failure: str | None = None
        self.asked_at = time.monotonic()  # When the pool was last asked for it.
        preload = context.preload or Preload([], {})
        self.has_preload = context.preload is not None
        with local.listen(self.address) as listener:
            passed = listener.fileno(), self.lifeline.far_end
            module = "dsrun.process.fork_server"
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, template, *map(str, passed), *preload.modules],
                env=TEMPLATES[template].environment(context.environ | preload.environ),
                cwd=context.folder if os.path.isdir(context.folder) else "/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=passed,
                # A signal to the job's process group must reach only the agents that supervise the
                # ranks, or a server's death could be taken for the cause of the stop.
                start_new_session=True,
            )
        threads.start("fork-server", self._read_output)

    def _read_output(self) -> None:
        """Watches the server's output for READY, and keeps the last lines to explain its end."""
        assert self.process.stdout
        lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        with self.process.stdout as output:
            for line in output:
                if line.endswith(READY):
                    self.settled.set()
                lines.append(line.decode(errors="replace").rstrip()[:500])
        ending = describe_exit(self.process.wait(), hint=True)
        cause = f"The process that imports {self._title} on {socket.gethostname()} {ending}."
        self._failure = "\n  ".join([cause, *lines])
        self.settled.set()

    def is_usable(self) -> bool:
        """Whether it is running.

        One that is stopped by a signal is killed, so that it can be replaced.
        """
        if self.process.returncode is None and vitals.is_stopped(self.process.pid):
            self.process.kill()
            return False
        return self.process.returncode is None and vitals.is_running(self.process.pid)

    def await_import(self) -> str | None:
        """Waits until its import is over. Returns why it has failed, or None if it is ready."""
        while not self.settled.wait(_FROZEN_CHECK_S):
            self.is_usable()  # This kills a server that has been stopped, which ends the wait.
        return self._failure


class ForkPool:
    """Starts fork servers, and gives out their addresses on the socket `name`. They end with it."""

    def __init__(self, on_error: Callable[[Exception], object] = threads.end_process) -> None:
        self.name = f"dsrun-pool-{secrets.token_hex(8)}"
        self._listener = local.listen(self.name)
        self._lock = threading.Lock()
        self._servers: dict[object, _ForkServerProcess] = {}
        self._is_closed = False
        threads.start("fork-pool", self._accept, on_error)

    def start(self, template: str, context: ForkContext, lost: str = "") -> _ForkServerProcess:
        """Returns a fork server for this template and context, without waiting for its import.

        It starts one unless a suitable one is running. The one at the address `lost` is replaced.
        """
        key = (
            template,
            context.folder,
            _import_settings(context.environ),
            _preload_key(context.preload),
        )
        with self._lock:
            if self._is_closed:
                raise ConnectionAbortedError
            if key in self._servers and self._servers[key].address == lost:
                self._servers.pop(key).lifeline.cut()
            if key not in self._servers or not self._servers[key].is_usable():
                self._servers[key] = _ForkServerProcess(template, context)
            self._servers[key].asked_at = time.monotonic()
            self._end_surplus()
            return self._servers[key]

    def _end_surplus(self) -> None:
        """Ends the idle fork servers with a preload, except those that were used last.

        Each job may bring another preload, so they would pile up. The processes that an ended
        server has forked go on.
        """
        preloaded = [(key, server) for key, server in self._servers.items() if server.has_preload]
        for key, server in sorted(preloaded, key=lambda pair: -pair[1].asked_at)[_PRELOADED:]:
            if server.settled.is_set() and time.monotonic() - server.asked_at > _IN_USE_S:
                self._servers.pop(key).lifeline.cut()

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                try:
                    caller = local.accept(self._listener)
                except OSError:  # It is being closed, or descriptors are short for the moment.
                    time.sleep(0.01)
                    continue
                if caller:
                    threads.serve("fork-pool", functools.partial(self._answer, caller))
                    # Otherwise this thread would hold the connection until the next one.
                    del caller

    def _answer(self, caller: LocalChannel) -> None:
        with caller, contextlib.suppress(network.ClosedError, ProtocolError):
            caller.send(self._find(caller.receive(FindForkServer)))

    def _find(self, request: FindForkServer) -> ForkServerReady | ForkFailed:
        """The address of a fork server that has done its imports, or why there is none."""
        for _ in range(_STARTS):
            try:
                server = self.start(request.template, request.context, request.lost)
            except (OSError, ValueError) as error:  # As for a NUL in a variable.
                return start_failure(error)
            if not (failure := server.await_import()):
                return ForkServerReady(server.address)
            # The preload may be the cause, so the next try is without it. The process that then
            # imports those packages itself will say what is wrong.
            if request.context.preload:
                request.context = msgspec.structs.replace(request.context, preload=None)
            # The import has failed by itself, and would fail again.
            elif server.process.returncode > 0:
                break
        was_killed = server.process.returncode == -signal.SIGKILL  # As for lack of memory.
        return ForkFailed(failure or "", is_temporary=was_killed)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        network.shut_down(self._listener)
        for server in self._servers.values():
            server.lifeline.cut()
        for server in self._servers.values():
            with contextlib.suppress(subprocess.TimeoutExpired):  # On a dead file system.
                server.process.wait(2)


def _preload_key(preload: Preload | None) -> object:
    """What two preloads must have in common to share a fork server: packages and variables.

    They may differ in the modules of those packages, since a child imports the rest quickly.
    """
    return preload and (
        frozenset(module.partition(".")[0] for module in preload.modules),
        frozenset(preload.environ.items()),
    )


def _import_settings(environ: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """The variables that affect an import, on which the users of one fork server must agree."""
    settings = {name: value for name, value in environ.items() if _READ_AT_IMPORT.match(name)}
    # mpiexec adds MPI's own folder to the path. No framework needs that, so it is not compared.
    folders = filter(None, settings.get("LD_LIBRARY_PATH", "").split(":"))
    others = [folder for folder in folders if not any(Path(folder).glob("libmpi.so*"))]
    return frozenset({**settings, "LD_LIBRARY_PATH": ":".join(others)}.items())
