"""The launcher's view of a running job: its processes, and one record for each rank.

A *rank* is one of the job's numbered processes. The launcher's own child processes (an mpiexec, or
a host supervisor for each host) run them, and send back *frames* with each rank's output,
heartbeats, reports and exit status. In a service, the *leader* is the rank that runs the
coordinator. The launcher sends *orders* to a service's ranks, and they send *reports* to it.

A *relay* is the process that runs one rank's command, and sends that rank's frames.

A service uses MPI only to start: its broadcast gives the ranks the coordinator's address and the
key. MPI would end every rank when one host is lost, so MPI's job ends once the service is ready.
"""

from __future__ import annotations

import enum
import json
import logging
import os
import select
import subprocess
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dsrun import logs
from dsrun.errors import ConfigError
from dsrun.launch.command_lines import Start
from dsrun.launch.hosts import remote
from dsrun.launch.layout import LaunchPlan
from dsrun.launch.mpi.listeners import keep_to_loopback
from dsrun.launch.node.frames import Decoder, Frame
from dsrun.launch.output import Output
from dsrun.launch.sealed_orders import SealedOrders
from dsrun.logs import LOGGER
from dsrun.net import messages
from dsrun.net.messages import Message, launch
from dsrun.process.signals import HEARTBEAT_S, STOP_RANKS, STOP_SIGNALS, SignalPipe, describe_exit
from dsrun.process.watchdog import WatchedProcess

_NOTES_KEPT = 30
# A rank that has missed more heartbeats than this is given no new duty.
_RESPONSIVE_HEARTBEATS = 2
# Nobody waits for the last output of a rank that has missed this many heartbeats.
_QUIET_HEARTBEATS = 3
# A loss is logged this much later: by then it may have turned out to be the end of the service.
_HOLD_HEARTBEATS = 2
# An mpiexec that outlasts the start of a service by this much is taken to hang.
_MPIEXEC_HEARTBEATS = 2
# A host that is cut off must have ended its coordinator before another one is started.
_FENCE_S = 2.0
# Stands for the return code of a rank that has given none. Like a signal's, it is negative.
_VANISHED = -1


class JobKind(enum.Enum):
    """What the ranks run, which decides when the job has failed.

    Until `Ranks.mark_ready`, the first rank that fails makes any job fail.
    """

    COMMAND = enum.auto()  # The user's own command, which is never marked ready.
    JOINERS = enum.auto()  # More workers for another service. `_is_fatal` says when they fail.
    SERVICE = enum.auto()  # It fails if its leader does, and no other rank can take over.


class RankState(enum.Enum):
    """How far a rank has come.

        EXPECTED -> RUNNING     its first frame arrives
        RUNNING  -> ENDED       it exits, its relay or its host's session ends, or it stays silent
        EXPECTED -> NEVER_RAN   one of those happens first

    ENDED and NEVER_RAN are final. A number that is given out again gets a new record.
    """

    EXPECTED = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()
    NEVER_RAN = enum.auto()


class Departure(enum.Enum):
    """Why a rank leaves a service that goes on. Its end is then no accident."""

    RESIGNED = enum.auto()  # It was the leader, got a signal, and hands the coordinator on.
    DISMISSED = enum.auto()  # The launcher has told it to leave.


@dataclass
class Rank:
    """All that the launcher knows of one rank."""

    host: str | None = None  # None in a job that is wholly on the launcher's host.
    # The child process that runs it. --mpi-args can place ranks in any order, so for the first
    # ranks this is known only from their frames.
    start: Start | None = None
    state: RankState = RankState.EXPECTED
    departure: Departure | None = None
    has_framework: bool = False  # It has registered, and has imported its framework.
    heard_at: int | None = None  # The launcher's count of heartbeats at the rank's latest one.
    partial_report: bytes = b""
    last_error: str | None = None  # Held back, to be logged together with the rank's loss.
    loss_was_logged: bool = False  # By the coordinator, so the launcher need not warn again.

    @property
    def has_started(self) -> bool:
        return self.state in (RankState.RUNNING, RankState.ENDED)

    @property
    def has_ended(self) -> bool:
        return self.state in (RankState.ENDED, RankState.NEVER_RAN)


