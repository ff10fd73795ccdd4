"""The host supervisor: runs one host's ranks, each behind a relay.

    python -m dsrun.launch.node.host_supervisor service|command [FIRST COUNT JSON_COMMAND]

A *rank* is one of a job's numbered processes. Its *relay* is a parent that sends its output and
exit status to the launcher as *frames*, which are tagged lines on standard output. With the last
three arguments, this starts COUNT ranks from the number FIRST on. Without them, it starts a rank
for each *shim* that calls, which is a stub that mpiexec has started in the rank's place.

All of a host's ranks share its one connection to the launcher, because sshd turns away more than
ten at a time. The launcher's orders come on standard input, one on each line, and each rank's
reports go back in frames. Since this process runs them, no rank of a service depends on MPI's job,
on another rank or on another host.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import psutil

from dsrun.launch.mpi import shim
from dsrun.launch.mpi.shim import RankSetup
from dsrun.launch.node import frames
from dsrun.net import local, messages, network
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message, launch
from dsrun.net.messages.launch import KillRank, StartRank, TellRanks
from dsrun.process import forking, templates
from dsrun.process.signals import STOP_RANKS, STOP_SIGNALS, SignalPipe, exit_status

_HANDOVER_S = 10.0  # How long a shim that has connected may take to send its rank's setup.


class HostSupervisor:
    """Starts a relay for each of this host's ranks, and carries orders to them and reports back.

    A service's ranks share this process's *fork servers*, which do the slow imports once and then
    fork the workers. They also go on when another rank's relay dies. The ranks of any other command
    all end with the first relay that dies.
    """

    def __init__(self, is_service: bool) -> None:
        self._signals = SignalPipe(STOP_RANKS, *STOP_SIGNALS)
        self._relays: dict[int, subprocess.Popen[bytes]] = {}
        # `_listeners` has the socket for shims while that is open, and `_orders` has standard input
        # until that ends. `_links` are the channels to a service's ranks.
        self._listeners: list[socket.socket] = []
        self._links: dict[int, LocalChannel] = {}
        self._orders = [sys.stdin.fileno()] if is_service else []
        self._unread = b""
        self._pool = forking.ForkPool() if is_service else None
        # The fork servers import while MPI starts. Where one fails, each rank says why.
        if self._pool:
            first = [templates.TENSORFLOW] if templates.has_tensorflow() else []
            for template in [*first, templates.PLAIN]:
                self._pool.start(template, forking.context_here(self._pool.name))

    def start(self, setup: RankSetup, descriptors: Sequence[int] = ()) -> None:
        """Start a rank behind its relay. `descriptors` holds MPICH's socket, if it has one."""
        relay = [sys.executable, "-m", "dsrun.launch.node.relay", setup.command]
        relay.append(frames.tag(setup.rank))
        environ = setup.environ | ({shim.PMI_VARIABLE: str(descriptors[0])} if descriptors else {})
        if self._pool:
            relay.append("heartbeat")
            self._links[setup.rank], theirs = LocalChannel.pair()
            descriptors = [*descriptors, theirs.fileno()]
            environ |= {
                forking.POOL_VARIABLE: self._pool.name,
                launch.LINK_VARIABLE: str(theirs.fileno()),
            }
        # The relay inherits its cores from this thread, which takes them on for a moment.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, setup.cores)
        try:
            self._relays[setup.rank] = subprocess.Popen(
                relay,
                env=environ,
                cwd=setup.folder,
                # As under mpirun, only rank 0 of a user's command gets standard input.
                stdin=subprocess.DEVNULL if self._pool or setup.rank else None,
                pass_fds=descriptors,
            )
        finally:
            os.sched_setaffinity(0, own_cores)

    def listen(self) -> None:
        """Begin to accept the MPI shims, each of which brings a rank to start."""
        self._listeners.append(local.listen(os.environ[shim.SUPERVISOR_VARIABLE]))

    def run(self) -> int:
        """Serve until the last rank has ended, and return the exit status.

        It does not wait for an order to end, since none would reach a host that is cut off.
        """
        while self._relays or self._listeners:
            listeners = {listener.fileno(): listener for listener in self._listeners}
            links = {link.fileno(): rank for rank, link in self._links.items()}
            poll = select.poll()
            for descriptor in self._signals.fileno(), *listeners, *links, *self._orders:
                poll.register(descriptor, select.POLLIN)
            readable = dict(poll.poll()).keys()
            for descriptor in links.keys() & readable:
                self._pass_report(links[descriptor])
            if readable & self._orders:
                self._read_orders()
            for descriptor in listeners.keys() & readable:
                self._admit(listeners[descriptor])
            if self._signals.take():
                self._stop()
            if status := self._collect():
                return status
        if self._pool:
            self._pool.close()
        return 0

    def _pass_report(self, rank: int) -> None:
        """Forward one of a rank's reports to the launcher, in frames."""
        try:
            line = messages.encode(self._links[rank].receive(*launch.REPORTS)) + b"\n"
        except (network.ClosedError, messages.ProtocolError):
            del self._links[rank]
            return
        for start in range(0, len(line), frames.MAX_PAYLOAD_BYTES):
            frames.send(frames.tag(rank), "report", line[start : start + frames.MAX_PAYLOAD_BYTES])

    def _read_orders(self) -> None:
        """Read from standard input, and carry out each order whose line is complete."""
        if not (data := os.read(self._orders[0], 1 << 16)):
            self._orders.clear()
            self._links.clear()  # This closes them, so each rank sees that the launcher is gone.
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._obey(messages.one_of(messages.parse(line), StartRank, KillRank, TellRanks))

    def _obey(self, order: Message) -> None:
        """Carry out one of the launcher's orders."""
        if isinstance(order, StartRank):
            try:
                self.start(shim.setup_here(order.rank, order.command))
            except OSError as error:  # The host's other ranks go on.
                # Send what a relay would have. 126 is a shell's status for a command that can't
                # run.
                tag, why = frames.tag(order.rank), f"dsrun: can't start this rank: {error}\n"
                for kind, payload in ("start", b""), ("stderr", os.fsencode(why)), ("exit", b"126"):
                    frames.send(tag, kind, payload)
        elif isinstance(order, KillRank) and order.rank in self._relays:
            with contextlib.suppress(psutil.Error):
                relay = psutil.Process(self._relays[order.rank].pid)
                for process in [*relay.children(), relay]:
                    process.kill()
        elif isinstance(order, TellRanks):
            for rank in self._links.keys() & order.ranks:
                with contextlib.suppress(network.ClosedError):
                    if self._links[rank].writable(0):  # A frozen rank must not block this process.
                        self._links[rank].send(order.order)

    def _admit(self, listener: socket.socket) -> None:
        """Accept a shim's call, and start its rank."""
        caller = local.accept(listener)
        if not (caller and caller.readable(_HANDOVER_S)):
            return
        try:
            setup, descriptors = caller.receive_with_descriptors(RankSetup)
        except (network.ClosedError, messages.ProtocolError):
            return  # The shim was killed in mid-message, which mpiexec reports.
        # mpiexec may have been given only the variables that MPI needs, so this process adds the
        # rest.
        setup.environ = os.environ | setup.environ
        self.start(setup, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _stop(self) -> None:
        """Ask every rank to stop, and accept no new one."""
        self._listeners.clear()
        for relay in self._relays.values():
            relay.send_signal(STOP_RANKS)
        # Wake any stopped process, which could not act on the request and would have to be killed.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGCONT)

    def _collect(self) -> int:
        """Note the relays that have ended. Returns the exit status if that ends the job, or else 0.

        A relay exits with 0 whatever its rank's status, so any other code means that the relay
        itself has died. In a service, the launcher is then told that its rank is gone.
        """
        for rank, relay in list(self._relays.items()):
            if relay.poll() is not None:
                del self._relays[rank]
                if relay.returncode and not self._pool:
                    return exit_status(relay.returncode)
                if relay.returncode:
                    frames.send(frames.tag(rank), "gone", b"%d" % relay.returncode)
                if not self._relays:
                    self._listeners.clear()
        return 0


def main(kind: str, *ranks: str) -> int:
    supervisor = HostSupervisor(kind == "service")
    if ranks:
        first, count, command = ranks
        for rank in range(int(first), int(first) + int(count)):
            supervisor.start(shim.setup_here(rank, command, DSRUN_RANK=str(rank)))
    else:
        supervisor.listen()
    return supervisor.run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