@dataclass(frozen=True)
class RankFailure:
    """How a rank failed, as a return code and in words."""

    returncode: int
    message: str


@dataclass(frozen=True)
class _Loss:
    """Ranks that failed together, at this count of heartbeats, and have yet to be logged."""

    ranks: frozenset[int]
    failure: RankFailure
    heartbeat: int


class _Children:
    """The launcher's child processes, each under a watchdog, and the pipes to and from them."""

    def __init__(self, on_frame: Callable[[Frame, Start], None]) -> None:
        self.running: dict[Start, WatchedProcess] = {}
        self._on_frame = on_frame
        self._pipes: dict[int, tuple[Start, Decoder]] = {}
        self._held_orders: dict[Start, list[Message]] = {}

    def launch(self, start: Start, environ: Mapping[str, str], stdin: int | None) -> None:
        """Start a child process, and follow its two output pipes.

        A child that `hides_environment` gets only the variables that MPI needs. That is MPICH's
        mpiexec, which would send its whole environment to every host in plain text.
        """
        environ = {**environ, **start.variables}
        self.running[start] = watched = WatchedProcess(
            start.argv,
            remote.only_for_mpi(environ) if start.hides_environment else environ,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Ctrl-C must reach the launcher alone, which stops things in order.
            start_new_session=True,
        )
        self._pipes.update({pipe: (start, Decoder(start.rank)) for pipe in watched.pipes})

    def mpiexecs(self) -> list[WatchedProcess]:
        return [watched for start, watched in self.running.items() if start.is_mpiexec]

    def hold_orders(self, start: Start) -> None:
        """Keep a new host's orders back, or its login shell might read them as its script."""
        self._held_orders[start] = []

    def send_held_orders(self, start: Start) -> None:
        for order in self._held_orders.pop(start, []):
            self.send(start, order)

    def send(self, start: Start | None, order: Message) -> None:
        """Send an order to a host supervisor, unless that has ended."""
        if start in self._held_orders:
            self._held_orders[start].append(order)
        elif start in self.running:
            self.running[start].write(messages.encode(order) + b"\n")

    def read(self, others: list[int], timeout_s: float | None) -> bool:
        """Wait for a pipe or one of the `others`, and pass on the frames that came.

        Returns whether a pipe was read. The `others` only end the wait.
        """
        poll = select.poll()
        for descriptor in (*self._pipes, *others):
            poll.register(descriptor, select.POLLIN)
        events = poll.poll(None if timeout_s is None else timeout_s * 1000)
        ready = [descriptor for descriptor, _ in events if descriptor in self._pipes]
        for pipe in ready:
            data = os.read(pipe, 1 << 16)
            start, decoder = self._pipes[pipe]
            for frame in decoder.feed(data or b"\n"):
                self._on_frame(frame, start)
            if not data:
                del self._pipes[pipe]
        return bool(ready)

    def collect_ended(self, on_end: Callable[[Start, int], None]) -> None:
        """Read the last frames of each child that has ended, and give `on_end` its return code."""
        for start, watched in list(self.running.items()):
            if not watched.running:
                while watched.pipes & self._pipes.keys() and self.read([], 0):
                    pass
                on_end(start, watched.process.returncode)
                del self.running[start]
                self._held_orders.pop(start, None)
                for pipe in watched.pipes:
                    self._pipes.pop(pipe, None)
                watched.close()


class Ranks:
    """Starts a job's ranks, follows each to its end, and decides whether the job has failed.

    `failure` is the first one that is fatal, not the cascade that follows it. A service that is
    ready goes on without the ranks that it loses, and can be given orders and more ranks. Silence
    is counted in heartbeats that this process was awake for, so Ctrl-Z loses no rank.
    """

    def __init__(self, kind: JobKind, layout: LaunchPlan, output: Output) -> None:
        self.size = layout.size  # At the start.
        self.records = {rank: Rank() for rank in range(layout.size)}
        for site in layout.sites:
            self.records |= {rank: Rank(site.report.name) for rank in site.ranks}
        self.failure: RankFailure | None = None
        # Called with each rank's reports, and after each `pump` while `is_steerable`.
        self.on_report: list[Callable[[int, Message], None]] = []
        self.on_step: list[Callable[[], None]] = []
        # Says whether another rank may take over from a leader that has this return code.
        self.is_leader_replaceable: Callable[[int], bool] = lambda returncode: False

        self._kind, self._output = kind, output
        self._leader = 0 if kind is JobKind.SERVICE else None
        self._vacancy: RankFailure | None = None  # What became of the last leader, until a new one.
        self._is_ready = False
        self._is_asked_to_stop = False
        self._is_leader_stopping = False
        self._has_clean_exit = False
        self._silence_s = layout.silence_s + _FENCE_S
        self._heartbeat = self._ready_at = 0
        self._next_heartbeat = 0.0
        self._losses: list[_Loss] = []
        self._notes: deque[str] = deque(maxlen=_NOTES_KEPT)  # What mpiexec or ssh has printed.
        self._sealed = SealedOrders(
            lambda rank, order: self._send(rank, launch.TellRanks([rank], order))
        )
        self._children = _Children(self._take_frame)
        for start in layout.starts:
            self._children.launch(start, layout.environ, self._input_of(start))

    def _input_of(self, start: Start) -> int | None:
        """A command's rank 0 inherits standard input. A service's hosts read their orders there."""
        if self._kind is JobKind.COMMAND:
            return None if 0 in self._planned_ranks(start) else subprocess.DEVNULL
        return subprocess.PIPE if start.group else subprocess.DEVNULL

    # The job's state.

    @property
    def running(self) -> bool:
        """Whether a child process is left. If not, all output and failures have been seen."""
        return bool(self._children.running)

    @property
    def finished(self) -> bool:
        """Whether the job is over, although some of its processes may still have to be ended."""
        if self._vacancy:
            return False
        if self._leader is not None and self.records[self._leader].has_ended:
            return True
        if self._kind is JobKind.JOINERS and all(one.has_ended for one in self.records.values()):
            return True
        return not self.running

    @property
    def worth_waiting_for(self) -> bool:
        """Whether a job that was asked to stop may yet do so. Frozen or cut-off ranks won't.

        It may if its leader is not silent, and some child process has a live rank that is not
        silent either. A child with no live rank counts too, since no rank keeps it from ending.
        """
        quiet = self._silent_for(_QUIET_HEARTBEATS)
        if self._leader in quiet:
            return False
        remaining = map(self._live_ranks_of, self._children.running)
        return any(not ranks or ranks - quiet for ranks in remaining)

    @property
    def all_started(self) -> bool:
        return self._is_ready or self._started_count() >= self.size

    @property
    def is_steerable(self) -> bool:
        """Whether the service is ready and not ending, so that ranks may be added or appointed."""
        return self._may_go_on and not (self.failure or self.finished)

    @property
    def _may_go_on(self) -> bool:
        return self._is_ready and not (self._is_asked_to_stop or self._is_leader_stopping)

    @property
    def leader(self) -> int | None:
        """The rank that runs the coordinator, or None while there is none."""
        return None if self._vacancy else self._leader

    @property
    def clock_s(self) -> float:
        """Seconds since the start, without those for which the launcher was suspended."""
        return self._heartbeat * HEARTBEAT_S

    def live(self) -> set[int]:
        """The ranks that have been given to a host, and have not ended."""
        return {rank for rank, one in self.records.items() if one.start and not one.has_ended}

    def staying(self) -> set[int]:
        """The live ranks that have neither resigned nor been dismissed."""
        return {rank for rank in self.live() if not self.records[rank].departure}

    def responsive(self) -> set[int]:
        """The ranks that run, and whose heartbeats arrive."""
        running = {rank for rank, one in self.records.items() if one.state is RankState.RUNNING}
        return running - self._silent_for(_RESPONSIVE_HEARTBEATS)

    def with_framework(self) -> set[int]:
        return {rank for rank, one in self.records.items() if one.has_framework}

    def _started_count(self) -> int:
        return sum(one.has_started for one in self.records.values())

    def _silent_for(self, heartbeats: float) -> set[int]:
        """The ranks that have not ended, and have missed more than so many heartbeats."""
        return {
            rank
            for rank, one in self.records.items()
            if one.heard_at is not None
            and self._heartbeat - one.heard_at > heartbeats
            and not one.has_ended
        }

    def _live_ranks_of(self, start: Start) -> set[int]:
        return {r for r, one in self.records.items() if one.start is start and not one.has_ended}

    def _planned_ranks(self, start: Start) -> range:
        """The ranks that a child process was started for."""
        if start.rank is not None:
            return range(start.rank, start.rank + 1)
        return start.group or range(self.size)

    # What the launcher does to the job.

    def pump(self, signals: SignalPipe, deadline: float | None) -> None:
        """Wait until something happens, or until `deadline`, and act on what the ranks sent."""
        has_heartbeats = self._kind is not JobKind.COMMAND
        if has_heartbeats:
            deadline = min(self._next_heartbeat, deadline or self._next_heartbeat)
        timeout_s = None if deadline is None else min(max(deadline - time.monotonic(), 0), 3600)
        self._children.read([signals.fileno()], timeout_s)
        self._children.collect_ended(self._on_child_end)
        if has_heartbeats and time.monotonic() >= self._next_heartbeat:
            self._on_heartbeat()
        if self.is_steerable:
            for step in self.on_step:
                step()

    def mark_ready(self) -> None:
        """Note that the service is ready: MPI's job can end, and few losses are fatal.

        STOP_RANKS goes only to mpiexec and the processes that it started. A service's ranks run
        under their host supervisors, and do not depend on MPI's job.

        So far any loss has set `failure`. The losses are judged again by the rules for a job that
        is ready, so that only a fatal one still counts.
        """
        self._is_ready, self._ready_at = True, self._heartbeat
        self.failure = next((loss.failure for loss in self._losses if self._is_fatal(loss)), None)
        self._notes.clear()
        for mpiexec in self._children.mpiexecs():
            mpiexec.send_signal(STOP_RANKS)

    def ask_to_stop(self) -> None:
        """Have every rank sent SIGTERM."""
        self._is_asked_to_stop = True
        if not self.all_started:  # A signal would miss the ranks that mpiexec has yet to start.
            return self.release()
        for watched in self._children.running.values():
            watched.send_signal(STOP_RANKS)
        if self._is_ready:
            self._release_mpiexec()

    def release(self) -> None:
        """Have the watchdogs end every process of the job, by force if they must."""
        for watched in self._children.running.values():
            watched.release()

    def _release_mpiexec(self) -> None:
        for mpiexec in self._children.mpiexecs():
            mpiexec.release()

    def appoint(self, rank: int) -> None:
        """Record `rank` as the new leader."""
        self._leader, self._vacancy = rank, None

    def give_up(self) -> None:
        """Let the service fail for the loss of its last leader, whom no rank can replace."""
        self.failure = self.failure or self._vacancy

    def tell(self, ranks: Iterable[int], order: launch.RankOrder) -> None:
        """Send an order to ranks. One that holds the service's key is encrypted for each."""
        by_host: dict[Start | None, list[int]] = {}
        for rank in ranks:
            if isinstance(order, (launch.Lead, launch.Follow)):
                self._sealed.tell(rank, order)
            else:
                by_host.setdefault(self.records[rank].start, []).append(rank)
        for start, own in by_host.items():
            self._children.send(start, launch.TellRanks(own, order))

    def dismiss(self, rank: int, *, is_patient: bool = False) -> None:
        """Tell a rank to leave. If it `is_patient`, it stays for as long as trainers need it."""
        self.records[rank].departure = Departure.DISMISSED
        self.tell([rank], launch.Leave(is_patient))

    def kill(self, rank: int) -> None:
        self._send(rank, launch.KillRank(rank))

    def _send(self, rank: int, order: Message) -> None:
        """Send an order to the supervisor of this rank's host."""
        self._children.send(self.records[rank].start, order)

    def add_beside(
        self, neighbour: int, rank: int, command: Sequence[str], within_s: float
    ) -> None:
        """Start a rank on a `neighbour`'s host, whose fork servers have done their imports."""
        beside = self.records[neighbour]
        self._expect(rank, Rank(beside.host, beside.start), within_s)
        self._send(rank, launch.StartRank(rank, json.dumps(list(command))))

    def add_host(
        self, name: str, start: Start, environ: Mapping[str, str], within_s: float
    ) -> None:
        """Start a host supervisor on a further host, with one rank."""
        assert start.group
        self._children.launch(start, environ, subprocess.PIPE)
        self._children.hold_orders(start)
        self._expect(start.group[0], Rank(name, start), within_s)

    def _expect(self, rank: int, record: Rank, within_s: float) -> None:
        """Enter a new rank, whose silence begins to count only after `within_s`."""
        record.heard_at = self._heartbeat + round(within_s / HEARTBEAT_S)
        self.records[rank] = record
        self._sealed.forget(rank)
        try:
            self._output.add_rank(rank)
        except ConfigError as error:
            LOGGER.warning("%s", error)

    # What comes from the job.

    def _take_frame(self, frame: Frame, start: Start) -> None:
        """Act on one frame, which has come through the child process `start`."""
        if frame.rank is None or frame.kind == "note":
            if not (start.is_mpiexec and self._is_ready):
                self._take_note(frame.payload.decode(errors="replace").rstrip())
            return
        rank = frame.rank
        record = self.records.get(rank) or self.records.setdefault(rank, Rank())
        if self._is_ready and record.start not in (None, start):
            return  # From a lost host, whose rank's number has been given out again.
        record.start = start
        if frame.kind == "start":
            self._on_rank_start(record, start)
        elif frame.kind == "heartbeat":
            record.heard_at = self._heartbeat
        elif frame.kind == "report":
            self._take_reports(rank, frame.payload)
        elif frame.kind == "exit":
            self._on_rank_exit(rank, int(frame.payload))
        elif frame.kind == "gone":
            self._on_relay_death(rank, int(frame.payload))
        else:
            self._output.feed(rank, frame.kind, frame.payload)

    def _take_note(self, note: str) -> None:
        LOGGER.debug("mpiexec: %s", note)
        if note.strip("-="):
            self._notes.append(note)

    def _on_rank_start(self, record: Rank, start: Start) -> None:
        """Mark a rank as running, and send the orders that were held for its host.

        Once all ranks of a job on this host alone have started, mpiexec's ports are closed to other
        hosts.
        """
        if record.state is RankState.EXPECTED:
            record.state = RankState.RUNNING
        if self.all_started and not any(one.host for one in self.records.values()):
            for mpiexec in self._children.mpiexecs():
                keep_to_loopback(mpiexec.process.pid)
        self._children.send_held_orders(start)

    def _take_reports(self, rank: int, piece: bytes) -> None:
        """Add a piece to a rank's reports, and act on each one that is then whole."""
        record = self.records[rank]
        *lines, record.partial_report = (record.partial_report + piece).split(b"\n")
        if record.has_ended:
            return
        for line in lines:
            report = messages.one_of(messages.parse(line), *launch.REPORTS)
            self._sealed.take(rank, report)
            if isinstance(report, launch.FrameworkLoaded):
                record.has_framework = True
            elif isinstance(report, launch.Stopping) and rank == self.leader:
                self._is_leader_stopping = True
            for listener in self.on_report:
                listener(rank, report)

    def _on_rank_exit(self, rank: int, returncode: int) -> None:
        """Record a rank's exit status. Any status but 0 is passed on as a failure.

        A leader's clean exit normally ends the service. Its place becomes vacant instead if the
        callback `is_leader_replaceable` allows that for the status 0. It may for a leader that has
        resigned, or that had not finished taking over. The vacancy's message names only the second
        case, but is used for both. It is shown only if no successor is found (see `give_up`).
        """
        if self.records[rank].has_ended:
            return
        self._mark_ended(rank)
        if returncode:
            message = f"{self.name(rank)} {describe_exit(returncode)}"
            return self._fail([rank], RankFailure(returncode, message))
        self._has_clean_exit = True
        is_serving = self._is_ready and not self._is_leader_stopping
        if rank == self.leader and is_serving and self.is_leader_replaceable(0):
            message = f"{self.name(rank)} left before it had taken over"
            self._vacancy = RankFailure(_VANISHED, message)

    def _on_relay_death(self, rank: int, returncode: int) -> None:
        """Count a rank as failed because its relay has died. The return code is made negative."""
        if not self.records[rank].has_ended:
            message = f"the relay of {self.name(rank)} {describe_exit(returncode)}"
            self._write_off({rank}, RankFailure(min(returncode, _VANISHED), message))

    def _on_child_end(self, start: Start, returncode: int) -> None:
        """Fail the ranks that a child process has left without an exit frame.

        Until the job is ready, it is also a failure if the child itself exits with an error, or
        before all of the ranks that it was started for have ended. But once all ranks have started,
        `_is_orderly` may excuse the child's own status, as it does any above 1 in a service. The
        ranks that the child has left still fail then.
        """
        how = f"{self._child_name(start)} {describe_exit(returncode)}"
        if not self._is_ready:
            planned = self._planned_ranks(start)
            for rank in planned:
                self._output.flush(rank)
            is_early = not all(self.records[rank].has_ended for rank in planned)
            if self.failure is None and (returncode or is_early):
                message = f"{how} before every rank had finished" if is_early else how
                # Once ranks run, mpiexec's status can be theirs, as after MPI_Abort.
                status = returncode if returncode and self.all_started else 1
                self._fail((), RankFailure(status, self._with_notes(message)))
        if ranks := self._live_ranks_of(start):
            message = self._with_notes(f"{self._names(ranks)} ended without a word: {how}")
            self._write_off(ranks, RankFailure(_VANISHED, message))
            self._notes.clear()

    def _on_heartbeat(self) -> None:
        """Advance the clock, and do what a service that is ready needs at each heartbeat."""
        self._heartbeat += 1
        self._next_heartbeat = time.monotonic() + HEARTBEAT_S
        if self._is_ready:
            self._write_off_silent_ranks()
            self._log_losses()
            if self._heartbeat - self._ready_at > _MPIEXEC_HEARTBEATS:
                self._release_mpiexec()

    # Failures.

    def _mark_ended(self, rank: int) -> None:
        record = self.records[rank]
        record.state = RankState.ENDED if record.has_started else RankState.NEVER_RAN
        self._output.flush(rank)

    def _write_off(self, ranks: set[int], failure: RankFailure) -> None:
        """Count ranks as ended and failed, although they have sent no exit status."""
        for rank in ranks:
            self._mark_ended(rank)
        self._fail(ranks, failure)

    def _write_off_silent_ranks(self) -> None:
        silent = self._silent_for(self._silence_s / HEARTBEAT_S)
        if not silent:
            return
        # A host's ranks send their heartbeats at different times, and still count as one loss.
        nearly_silent = self._silent_for(self._silence_s / HEARTBEAT_S - 1)
        how = f"gave no sign of life for {self._silence_s:g} s: cut off, or frozen"
        for start, watched in self._children.running.items():
            here = self._live_ranks_of(start)
            if silent & here:
                lost = nearly_silent & here
                self._write_off(lost, RankFailure(_VANISHED, f"{self._names(lost)} {how}"))
                if lost == here:
                    watched.release()
                for rank in lost:  # Or it might wake up, and serve.
                    watched.write(messages.encode(launch.KillRank(rank)) + b"\n")

    def _fail(self, ranks: Collection[int], failure: RankFailure) -> None:
        """Decide what a failure means: a vacancy for a leader, nothing, a loss, or the job's end.

        `ranks` is empty where a child process has failed, and no rank in particular.
        """
        was_leader = self.leader in ranks
        if was_leader and self._may_go_on and self.is_leader_replaceable(failure.returncode):
            self._vacancy = failure
        if self._is_orderly(ranks, failure.returncode):
            return LOGGER.debug("%s", failure.message)
        self._losses.append(loss := _Loss(frozenset(ranks), failure, self._heartbeat))
        if not self._is_ready or self._is_fatal(loss):
            self.failure = self.failure or failure

    def _is_orderly(self, ranks: Collection[int], returncode: int) -> bool:
        """Whether a return code only says that these ranks have left, as they were asked to.

        A rank exits with 0 on request, 1 on a failure, and 128 + N when signal N or an order to
        leave stops it.

        For joiners, only 128 + N for one of the STOP_SIGNALS is orderly. In a service, any status
        above 1 is, if all of the ranks were departing and none is the leader. With no `ranks`, as
        for a child process's own status, only the status decides.
        """
        if self._kind is JobKind.JOINERS:
            return returncode - 128 in STOP_SIGNALS
        if self._kind is JobKind.SERVICE:
            were_leaving = all(self.records[rank].departure for rank in ranks)
            return returncode > 1 and were_leaving and self.leader not in ranks
        return False

    def _is_fatal(self, loss: _Loss) -> bool:
        """Whether a loss ends a job that is ready.

        A service ends with the loss of its leader, unless that has left a vacancy. Joiners fail if
        all of them have ended, and none has exited with 0.
        """
        if self._kind is JobKind.JOINERS:
            return self.finished and not self._has_clean_exit
        return self.leader in loss.ranks

    def _log_losses(self) -> None:
        """Log the losses that the service has outlasted for a while."""
        while self._losses and self._heartbeat - self._losses[0].heartbeat >= _HOLD_HEARTBEATS:
            loss = self._losses.pop(0)
            if loss.ranks and not (self._is_asked_to_stop or self.finished):
                lost = [self.records[rank] for rank in loss.ranks]
                errors = {one.last_error for one in lost if one.last_error}
                LOGGER.log(
                    logging.INFO if all(one.loss_was_logged for one in lost) else logging.WARNING,
                    "%s",
                    "\n".join([f"the other ranks go on, but {loss.failure.message}", *errors]),
                    extra=logs.event("ranks_lost", ranks=sorted(loss.ranks)),
                )

    # Words for messages.

    def describe_start(self) -> str:
        """Say how many ranks have started, and where the others are."""
        message = f"only {self._started_count()} of {self.size} ranks started"
        if late := [one.host for one in self.records.values() if one.host and not one.has_started]:
            message += f"; the others are on {', '.join(dict.fromkeys(late))}"
        return self._with_notes(message)

    def name(self, rank: int) -> str:
        host = self.records[rank].host
        return f"rank {rank} on {host}" if host else f"rank {rank}"

    def _names(self, ranks: set[int]) -> str:
        """Name several ranks, as in "ranks 1, 2 and 3 on a".

        Only the highest rank's host is named, even for an mpiexec's ranks on several hosts.
        """
        *others, last = sorted(ranks)
        if not others:
            return self.name(last)
        return f"ranks {', '.join(map(str, others))} and {self.name(last).removeprefix('rank ')}"

    def _child_name(self, start: Start) -> str:
        if start.group:
            return f"the session on {self.records[start.group[0]].host or 'this host'}"
        return "mpiexec" if start.rank is None else self.name(start.rank)

    def _with_notes(self, message: str) -> str:
        """The message, followed by the last lines that mpiexec or ssh has printed."""
        return "\n".join([f"{message}:", *self._notes]) if self._notes else message
